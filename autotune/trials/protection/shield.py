"""Chooses how this machine can protect files, and sets that up for one trial."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from autotune.errors import BadInput
from autotune.model.runs import TrialSpec
from autotune.native import library
from autotune.trials.protection import denial, places
from autotune.trials.protection.overlay import Overlays

Method = Literal["overlay", "user overlay", "landlock", "none"]

CONFINE = Path(__file__).with_name("confine.py")


@dataclass
class Shield:
    cwd: Path  # Where the command starts.
    method: Method = "none"
    mounts: list[list[str]] = field(default_factory=list)
    granted: list[Path] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    guarded: list[Path] = field(default_factory=list)
    holders: dict[Path, Path] = field(default_factory=dict)  # Where a folder's changes land.
    writable: list[Path] = field(default_factory=list)

    def plan(self) -> dict[str, Any]:
        """The argument of `confine`."""
        granted = list(map(str, self.granted))
        return {"mounts": self.mounts, "as_user": self.method != "overlay", "granted": granted}

    def real_path(self, seen: str) -> Path:
        """The user's file behind a path that the job saw."""
        path, stand_in = Path(seen), self.holders.get(Path("/"))
        return "/" / path.relative_to(stand_in) if stand_in and stand_in in path.parents else path

    def keep_writable(self) -> None:
        """Brings out the writable files, and new writable folders, once the job has ended."""
        for path in self.writable:
            folder = max((each for each in self.holders if each in path.parents), default=None)
            made = self.holders[folder] / path.relative_to(folder) if folder else path
            if made.resolve() == path or made.is_symlink():
                continue
            if made.is_file():
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(made, path)
            elif made.is_dir() and not path.exists():
                shutil.copytree(made, path, symlinks=True, dirs_exist_ok=True)


def check(spec: TrialSpec, env: Mapping[str, str], began_at: float = math.inf) -> str:
    """What to tell the user before a command first runs. Raises BadInput if it should not.

    Files that are newer than the Unix time `began_at` were left by earlier trials.
    """
    found = places.find(spec, env)
    if found.guarded and best_method() == "none":
        if checkpoint := found.checkpoint(began_at):
            raise BadInput(
                f"A trial could overwrite the checkpoint {checkpoint}, and this machine allows "
                "neither an overlay mount nor Landlock to prevent that. Search in a copy of the "
                "job that has no checkpoints and send its output to {trial_dir}, or list the path "
                "under `writable`."
            )
        return (
            "This machine allows neither an overlay mount nor Landlock, so nothing stops a trial "
            f"from changing files in {', '.join(map(str, found.outputs or found.guarded))}."
        )
    return " ".join(
        f"{path} is protected, but links past its first {places.MOST_ENTRIES:,} entries are not."
        for path in found.unsearched
    )


def raise_shield(spec: TrialSpec, env: Mapping[str, str], scratch: Path) -> Shield:
    found = places.find(spec, env)
    method = best_method() if found.around else "none"
    shield = Shield(Path(spec.cwd), method, guarded=found.around, writable=found.writable)
    # A cache is the exception only where it lies inside a place, and holds none.
    caches = [path for path in _caches(env) if not any(path in p.parents for p in found.guarded)]
    caches = [path for path in caches if path not in found.guarded]
    open_paths = [scratch.resolve(), *found.writable, *caches]
    if method == "none":
        shield.guarded = []
    elif method != "landlock":
        overlays = Overlays(found.around, open_paths, scratch / "layers")
        shield.mounts, shield.holders = overlays.mounts, overlays.holders
    elif found.guarded:
        _deny(shield, found, open_paths, caches, scratch.resolve())
    return shield


@functools.cache
def best_method() -> Method:
    methods: tuple[Method, ...] = ("overlay", "user overlay", "landlock")
    return next(filter(works, methods), "none")


def works(method: Method) -> bool:
    """Tries it: a confined process must write a file, which only Landlock's is let to change."""
    with tempfile.TemporaryDirectory(prefix="autotune-", ignore_cleanup_errors=True) as name:
        folder = Path(name, "folder").resolve()
        folder.mkdir()
        shield = Shield(folder, method)
        if method == "landlock":
            shield.granted = [folder]
        else:
            shield.mounts = Overlays([folder], [], Path(name, "layers")).mounts
        command = [sys.executable, "-IS", CONFINE, json.dumps(shield.plan()), folder / "file"]
        wrote = subprocess.run(list(map(str, command)), capture_output=True).returncode == 0
        return wrote and (folder / "file").exists() == (method == "landlock")


def _deny(
    shield: Shield, found: places.Places, open_paths: list[Path], caches: list[Path], scratch: Path
) -> None:
    for cache in caches:  # Beside a guarded folder, the job could not make them.
        with contextlib.suppress(OSError):
            cache.mkdir(parents=True, exist_ok=True)
    shield.guarded = found.guarded
    shield.granted = [*denial.all_but(found.guarded), *open_paths]
    if not places.inside(Path(tempfile.gettempdir()).resolve(), shield.granted):
        shield.env["TMPDIR"] = str(scratch / "tmp")
        (scratch / "tmp").mkdir()
    if own := [folder for folder in found.folders if not places.inside(folder, found.writable)]:
        stand_in = shield.holders[Path("/")] = scratch / "stand-in"
        denial.build_stand_in(own, open_paths, stand_in)
        shield.cwd = stand_in / found.folders[0].relative_to("/")


def _caches(env: Mapping[str, str]) -> list[Path]:
    home = Path(env.get("HOME") or Path.home())
    usual = [home / ".cache", home / ".triton", library.cache_directory()]
    named = [Path(value) for name, value in env.items() if _is_cache(name, value)]
    return [Path(os.path.realpath(path)) for path in (*usual, *named)]


def _is_cache(name: str, value: str) -> bool:
    is_named_so = "CACHE" in name or name in ("HF_HOME", "TORCH_HOME", "TORCH_EXTENSIONS_DIR")
    return is_named_so and value.startswith("/") and os.path.isdir(value)  # noqa: PTH112
