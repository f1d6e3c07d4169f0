"""Lists the scripts and settings files that the job is made of."""

# ruff: noqa: PTH100 (These are the job's own paths, of any type.)
from __future__ import annotations

import builtins
import functools
import importlib.util
import io
import os
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any

from autotune.runtime.patching import call_before

_GENERATED = ("torch.", "_remote_module_", "transformers_modules")
SUFFIXES = (
    *(".yaml", ".yml", ".json", ".jsonnet", ".libsonnet", ".toml", ".xml"),
    *(".ini", ".cfg", ".conf", ".gin", ".env", ".py"),
)
_MOST_OPENED, _MOST_BYTES = 200, 1 << 20  # Beyond these, they are data.
_STARTED_AT = time.time()


def own_modules() -> list[str]:
    """The source files of the imported modules that were neither installed nor generated."""
    theirs = (f"{Path(os.__file__).parent}/", f"{Path(__file__).parents[2]}/")
    files = (
        object.__getattribute__(module, "__dict__").get("__file__")  # Lazy modules stay asleep.
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType) and not name.startswith(_GENERATED)
    )
    sources = (name for name in files if isinstance(name, str) and name.endswith(".py"))
    own = (name for name in sources if not name.startswith(theirs) and "-packages/" not in name)
    return list(map(os.path.abspath, own))


def _project(folder: Path) -> Path:
    """The repository that holds `folder`, or else that folder. A home folder has caches too."""
    above = (one for one in (folder, *folder.parents) if str(one) != os.environ.get("HOME"))
    return next((one for one in above if os.path.lexists(one / ".git")), folder)


class OpenedSettings:
    """Takes the place of `open`, and notes the settings files that the job names or opens.

    It is no function, since a class that keeps `open` as an attribute must not get a method.
    """

    def __init__(self) -> None:
        functools.update_wrapper(self, io.open)
        self._open, self._project = io.open, f"{_project(Path.cwd())}/"
        named = (str(word).rpartition("=")[2] for word in sys.argv[1:])
        self.names = {os.path.abspath(name) for name in named if name.endswith(SUFFIXES)}
        self.names |= {os.path.abspath(w[1:]) for w in map(str, sys.argv[1:]) if w[:1] == "@"}
        self.read_first: dict[str, bool] = {}  # Whether each was read before it was written.
        builtins.open = io.open = self
        # Code that is loaded by its path may never become a module.
        call_before(io, "open_code", self._note)
        call_before(importlib.util, "spec_from_file_location", self._note_module)

    def __call__(self, file: Any, *args: Any, **kwargs: Any) -> Any:
        opened = self._open(file, *args, **kwargs)
        self._note(file, opened)
        return opened

    def _note_module(self, name: str, location: Any = None, **_: Any) -> None:
        self._note(location)

    def _note(self, path: Any, opened: Any = None) -> None:
        name = os.fsdecode(path) if isinstance(path, (str, bytes, os.PathLike)) else ""
        if name.endswith(SUFFIXES) and len(self.names) < _MOST_OPENED:
            path = os.path.abspath(name)
            is_near = path.startswith(self._project) or not Path(name).is_absolute()
            is_own = is_near and "-packages/" not in path
            if is_own and Path(path).is_file() and Path(path).stat().st_size <= _MOST_BYTES:
                self.names.add(path)
                self.read_first.setdefault(path, opened is None or not opened.writable())

    def inputs(self) -> list[str]:
        """Drops the job's output: the files that it has changed without having read them."""
        files = filter(os.path.isfile, list(self.names))
        return [n for n in files if self.read_first.get(n) or Path(n).stat().st_mtime < _STARTED_AT]
