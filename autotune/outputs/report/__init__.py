"""report.html: one self-contained page, made from the result and the traces."""

from autotune.outputs.report.page import PLOTS, REPORT, ReportFollower

__all__ = ["PLOTS", "REPORT", "ReportFollower"]
