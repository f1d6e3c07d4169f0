"""What the probe notes at the end of each step, and the per-step figures that follow from it."""

# ruff: noqa: B905 (Python 3.9 has no strict zip.)
from __future__ import annotations

import hashlib
import time
from typing import Any, NamedTuple

from autotune.runtime.probe.meter import Reading


class StepEnd(NamedTuple):
    host_seconds: float
    event: Any  # None until the job uses a GPU.
    readings: dict[int, Reading]
    losses_seen: int


class Timeline:
    """Times steps with CUDA events, which are read at the end: the host never waits for them."""

    def __init__(self, torch: Any) -> None:
        self._cuda = torch.cuda
        self._start_seconds = time.perf_counter()
        self._timed_device: int | None = None
        self._card_sampled_at: dict[int, int] = {}
        self.peak_card_used_bytes: dict[int, int] = {}
        self.ends: list[StepEnd] = []

    def end_step(self, number: int, readings: dict[int, Reading], losses_seen: int) -> None:
        """Notes the end of step `number`, from 1. A later end of the same step replaces it."""
        event = None
        if self._timed_device is None:
            self._timed_device = fullest(readings)
        if self._timed_device is not None:
            event = self._cuda.Event(enable_timing=True)
            event.record(self._cuda.current_stream(self._timed_device))
        self.ends[number - 1 :] = [StepEnd(time.perf_counter(), event, readings, losses_seen)]
        for device, reading in readings.items():
            if self._card_sampled_at.get(device) != reading.peak_reserved_bytes:
                self._card_sampled_at[device] = reading.peak_reserved_bytes
                self.sample_card(device)

    def sample_card(self, device: int) -> None:
        free_bytes, card_bytes = self._cuda.mem_get_info(device)
        before = self.peak_card_used_bytes.get(device, 0)
        self.peak_card_used_bytes[device] = max(before, card_bytes - free_bytes)

    def step_seconds(self) -> list[float]:
        """The first step includes start-up. Call it when the GPU has caught up."""
        seconds = [end.host_seconds - self._start_seconds for end in self.ends[:1]]
        for start, end in zip(self.ends, self.ends[1:]):
            if start.event is None:
                seconds.append(end.host_seconds - start.host_seconds)
            else:
                seconds.append(max(0.0, start.event.elapsed_time(end.event) / 1000))
        return seconds

    def readings(self, device: int) -> list[Reading]:
        return [end.readings.get(device, Reading()) for end in self.ends]


def fullest(readings: dict[int, Reading]) -> int | None:
    return max(readings, key=lambda device: readings[device].peak_reserved_bytes, default=None)


def increments(totals: list[Any]) -> list[Any]:
    return [after - before for before, after in zip([0, *totals], totals)]


def request_hash(readings: list[Reading]) -> str:
    """A digest of the bytes asked for in each step; empty if the allocator does not count them.

    The first step is left out if there are others: libraries try workspaces there whose sizes
    depend on the free memory.
    """
    requested = increments([reading.total_requested_bytes for reading in readings])
    if not any(requested):
        return ""
    return hashlib.sha256(repr(requested[1:] or requested).encode()).hexdigest()[:16]
