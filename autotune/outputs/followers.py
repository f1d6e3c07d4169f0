"""The outputs that every search has."""

from __future__ import annotations

from pathlib import Path

from autotune.jobfile import Job
from autotune.model.journal import Follower
from autotune.outputs.mlflow.follower import MlflowFollower
from autotune.outputs.report import ReportFollower


def for_search(job: Job, folder: Path, tracking_uri: str) -> list[Follower]:
    """The report is first, since MLflow takes its files."""
    return [ReportFollower(folder), MlflowFollower(job, folder, tracking_uri)]
