"""Where MLflow keeps its runs, and how to talk to it without waiting or calling out."""

from __future__ import annotations

import logging
import os
import re
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout, suppress
from pathlib import Path
from urllib.parse import quote, unquote

from autotune.errors import AutotuneError, JobBroken
from autotune.variables import variables_set

DATABASE = "mlflow.db"
EXPERIMENT = "autotune"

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
_PASSWORD = re.compile(r"(://[^/:@]*):(.*)@")
_SQLITE = "sqlite:///"
_ARTIFACTS = "mlflow-artifacts"


class Unreachable(JobBroken):
    """MLflow did not do what it was asked."""


def choose_uri(given: str | None, folder: Path) -> str:
    return given or os.environ.get("MLFLOW_TRACKING_URI") or sqlite_uri(folder / DATABASE)


def sqlite_uri(path: Path) -> str:
    return _SQLITE + re.sub(r"[%?#]", lambda match: quote(match[0]), str(path.absolute()))


def sqlite_path(uri: str) -> Path | None:
    return Path(unquote(uri.removeprefix(_SQLITE))).absolute() if uri.startswith(_SQLITE) else None


def artifacts_uri(database: Path) -> str:
    return database.absolute().with_name(_ARTIFACTS).as_uri()


def follow_move(database: Path) -> None:
    """MLflow stores absolute paths and has no call to change them, but run folders get moved."""
    if not database.with_name(_ARTIFACTS).is_dir():
        return
    here = artifacts_uri(database)
    with suppress(sqlite3.Error), closing(sqlite3.connect(database)) as store, store:
        moved = store.execute(
            "SELECT artifact_location FROM experiments WHERE name = ? AND artifact_location LIKE ?",
            (EXPERIMENT, f"file:%/{_ARTIFACTS}"),
        ).fetchone()
        if moved and moved[0] != here:
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                change = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
                store.execute(change, (moved[0], here))


def without_password(uri: str) -> str:
    return _PASSWORD.sub(r"\1@", uri)


@contextmanager
def session(uri: str) -> Iterator[None]:
    """Import and call MLflow inside this. The caller's environment is put back afterwards."""
    timeouts = {name: os.environ.get(name, value) for name, value in _IMPATIENT.items()}
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # Its retries quote the URI.
    try:
        with variables_set(timeouts | QUIET), redirect_stdout(sys.stderr):
            yield
    except AutotuneError:
        raise
    except Exception as error:  # Its stores raise whatever their drivers do.
        cause = str(error).strip().partition("\n")[0]
        if password := _PASSWORD.search(uri):
            cause = cause.replace(password[2], "***").replace(unquote(password[2]), "***")
        where = without_password(uri)
        raise Unreachable(f"MLflow at {where} failed: {cause[:200].rstrip('.')}.") from None
    finally:
        logging.disable(disabled)
