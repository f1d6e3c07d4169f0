"""What MLflow should hold, said without MLflow."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

PARENT = ""  # The key of the entry for the search itself.
NOTE = "mlflow.note.content"  # The tag that MLflow shows as a run's description.

Status = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]


@dataclass(frozen=True)
class Entry:
    """One MLflow run. A later entry with the same key replaces it. Times are Unix seconds."""

    key: str
    name: str
    started_at: float
    ended_at: float | None = None
    status: Status = "RUNNING"
    params: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    series: dict[str, dict[int, float]] = field(default_factory=dict)  # By name, then by step.
    tags: dict[str, str] = field(default_factory=dict)
    files: dict[Path, str] = field(default_factory=dict)  # Each with the digest of its content.


@dataclass(frozen=True)
class Destination:
    uri: str
    experiment: str
    search_id: str
    folder: Path  # The run folder.


@dataclass(frozen=True)
class Update:
    entries: tuple[Entry, ...] = ()
    is_whole: bool = False  # These are all the settings of the search, and any other is outdated.
    wants_receipt: bool = False


@dataclass(frozen=True)
class Receipt:
    experiment_id: str | None = None
    run_id: str | None = None
    note: str = ""  # What the user should know although all is written.
    problem: str = ""  # Why something is not written.


def with_digests(paths: Iterable[Path]) -> dict[Path, str]:
    digests = {}
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            digests[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def as_markdown(text: str) -> str:
    """Keeps what is between backticks as code, and the rest as text: no link, image or markup."""
    pattern = r"(`[^`\n]+`)|[\\`*_\[\]<>&|\n]"
    return re.sub(pattern, lambda found: found[1] or f"&#{ord(found[0])};", text)
