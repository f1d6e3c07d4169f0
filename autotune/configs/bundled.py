"""The knobs of the bundled backends. They are declared, and checked, in C++."""

import ctypes
import functools
import json
from typing import Any

from autotune.runtime import library


@functools.cache
def knobs() -> list[dict[str, Any]]:
    """Each knob's name, backends, type, min, max, default and help."""
    table = library.load().at_knob_table
    table.restype = ctypes.c_char_p
    return json.loads(table())


def normalize(text: str) -> str:
    """The backend, then the knobs that differ from their defaults, in the table's order."""
    canonical = ctypes.c_char_p()
    library.check(library.load().at_normalize_config(text.encode(), ctypes.byref(canonical)))
    return (canonical.value or b"").decode()
