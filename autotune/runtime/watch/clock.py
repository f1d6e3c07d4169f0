"""The steps of a job that runs outside a trial."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from autotune.runtime.probe.steps import StepCounter, watch_optimizers

_clocks: list[StepClock] = []


def mark_step() -> None:
    for clock in _clocks:
        clock.mark()


class StepClock:
    """Calls back at each step's end. With several optimizers, one step ends several times."""

    def __init__(self, torch: Any, on_step: Callable[[], None]) -> None:
        self._cuda = torch.cuda
        self._on_step = on_step
        self.counter = StepCounter()
        self.step_us = 0  # Of the latest step, by the host's clock.
        self._timed_step = 0
        self._began = self._ended = time.perf_counter()
        watch_optimizers(torch, self._on_update)
        _clocks.append(self)

    def mark(self) -> None:
        self.counter.mark()
        self._end_step()

    def _on_update(self, optimizer_key: int) -> None:
        if self._cuda.is_initialized() and self._cuda.is_current_stream_capturing():
            return
        if self.counter.update(optimizer_key):
            self._end_step()

    def _end_step(self) -> None:
        if self.counter.count != self._timed_step:
            self._timed_step, self._began = self.counter.count, self._ended
        self.step_us = max(1, round((time.perf_counter() - self._began) * 1e6))
        self._on_step()
        self._ended = time.perf_counter()  # Our own work belongs to no step.


def rank(torch: Any) -> int:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    named = os.environ.get("RANK") or os.environ.get("SLURM_PROCID", "")
    return int(named) if named.isdigit() else 0
