"""Asks which allocator really serves this process."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any


def _bundled_config() -> str | None:
    adapter = sys.modules.get("autotune.runtime.activate.adapter")
    return adapter.served_config() if adapter else None


def allocator_clock() -> Callable[[int], float] | None:
    """Gives a device's seconds in the slow path so far. Only the bundled allocator has one."""
    return (
        sys.modules["autotune.runtime.activate.adapter"].slow_path_seconds
        if _bundled_config()
        else None
    )


def is_native(torch: Any) -> bool:
    return not _bundled_config() and torch.cuda.get_allocator_backend() == "native"


def served_by(torch: Any, snapshot: dict[str, Any] | None = None) -> str:
    """The configuration in force. A snapshot that the caller already has saves taking one."""
    if bundled := _bundled_config():
        return bundled
    if not torch.cuda.is_initialized():  # No allocator to ask: this is what it would be told.
        text = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
    elif is_native(torch):
        settings = (snapshot or torch.cuda.memory._snapshot())["allocator_settings"]
        text = settings["PYTORCH_CUDA_ALLOC_CONF"]
    else:
        return f"backend:{torch.cuda.get_allocator_backend()}"
    if "backend" in text:
        return text
    return f"backend:native,{text}" if text.strip() else "backend:native"
