"""Sends a job's folder to nodes that lack it, as the working directory of a runtime environment."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.model.runs import TrialSpec
from autotune.trials.local.finished import digests
from autotune.trials.protection.naming import SETTINGS_SUFFIXES, Names

# Workers import from the working directory. One level down, the job's modules shadow nothing.
_INSIDE = "job-folder"
_LEFT_OUT = [".git", "__pycache__", ".venv", "venv", "mlflow.db", "**/trials/[0-9]*-*/"]


def root_of(spec: TrialSpec) -> Path:
    """The job's folder, or the one above it that the command changes into."""
    cwd = Path(spec.cwd).resolve()
    return min(each for each in Names(spec.command, cwd, {}).folders if cwd.is_relative_to(each))


def signature(folders: list[Path]) -> dict[str, str] | None:
    """Equal on two machines that have the same scripts and settings directly in `folders`."""
    try:
        files = [path for folder in folders for path in folder.iterdir()]
    except OSError:
        return None
    return digests((path for path in files if path.suffix in SETTINGS_SUFFIXES), folders[0])


@contextlib.contextmanager
def runtime_env(root: Path) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory(prefix="autotune-") as parcel:
        Path(parcel, _INSIDE).symlink_to(root)
        yield {"working_dir": parcel, "excludes": _LEFT_OUT}


def as_received(spec: TrialSpec, sent: Path | None) -> TrialSpec:
    """On a worker: the same trial, in the copy of `sent` that Ray has unpacked."""
    if sent is None:
        return spec

    def moved(text: str) -> str:
        path = Path(text)
        is_sent = path.is_relative_to(sent)
        return str(Path.cwd() / _INSIDE / path.relative_to(sent)) if is_sent else text

    writable = list(map(moved, spec.writable))
    return spec.model_copy(update={"cwd": moved(spec.cwd), "writable": writable})
