"""MLflow. It mirrors the run folder, which stays the source of truth."""

from autotune.outputs.mlflow.mirror import Entry, Mirror, download
from autotune.outputs.mlflow.server import DATABASE, Unreachable, choose_uri, without_password

__all__ = [
    "DATABASE",
    "Entry",
    "Mirror",
    "Unreachable",
    "choose_uri",
    "download",
    "without_password",
]
