"""The step clock: decides where a job's steps end."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from autotune.runtime import other_optimizers
from autotune.runtime.patching import call_before

BACKWARD_KEY = 0  # Stands for the optimizer of a job that has none. No object has this id.


class StepClock:
    """Groups optimizer updates into steps. A step lasts until some optimizer updates again.

    So accumulation counts once, and so does a round of several optimizers.
    """

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self.restart()

    def restart(self) -> None:
        self.count = 0
        self.step_us = 0  # Of the latest step, by the host's clock.
        self._by_hand = False
        self._round: set[int] = set()
        self._previous_round: set[int] = set()
        self._timed_step = 0
        self._began = self._ended = time.perf_counter()

    def update(self, optimizer_key: int) -> None:
        """Counts one update, unless the job marks its own steps."""
        if self._by_hand:
            return
        if optimizer_key != BACKWARD_KEY and BACKWARD_KEY in self._round:
            self.count, self._round = 0, set()  # The job has an optimizer after all.
        if not self._round or optimizer_key in self._round:
            self._previous_round, self._round = self._round, set()
            self.count += 1
        self._round.add(optimizer_key)
        self._end_step()

    def mark(self) -> None:
        """Counts a step that the job marked. The first such mark voids the count so far."""
        self.count = self.count + 1 if self._by_hand else 1
        self._by_hand = True
        self._end_step()

    def reached(self, steps: int) -> bool:
        """Whether `steps` steps are over, with no optimizer of the last one still to come."""
        whole = self._by_hand or self._round >= self._previous_round
        return self.count > steps or (self.count == steps and whole)

    def _end_step(self) -> None:
        if self.count != self._timed_step:
            self._timed_step, self._began = self.count, self._ended
        self.step_us = max(1, round((time.perf_counter() - self._began) * 1e6))
        self._on_end()
        self._ended = time.perf_counter()  # Our own work belongs to no step.


def watch_optimizers(torch: Any, on_update: Callable[[Any], None]) -> None:
    """Calls back with an outermost optimizer after each update, or GradScaler's skip of one.

    Until an optimizer is constructed, each backward pass counts as an update by None.
    """
    module = sys.modules["torch.optim.optimizer"]
    updates = 0

    @torch._disable_dynamo
    def after_step(optimizer: Any, *_: Any) -> None:
        nonlocal updates
        updates += 1
        if _open_step_calls(module.__file__) <= 1:
            on_update(optimizer)

    scaled_step = torch.amp.GradScaler.step

    @functools.wraps(scaled_step)
    def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        before = updates
        result = scaled_step(scaler, optimizer, *args, **kwargs)
        if updates == before and scaler.is_enabled():
            after_step(optimizer)
        return result

    module.register_optimizer_step_post_hook(after_step)
    torch.amp.GradScaler.step = step
    on_optimizer = _watch_backward_passes(torch, on_update)
    for name in ("__init__", "__setstate__"):
        call_before(module.Optimizer, name, on_optimizer)
    other_optimizers.watch(on_optimizer, after_step)


def _watch_backward_passes(torch: Any, on_update: Callable[[Any], None]) -> Callable[..., None]:
    """Counts each backward pass as an update, until the function that it returns is called."""
    plain_backward = torch.autograd.backward
    has_optimizer = False
    depth = 0  # Checkpointing starts a pass inside a pass, and on another thread.

    def after_pass() -> None:
        on_update(None)

    uncompiled = torch._disable_dynamo(after_pass)  # Its first call imports the compiler.

    @functools.wraps(plain_backward)
    def counted(*args: Any, **kwargs: Any) -> None:
        nonlocal depth
        depth += 1
        try:
            plain_backward(*args, **kwargs)
        finally:
            depth -= 1
        if depth == 0 and not has_optimizer:
            (uncompiled if "torch._dynamo" in sys.modules else after_pass)()

    def on_optimizer(*_: Any, **__: Any) -> None:
        nonlocal has_optimizer
        has_optimizer = True
        if torch.autograd.backward is counted:
            torch.autograd.backward = plain_backward

    torch.autograd.backward = counted
    return on_optimizer


def weights_of(optimizer: Any) -> Iterator[Any]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def key_of(optimizer: Any) -> int:
    """Identifies an optimizer by its first parameter, since some jobs rebuild one in each step."""
    return id(next(weights_of(optimizer), optimizer))


def _open_step_calls(optimizer_file: str | None) -> int:
    """How many `Optimizer.step` calls are on the stack. Unlike a counter, it survives errors."""
    count = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        count += frame.f_code.co_name == "wrapper" and frame.f_code.co_filename == optimizer_file
        frame = frame.f_back
    return count
