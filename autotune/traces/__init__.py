"""Allocation traces: CSV files and torch's memory snapshots, read into one form."""

from autotune.traces.reading import load
from autotune.traces.trace import Trace

__all__ = ["Trace", "load"]
