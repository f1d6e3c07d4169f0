"""Where MLflow keeps its runs, and how to talk to it without waiting or calling out."""

from __future__ import annotations

import logging
import os
import re
import sqlite3
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, closing, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from autotune.errors import AutotuneError, BadInput, JobBroken
from autotune.variables import variables_set

DATABASE = "mlflow.db"
EXPERIMENT_VARIABLE = "MLFLOW_EXPERIMENT_NAME"
PARENT_TAG = "mlflow.parentRunId"

# MLflow reads some of these once, on import.
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
# Left alone, the first call to a server that is down takes four minutes.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
_URI_VARIABLE = "MLFLOW_TRACKING_URI"
_PASSWORD = re.compile(r"(://[^/:@]*):(.*)@")
_SQLITE = "sqlite:///"
_ARTIFACTS = "mlflow-artifacts"


class Unreachable(JobBroken):
    """MLflow did not do what it was asked."""


def choose_uri(given: str | None, folder: Path) -> str:
    return given or os.environ.get(_URI_VARIABLE) or sqlite_uri(folder / DATABASE)


def choose_experiment(given: str | None, uri: str) -> str:
    """Databricks names an experiment by an absolute path in its workspace."""
    name = given or os.environ.get(EXPERIMENT_VARIABLE) or "autotune"
    return f"/Shared/{name}" if uri.startswith("databricks") and name[0] != "/" else name


def sqlite_uri(path: Path) -> str:
    from sqlalchemy import URL  # Its releases differ in what they quote.

    uri = URL.create("sqlite", database=str(path.absolute())).render_as_string()
    if sqlite_path(uri) != path.absolute():
        raise BadInput(f"This SQLAlchemy cannot open {path}. Name a store with --tracking-uri.")
    return uri


def sqlite_path(uri: str) -> Path | None:
    from sqlalchemy import make_url

    return Path(make_url(uri).database or "").absolute() if uri.startswith(_SQLITE) else None


def artifacts_uri(database: Path) -> str:
    return database.absolute().with_name(_ARTIFACTS).as_uri()


def follow_move(database: Path) -> None:
    """MLflow stores absolute paths and has no call to change them, but run folders get moved."""
    if not database.with_name(_ARTIFACTS).is_dir():
        return
    here = artifacts_uri(database)
    with suppress(sqlite3.Error), closing(sqlite3.connect(database)) as store, store:
        moved = store.execute(
            "SELECT DISTINCT artifact_location FROM experiments "
            "WHERE artifact_location LIKE ? AND artifact_location != ?",
            (f"file:%/{_ARTIFACTS}", here),
        ).fetchall()
        for (before,) in moved:
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                change = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
                store.execute(change, (before, here))


def connect(uri: str) -> Any:
    """An MlflowClient. A local database is made if it is missing."""
    from mlflow import MlflowClient

    if not (database := sqlite_path(uri)):
        return MlflowClient(uri)
    if not database.exists():
        # Its tables take seconds to make, and MLflow cannot finish a set that was left half made.
        database.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".mlflow-", dir=database.parent) as scratch:
            made = Path(scratch, database.name)
            made.touch()
            connect(sqlite_uri(made)).search_experiments()
            if not database.exists():
                made.replace(database)
    follow_move(database)
    # MLflow 2 leaves an empty `mlruns` in the current folder.
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        return MlflowClient(sqlite_uri(database))


def all_pages(search: Callable[..., Any], *args: Any, **options: Any) -> Iterator[Any]:
    token = None
    while True:
        page = search(*args, page_token=token, **options)
        yield from page
        if not (token := page.token):
            return


def without_password(uri: str) -> str:
    return _PASSWORD.sub(r"\1@", uri)


@contextmanager
def session(uri: str) -> Iterator[None]:
    """Import and call MLflow inside this. The caller's environment is put back afterwards."""
    timeouts = {name: os.environ.get(name, value) for name, value in _IMPATIENT.items()}
    store = {_URI_VARIABLE: uri}  # MLflow 2 looks for artifacts there, and not at its client's.
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # Its retries quote the URI.
    try:
        with variables_set(timeouts | store | QUIET), redirect_stdout(sys.stderr):
            yield
    except AutotuneError:
        raise
    except Exception as error:  # Its stores raise whatever their drivers do.
        cause = str(error).strip().partition("\n")[0]
        if password := _PASSWORD.search(uri):
            cause = cause.replace(password[2], "***").replace(unquote(password[2]), "***")
        message = f"MLflow at {without_password(uri)} failed: {cause[:300].rstrip('.')}."
        if (database := sqlite_path(uri)) and _is_damaged(database):
            message = f"{database} is damaged. Move it away, and a search makes a new one."
        raise Unreachable(message) from None
    finally:
        logging.disable(disabled)


def _is_damaged(database: Path) -> bool:
    try:
        with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as store:
            return bool(store.execute("PRAGMA quick_check").fetchone() != ("ok",))
    except sqlite3.OperationalError:  # Missing, locked or forbidden.
        return False
    except sqlite3.DatabaseError:
        return True
