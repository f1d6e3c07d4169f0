# type: ignore
"""Activates the hook in any interpreter that has this folder on PYTHONPATH.

It loads the `autotune` package by path, so that none of the packages installed beside it become
visible to the job. Every Python that the job starts runs this file, however old it is.
"""

import os
import sys

_SWITCHES = ("ALLOC_CONF", "TRIAL", "RECORD", "WATCH")


def _activate():
    import importlib.util
    from pathlib import Path

    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    is_wanted = any(os.environ.get("AUTOTUNE_" + name) for name in _SWITCHES)
    if not is_wanted and importlib.util.find_spec("autotune"):
        return  # A bundle's part of the package must not hide the whole, and with it the command.
    if "autotune" not in sys.modules:
        spec = importlib.util.spec_from_file_location("autotune", here.parents[2] / "__init__.py")
        sys.modules["autotune"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["autotune"])
    importlib.import_module("autotune.runtime.activate.hook").activate()


def _run_the_one_we_hide():
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if sys.version_info >= (3, 9):  # noqa: UP036
    _activate()
    _run_the_one_we_hide()
