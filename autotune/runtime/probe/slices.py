"""Reads `itertools.islice`, with which GluonTS and WebDataset cut a stream into epochs."""

from __future__ import annotations

import contextlib
import gc
import itertools
import warnings
from typing import Any


def state_of(iterator: Any) -> tuple[int, int]:
    """A running slice's stop, and the items that it has given. Zeros for anything else."""
    if type(iterator) is itertools.islice:
        with contextlib.suppress(TypeError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # From Python 3.14 on, a slice does not tell.
            state: Any = iterator.__reduce__()
            _, (_, _, stop, _), count = state
            return stop or 0, count
    return 0, 0


def of_this_process() -> dict[int, int]:
    """The items that each running slice has given, by its stop."""
    found = sorted(state_of(one) for one in gc.get_objects() if type(one) is itertools.islice)
    return {stop: count for stop, count in found if stop}
