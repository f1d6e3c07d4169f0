"""report.html: one self-contained page, made from result.json and the traces."""

from autotune.outputs.report.page import render

__all__ = ["render"]
