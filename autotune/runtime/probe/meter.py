"""Reads the allocator's statistics as if the job never reset them."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from autotune.runtime.patching import call_before


class Reading(NamedTuple):
    """One device, from the start of the process until now."""

    live_bytes: int = 0
    peak_requested_bytes: int = 0
    peak_reserved_bytes: int = 0
    total_requested_bytes: int = 0
    calls: int = 0  # Allocations and frees: a position in torch's history.
    retries: int = 0
    ooms: int = 0
    allocator_seconds: float = 0.0


class Meter:
    def __init__(self, torch: Any, allocator_seconds: Callable[[int], float] | None) -> None:
        self._torch = torch
        self._allocator_seconds = allocator_seconds
        self._at_peak_reset: dict[int, Reading] = defaultdict(Reading)
        self._at_total_reset: dict[int, Reading] = defaultdict(Reading)
        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            call_before(torch._C, name, lambda device: self._keep(self._at_peak_reset, device))
        for name in ("_cuda_resetAccumulatedMemoryStats", "_accelerator_resetAccumulatedStats"):
            call_before(torch._C, name, lambda device: self._keep(self._at_total_reset, device))

    def read(self) -> dict[int, Reading]:
        """Every device that has served memory. It makes no context and waits for no kernel."""
        cuda = self._torch.cuda
        if not cuda.is_initialized():
            return {}
        devices = filter(self._torch._C._cuda_hasPrimaryContext, range(cuda.device_count()))
        readings = {device: self._read(device) for device in devices}
        return {
            device: now for device, now in readings.items() if now.peak_reserved_bytes or now.ooms
        }

    def _keep(self, kept: dict[int, Reading], device: int) -> None:
        if self._torch.cuda.is_initialized():
            kept[device] = self._read(device)

    def _read(self, device: int) -> Reading:
        stats = self._torch.cuda.memory_stats_as_nested_dict(device)
        requested, counts = stats["requested_bytes"]["all"], stats["allocation"]["all"]
        peaks, totals = self._at_peak_reset[device], self._at_total_reset[device]
        return Reading(
            live_bytes=requested["current"] or stats["allocated_bytes"]["all"]["current"],
            peak_requested_bytes=max(peaks.peak_requested_bytes, requested["peak"]),
            peak_reserved_bytes=max(
                peaks.peak_reserved_bytes, stats["reserved_bytes"]["all"]["peak"]
            ),
            total_requested_bytes=totals.total_requested_bytes + requested["allocated"],
            calls=totals.calls + counts["allocated"] + counts["freed"],
            retries=totals.retries + stats["num_alloc_retries"],
            ooms=totals.ooms + stats["num_ooms"],
            allocator_seconds=self._allocator_seconds(device) if self._allocator_seconds else 0.0,
        )


def limit_memory(torch: Any, limit_bytes: int) -> None:
    """Caps this process's devices. The job may lower the cap, but not raise it."""
    set_fraction = torch._C._cuda_setMemoryFraction

    def capped(fraction: float, device: int) -> None:
        card_bytes = torch.cuda.get_device_properties(device).total_memory
        set_fraction(min(fraction, limit_bytes / card_bytes), device)

    torch._C._cuda_setMemoryFraction = capped
    devices = list(range(torch.cuda.device_count()))
    if os.environ.get("LOCAL_WORLD_SIZE") == str(len(devices)):
        devices = [int(os.environ.get("LOCAL_RANK", 0))]  # Make no context on a peer's card.
    for device in devices:
        with torch.cuda.device(device):
            capped(1.0, device)
