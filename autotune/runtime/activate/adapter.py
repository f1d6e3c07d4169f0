"""Swaps the bundled allocator into a torch that has just been imported."""

from __future__ import annotations

import ctypes
from typing import Any

from autotune.errors import AutotuneError, JobBroken
from autotune.native import library
from autotune.runtime import adapter_build

_installed: tuple[str, ctypes.CDLL] | None = None


def install(torch: Any, config: str) -> None:
    """Must precede CUDA's initialisation. It touches no driver, so the process can still fork."""
    global _installed
    canonical = library.normalize_config(config)
    if _installed is not None:
        if _installed[0] != canonical:
            raise AutotuneError(f"the allocator {_installed[0]} is already installed")
        return
    path = adapter_build.build(torch)
    try:
        adapter = ctypes.CDLL(str(path))
    except OSError as error:
        raise JobBroken(f"{adapter_build.FAILURE}: {path} does not load: {error}") from error
    adapter.at_torch_install.restype = ctypes.c_char_p
    adapter.at_torch_slow_path_nanoseconds.restype = ctypes.c_uint64
    refusal = adapter.at_torch_install(canonical.encode())
    if refusal:
        raise JobBroken(f"torch would not take the autotune allocator: {refusal.decode()}")
    _installed = (canonical, adapter)


def served_config() -> str | None:
    """The configuration of the bundled allocator, if it serves this process."""
    return _installed[0] if _installed else None


def slow_path_seconds(device: int) -> float:
    """Time so far in requests that missed the cache, but for those that grew the peak."""
    return _installed[1].at_torch_slow_path_nanoseconds(device) / 1e9 if _installed else 0.0
