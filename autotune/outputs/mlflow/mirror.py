"""Writes a search into MLflow. Writing it twice, or after a failure halfway, adds no duplicate."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.errors import BadInput
from autotune.outputs.mlflow.server import (
    EXPERIMENT,
    artifacts_uri,
    follow_move,
    session,
    sqlite_path,
    sqlite_uri,
)

_KEY = "autotune.key"
_PARENT = "mlflow.parentRunId"


@dataclass(frozen=True)
class Entry:
    """One MLflow run. `key` names it among the children of its parent."""

    key: str
    name: str
    params: dict[str, str]
    metrics: dict[str, float]
    tags: dict[str, str]
    failed: bool = False


class Mirror:
    """Every method raises Unreachable if MLflow fails."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        with session(uri):
            from mlflow import MlflowClient

            if (database := sqlite_path(uri)) and not database.exists():
                _create_database(database)
            elif database:
                follow_move(database)
            self._client = MlflowClient(uri)
            self.experiment_id = self._experiment()

    def parent(self, search_id: str, name: str) -> str:
        with session(self._uri):
            found = self._find(_KEY, search_id)
            return found[0].info.run_id if found else self._create(name, {_KEY: search_id})

    def sync(self, parent_id: str, entries: Sequence[Entry], files: Iterable[Path]) -> None:
        """The first entry describes the parent, and the others are its children."""
        with session(self._uri):
            for path in files:
                self._client.log_artifact(parent_id, str(path))
            children = {run.data.tags.get(_KEY): run for run in self._find(_PARENT, parent_id)}
            for entry in entries[1:]:
                old = children.get(entry.key)
                if old and _is_current(old, entry):
                    continue
                tags = {_KEY: entry.key, _PARENT: parent_id}
                self._fill(old.info.run_id if old else self._create(entry.name, tags), entry)
            self._fill(parent_id, entries[0])

    def _experiment(self) -> str:
        if found := self._client.get_experiment_by_name(EXPERIMENT):
            return str(found.experiment_id)
        database = sqlite_path(self._uri)
        location = database and artifacts_uri(database)
        return str(self._client.create_experiment(EXPERIMENT, artifact_location=location))

    def _find(self, tag: str, value: str) -> list[Any]:
        query = f"tags.`{tag}` = '{value}'"
        return self._client.search_runs([self.experiment_id], query, max_results=5000)

    def _create(self, name: str, tags: dict[str, str]) -> str:
        return self._client.create_run(
            self.experiment_id, tags=tags, run_name=name[:250]
        ).info.run_id

    def _fill(self, run_id: str, entry: Entry) -> None:
        from mlflow.entities import Metric, Param, RunTag

        now = int(time.time() * 1000)
        self._client.log_batch(
            run_id,
            metrics=[Metric(key, value, now, 0) for key, value in entry.metrics.items()],
            params=[Param(key, value) for key, value in entry.params.items()],
            tags=[RunTag(key, value[:5000]) for key, value in entry.tags.items() if value],
        )
        self._client.set_terminated(run_id, "FAILED" if entry.failed else "FINISHED")


def _is_current(run: Any, entry: Entry) -> bool:
    same_tags = all(run.data.tags.get(key, "") == value for key, value in entry.tags.items())
    return run.info.status != "RUNNING" and run.data.metrics == entry.metrics and same_tags


def _create_database(path: Path) -> None:
    """Its tables take seconds to make, and MLflow cannot finish a set that was left half made."""
    from mlflow import MlflowClient

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".mlflow-", dir=path.parent) as scratch:
        made = Path(scratch, path.name)
        MlflowClient(sqlite_uri(made)).search_experiments()
        if not path.exists():
            made.replace(path)


def download(uri: str, run_id: str, name: str, folder: Path) -> Path:
    """Fetches one artifact of the search that `run_id` is, or belongs to."""
    database = sqlite_path(uri)
    if database and not database.exists():
        raise BadInput(f"There is no MLflow database at {database}. Name one with --tracking-uri.")
    if database:
        follow_move(database)
    with session(uri):
        from mlflow import MlflowClient, MlflowException

        client = MlflowClient(uri)
        try:
            run_id = client.get_run(run_id).data.tags.get(_PARENT, run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            raise BadInput(f"MLflow has no run {run_id}. Is --tracking-uri right?") from None
        if name not in (artifact.path for artifact in client.list_artifacts(run_id)):
            raise BadInput(f"The MLflow run {run_id} has no {name}, so it exported nothing.")
        return Path(client.download_artifacts(run_id, name, str(folder)))
