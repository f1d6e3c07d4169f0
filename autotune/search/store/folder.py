"""The run folder: the one place where a search keeps what it knows."""

import errno
import fcntl
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from autotune.errors import BadInput, check_format
from autotune.files import read_text, write_atomic
from autotune.model.result import FORMAT, SearchResult

T = TypeVar("T")

DEFAULT_ROOT = Path("autotune-runs")
RESULT = "result.json"
EXPORTS = {"env": "best.env", "shell": "best.sh"}
PATCH = "best.patch"
REPORT = "report.html"
STUDY = "study.log"
TRIALS = "trials"
TRACES = "trace"
JOURNAL = "journal.jsonl"
MANIFEST = "run.json"
OLD_REPLAYS = "replays.json"

_OUTPUTS = (RESULT, *EXPORTS.values(), PATCH, REPORT, "plots", STUDY)
_OURS = (*_OUTPUTS, TRIALS, TRACES, OLD_REPLAYS, JOURNAL, MANIFEST)
_MAX_BYTES = 256 * 2**20


class Damaged(BadInput):
    """A file in the run folder is not as a search left it."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other searches out. The kernel drops the lock when its holder dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except (FileExistsError, NotADirectoryError):
            raise BadInput(f"{self.path} is not a folder. Choose another with --out.") from None
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS, errno.ENAMETOOLONG):
                raise
            raise BadInput(
                f"Cannot write in {self.path}: {error.strerror}. Choose another folder with --out."
            ) from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BadInput(
                    f"Another search is using {self.path}. Wait for it, or choose another folder "
                    "with --out."
                ) from None
            yield

    def owns(self, path: Path) -> bool:
        """Whether starting afresh would move this file away."""
        return any(path.resolve().is_relative_to(self.path.resolve() / name) for name in _OURS)

    def has_ours(self) -> list[str]:
        return [name for name in _OURS if os.path.lexists(self.path / name)]

    def set_aside(self, names: Sequence[str] = ()) -> Path:
        """Moves these files or the search away, the manifest last, so a broken move can go on."""
        places = (self.path / f"earlier-{number}" for number in itertools.count(1))
        aside = next(path for path in places if not path.exists())
        aside.mkdir()
        for name in names or self.has_ours():
            (self.path / name).rename(aside / name)
        return aside

    def read(self, name: str, newest: int = FORMAT) -> dict[str, Any] | None:
        path = self.path / name
        if not path.exists():
            return None
        try:
            content = json.loads(read_text(path, _MAX_BYTES))
        except (BadInput, ValueError, RecursionError) as error:
            raise self._damaged(name, str(error)) from None
        if not isinstance(content, dict) or "format" not in content:
            raise self._damaged(name, "it has no format version")
        check_format(content["format"], newest, str(path))
        return content

    def parse(self, name: str, kind: type[T], content: object) -> T:
        try:
            return TypeAdapter(kind).validate_python(content)
        except ValidationError as errors:
            error = errors.errors()[0]
            raise self._damaged(
                name, f"{'.'.join(map(str, error['loc']))} {error['msg']}"
            ) from None

    def write(self, name: str, content: Mapping[str, Any]) -> None:
        write_atomic(self.path / name, json.dumps({"format": FORMAT, **content}, indent=1) + "\n")

    def result(self) -> SearchResult:
        """Reads the result. In a copied or renamed project, its `job_file` is that project's."""
        content = self.read(RESULT)
        if content is None:
            raise BadInput(f"{self.path} holds no finished search: it has no {RESULT}.")
        result = self.parse(RESULT, SearchResult, content)
        result.job_file = moved_along(result.job_file, result.run_folder, self.path)
        return result

    def _damaged(self, name: str, cause: str) -> Damaged:
        return Damaged(
            f"{self.path / name} is damaged, or is not ours: {cause.strip()}. "
            "Search again, or if it is not ours, choose another folder with --out."
        )


def job_file_of(result: SearchResult, way_out: str) -> Path:
    """A result's job file. Raises BadInput if it is gone, or a copy of it here may be meant."""
    if not (path := Path(result.job_file)).is_file():
        raise BadInput(f"The job file {path} is not here. {way_out}")
    twin = Path(path.name)
    if twin.is_file() and not twin.samefile(path) and twin.read_bytes() == path.read_bytes():
        raise BadInput(f"This folder has a copy of {path}, and either may be meant. {way_out}")
    return path


def moved_along(file: str, old_folder: str, folder: Path) -> str:
    """Where a file lies now, if a folder above both it and `old_folder` was copied or moved."""
    old, now = (Path(os.path.normpath(one)) for one in (old_folder, folder))
    for old_root, root in zip([old, *old.parents], [now, *now.parents], strict=False):
        if Path(file).is_relative_to(old_root):
            moved = root / Path(file).relative_to(old_root)
            return str(moved) if moved.is_file() else file
        if old_root.name != root.name:
            break
    return file
