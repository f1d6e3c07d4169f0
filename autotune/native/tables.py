"""The bundled backends and their knobs. They are declared, and checked, in C++."""

from __future__ import annotations

import ctypes
import functools
import json
from typing import Any

from autotune.native import library


def _table(name: str) -> list[dict[str, Any]]:
    function = getattr(library.load(), name)
    function.restype = ctypes.c_char_p
    return json.loads(function())


@functools.cache
def knobs() -> list[dict[str, Any]]:
    """Each knob's name, backends, type, min, max, default, help and assumption."""
    return _table("at_knob_table")


@functools.cache
def backends() -> list[dict[str, Any]]:
    """Each backend's name, and whether it is replayable."""
    return _table("at_backend_table")
