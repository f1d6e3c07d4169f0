"""What a process knows of the job's files: which it is made of, and which it may not change."""

# ruff: noqa: PTH112, PTH113, PTH114 (These are the job's own paths, of any type.)
from __future__ import annotations

import errno
import functools
import os
import re
import shutil
import sys
import time
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

_GENERATED = ("torch.", "_remote_module_", "transformers_modules")
_SETTINGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin")
_STARTED_AT = time.time()
_DENIALS = (errno.EACCES, errno.EROFS, errno.EXDEV, errno.EBUSY)
_DENIAL_WORDS = re.compile("|".join([*map(os.strerror, _DENIALS), "cannot be opened"]))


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


def named_settings() -> list[str]:
    """The settings files among the job's arguments."""
    named = (str(word).rpartition("=")[2] for word in sys.argv[1:])
    return [str(Path(name).absolute()) for name in named if name.endswith(_SETTINGS)]


def only_read(names: list[str]) -> list[str]:
    """One that has changed since the start is the job's output."""
    return [n for n in names if os.path.isfile(n) and Path(n).stat().st_mtime < _STARTED_AT]


def denied_file(error: BaseException) -> str:
    """The file that `error` is a refusal to change. Writers in native code do not name it."""
    if isinstance(error, OSError) and error.errno in _DENIALS and error.filename:
        return os.path.realpath(os.fsdecode(error.filename2 or error.filename))
    if _DENIAL_WORDS.search(str(error)):
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            for value in frame.f_locals.values() if frame.f_code.co_name != "<module>" else ():
                if isinstance(value, (str, Path)) and _is_denied(value):
                    return os.path.realpath(value)
    return denied_file(error.__cause__) if error.__cause__ else ""


def _is_denied(path: str | Path) -> bool:
    try:
        if os.path.isfile(path):
            os.close(os.open(path, os.O_WRONLY))
    except OSError as error:
        return error.errno in _DENIALS
    return False


def let_folders_be_renamed() -> None:
    """An overlay without privileges refuses to rename an older folder, so this copies it."""

    def moving(rename: Any) -> Any:
        @functools.wraps(rename)
        def move(src: Any, dst: Any, **relative_to: Any) -> None:
            try:
                rename(src, dst, **relative_to)
            except OSError as error:
                is_folder = os.path.isdir(src) and not os.path.islink(src)
                if error.errno != errno.EXDEV or relative_to or not is_folder:
                    raise
                if os.path.ismount(src):
                    raise
                shutil.copytree(src, dst, symlinks=True, dirs_exist_ok=True)
                shutil.rmtree(src)

        return move

    os.rename, os.replace = moving(os.rename), moving(os.replace)
