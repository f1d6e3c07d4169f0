"""Writes a setting as the file that a launcher reads, and reads such a file back."""

from autotune.outputs.export.formats import FORMATS, render
from autotune.outputs.export.reading import read_env_file

__all__ = ["FORMATS", "read_env_file", "render"]
