"""Watches calls to torch's functions without changing what they do."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def call_before(owner: Any, name: str, observer: Callable[..., None]) -> None:
    """Shows each call of `owner.name` to `observer` first, if this build of torch has it."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        observer(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, observed)
