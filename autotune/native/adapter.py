"""The functions that the compiled torch adapter exports."""

from __future__ import annotations

import ctypes
from pathlib import Path

from autotune.errors import JobBroken
from autotune.native import library


class Figures(ctypes.Structure):
    """What torch's statistics have no place for."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in ("slow_path_nanoseconds", "spilled_bytes", "peak_spilled_bytes")
    )


class Adapter:
    def __init__(self, path: Path) -> None:
        library.load()
        self._calls = ctypes.CDLL(str(path))
        for name in ("install", "switch", "empty_torchs_cache", "refusal"):
            getattr(self._calls, f"at_torch_{name}").restype = ctypes.c_char_p
        self._calls.at_torch_figures.restype = Figures

    def install(self, config: str) -> None:
        _check(self._calls.at_torch_install(config.encode()), "torch would not take the allocator")

    def switch(self, config: str | None) -> None:
        _check(self._calls.at_torch_switch(config and config.encode()), "cannot change allocator")

    def empty_torchs_cache(self) -> None:
        _check(self._calls.at_torch_empty_torchs_cache(), "cannot empty torch's cache")

    def refusal(self) -> str | None:
        message = self._calls.at_torch_refusal()
        return message and message.decode(errors="replace")

    def figures(self, device: int) -> Figures:
        return self._calls.at_torch_figures(device)


def _check(failure: bytes | None, what: str) -> None:
    if failure:
        raise JobBroken(f"{what}: {failure.decode(errors='replace')}")
