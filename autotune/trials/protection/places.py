"""Decides which folders and files a trial must leave as they are."""

# ruff: noqa: PTH110, PTH112, PTH113 (Path's tests raise on a name that is too long or forbidden.)
from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.model.runs import TrialSpec
from autotune.trials.protection.naming import SETTINGS_SUFFIXES, Names

MOST_ENTRIES = 200_000  # Of one place, nearest first, in which links and checkpoints are sought.

_CHECKPOINT = re.compile(
    r"\.(pt|pth|ckpt|safetensors|distcp)$|^pytorch_model.*\.bin$"
    r"|^(checkpoint|ckpt|global_step|step|iter|epoch)[-_=]?\d+$"
)
_SYSTEM = re.compile(r"/(proc|sys|dev(?!/shm)|run(?!/media)|etc|s?bin|lib\w*|usr(?!/src))(/|$)")
# Every program writes in these, so only what is named inside them is covered.
_COMMON = {Path(name) for name in ("/", "/tmp", "/var", "/var/tmp", "/dev/shm", "/home", "/opt")}
_NOT_THE_JOBS = {".git", "__pycache__", "node_modules", "site-packages"}
_MOST_SETTINGS_FILES = 200
_MOST_LINKED_FOLDERS = 64


@dataclass(frozen=True)
class Places:
    folders: list[Path]  # Where the command runs.
    guarded: list[Path]  # What exists of all that is named or linked to. None holds another.
    around: list[Path]  # The same, widened to the folders where new files would appear.
    outputs: list[Path]  # Those of the guarded paths that are not just inputs, as far as we know.
    writable: list[Path]
    unsearched: list[Path]  # Too large for every link in them to be found.

    def checkpoint(self, before: float) -> Path | None:
        """Some file among the outputs that looks like one, and is older than this Unix time."""
        files = (path for path in self.outputs if os.path.isfile(path))
        entries = (Path(e.path) for path in self.outputs for e in _walk(path, self.writable))
        found = (path for path in itertools.chain(files, entries) if _CHECKPOINT.search(path.name))
        return next((path for path in found if path.lstat().st_mtime < before), None)


def find(spec: TrialSpec, env: Mapping[str, str]) -> Places:
    cwd = Path(spec.cwd).resolve()
    writable = [(cwd / path).resolve() for path in spec.writable]
    names = Names(spec.command, cwd, {**env, **spec.job_env})
    folders = [folder for folder in names.folders if os.path.isdir(folder)]
    nearby = (Path(entry.path) for entry in _walk(cwd, []) if _is_settings_file(entry))
    named = names.by_command(spec.job_env)
    named |= names.outputs_in(itertools.islice(nearby, _MOST_SETTINGS_FILES))
    paths = {path for path, _ in named if _is_the_users(path) and not inside(path, writable)}
    own = [child for folder in folders for child in _unless_root(folder)]
    outputs = _Reach([*own, *(p for p, is_output in named if is_output and p in paths)], writable)
    everything = outputs.with_more(paths)
    widened = (_holder(path) for path in {*everything.paths, *paths})
    return Places(
        folders=folders,
        guarded=outermost(everything.paths),
        around=outermost([*everything.paths, *filter(None, widened)]),
        outputs=outermost(outputs.paths),
        writable=writable,
        unsearched=everything.unsearched,
    )


def inside(path: Path, folders: Collection[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def outermost(paths: Iterable[Path]) -> list[Path]:
    distinct = set(paths)
    return sorted(path for path in distinct if distinct.isdisjoint(path.parents))


class _Reach:
    """Some paths, and all that links lead to from there."""

    def __init__(self, starts: Iterable[Path], writable: list[Path]) -> None:
        self._writable = writable
        self.paths: set[Path] = set()
        self.unsearched: list[Path] = []
        pending = outermost(starts)
        while pending:
            pending = _few([target for path in pending for target in self._add(path)])

    def with_more(self, starts: Iterable[Path]) -> _Reach:
        more = _Reach((path for path in starts if not inside(path, self.paths)), self._writable)
        more.paths |= self.paths
        more.unsearched += self.unsearched
        return more

    def _add(self, path: Path) -> Iterator[Path]:
        if inside(path, [*self.paths, *self._writable]) or not os.path.exists(path):
            return
        self.paths.add(path)
        for count, entry in enumerate(_walk(path, self._writable), 1):
            if count == MOST_ENTRIES:
                self.unsearched.append(path)
            if entry.is_symlink():
                target = Path(os.path.realpath(entry.path))
                if not target.is_relative_to(path) and _is_the_users(target):
                    yield target


def _few(targets: list[Path]) -> list[Path]:
    """A data set made of links would otherwise need a mount for each file."""
    paths = outermost(targets)
    while len(paths) > _MOST_LINKED_FOLDERS:
        wider = outermost(path if path.parent in _COMMON else path.parent for path in paths)
        if wider == paths:
            break
        paths = wider
    return paths


def _walk(root: Path, skipped: Collection[Path]) -> Iterator[os.DirEntry[str]]:
    def entries() -> Iterator[os.DirEntry[str]]:
        folders, left_out = deque([str(root)]), set(map(str, skipped))
        while folders:
            with contextlib.suppress(OSError), os.scandir(folders.popleft()) as listing:
                for entry in listing:
                    if entry.path not in left_out and entry.name not in _NOT_THE_JOBS:
                        yield entry
                        if entry.is_dir(follow_symlinks=False):
                            folders.append(entry.path)

    return itertools.islice(entries(), MOST_ENTRIES)


def _is_settings_file(entry: os.DirEntry[str]) -> bool:
    return entry.name.endswith(SETTINGS_SUFFIXES) and os.path.isfile(entry.path)


def _is_the_users(path: Path) -> bool:
    is_program = path.parent.name == "bin" and os.access(path, os.X_OK)
    return not (path in _COMMON or _SYSTEM.match(str(path)) or is_program)


def _holder(path: Path) -> Path | None:
    """The nearest folder that exists, unless everybody writes there."""
    folder = next(each for each in (path, *path.parents) if os.path.isdir(each))
    return folder if _is_the_users(folder) else None


def _unless_root(folder: Path) -> list[Path]:
    """Nothing can be mounted over the root, so a job that runs there has its entries covered."""
    if folder.parents:
        return [folder]
    return [path for path in folder.iterdir() if _is_the_users(path) and not path.is_symlink()]
