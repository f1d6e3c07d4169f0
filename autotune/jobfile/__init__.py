"""Job files and search spaces."""

from autotune.jobfile.job import Budget, Job, json_schema, load
from autotune.jobfile.parameters import Grid
from autotune.jobfile.space import Branch, Space

__all__ = ["Branch", "Budget", "Grid", "Job", "Space", "json_schema", "load"]
