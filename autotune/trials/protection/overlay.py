"""Plans the mounts that give a trial its own copy-on-write view of some places."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

import psutil

from autotune.trials.protection.places import inside

_COPIED_BYTES = 64 << 20  # A file that no overlay can cover is copied, or else made read-only.


class Overlays:
    """`mounts` is for `confine`, in order. `holders` says where each folder's changes land."""

    def __init__(self, places: list[Path], open_paths: list[Path], layers: Path) -> None:
        self.mounts: list[list[str]] = []
        self.holders: dict[Path, Path] = {}
        self._layers = layers
        self._open = open_paths
        self._mounted = {Path(each.mountpoint) for each in psutil.disk_partitions(all=True)}
        for place in places:
            self._cover(place)
        for path in open_paths:
            if path.is_dir() and inside(path, places):
                self.mounts.append(["bind", str(path), str(path)])

    def _cover(self, path: Path) -> None:
        if inside(path, self._open) or not (path.is_dir() or path.is_file()):
            self.mounts.append(["bind", str(path), str(path)])
        elif path.is_file():
            copy = self._new_layer() / "file"
            copied = _copy_if_small(path, copy)
            self.mounts.append(["bind", str(path), str(copy)] if copied else _read_only(path))
        elif any(path in mount.parents for mount in self._mounted):
            self._rebuild(path)
        else:
            layer = self._new_layer()
            upper, work = self._like(path, layer / "upper"), layer / "work"
            work.mkdir()
            self.mounts.append(["overlay", *map(str, (path, path, upper, work))])

    def _rebuild(self, folder: Path) -> None:
        """An overlay cannot lie over other mounts. So the folder is made anew, entry by entry."""
        copy = self._like(folder, self._new_layer() / "folder")
        self.mounts.append(["bind", str(folder), str(copy)])
        for path in folder.iterdir():
            if path.is_symlink():
                (copy / path.name).symlink_to(path.readlink())
            elif path.is_dir():
                (copy / path.name).mkdir()
                self._cover(path)
            elif not (path.is_file() and _copy_if_small(path, copy / path.name)):
                (copy / path.name).touch()
                self._cover(path)

    def _new_layer(self) -> Path:
        layer = self._layers / str(len(self.mounts))
        layer.mkdir(parents=True)
        return layer

    def _like(self, folder: Path, new: Path) -> Path:
        new.mkdir()
        new.chmod(folder.stat().st_mode | 0o700)
        self.holders[folder] = new
        return new


def _read_only(path: Path) -> list[str]:
    return ["read-only", str(path), str(path)]


def _copy_if_small(path: Path, copy: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.stat().st_size <= _COPIED_BYTES and os.access(path, os.R_OK):
            shutil.copy2(path, copy)
            return True
    return False
