"""The knobs of the bundled backends. They are declared, and checked, in C++."""

import ctypes
import functools
import json
from typing import Any

from autotune.native import library


@functools.cache
def knobs() -> list[dict[str, Any]]:
    """Each knob's name, backends, type, min, max, default and help."""
    table = library.load().at_knob_table
    table.restype = ctypes.c_char_p
    return json.loads(table())
