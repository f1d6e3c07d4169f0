"""Job files and search spaces."""

from autotune.jobfile.job import Budget, Job, json_schema, load
from autotune.jobfile.space import Branch, Space

__all__ = ["Branch", "Budget", "Job", "Space", "json_schema", "load"]
