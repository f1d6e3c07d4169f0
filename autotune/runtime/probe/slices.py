"""Reads `itertools.islice`, with which GluonTS and WebDataset cut a stream into epochs."""

from __future__ import annotations

import contextlib
import gc
import itertools
import warnings
from typing import Any


def items_left(iterator: Any) -> int:
    """What a slice may still give. 0 for anything else."""
    return len(_state(iterator)[0])


def of_this_process() -> dict[int, int]:
    """The items that each running slice has read, by its stop."""
    states = (_state(one) for one in gc.get_objects() if type(one) is itertools.islice)
    return dict(sorted((left.stop, count) for left, count in states if left.stop))


def _state(iterator: Any) -> tuple[range, int]:
    """The positions that a slice with a stop has yet to give, and the items that it has read."""
    if type(iterator) is itertools.islice:
        with contextlib.suppress(TypeError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # From Python 3.14 on, a slice does not tell.
            state: Any = iterator.__reduce__()
            _, (_, start, stop, step), count = state
            return range(start, stop, step), count
    return range(0), 0
