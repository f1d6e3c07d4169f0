"""Keeps the value of each loss passed to `backward`."""

# ruff: noqa: B905, RUF007 (Python 3.9 has neither a strict zip nor pairwise.)
from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from autotune.runtime.probe.host_copies import HostCopies


def watch_backward(torch: Any, before: Callable[[Any], None], after: Callable[[], None]) -> None:
    """Watches the autograd engine itself, since Megatron and others call it directly."""

    class Engine(torch._C._ImperativeEngine):
        def run_backward(self, *args: Any, **kwargs: Any) -> Any:
            accumulates = args[6] if len(args) > 6 else kwargs.get("accumulate_grad")
            is_recomputation = torch._C._current_graph_task_id() != -1
            if is_recomputation or not accumulates:
                return super().run_backward(*args, **kwargs)
            before(args[0] if args else kwargs["tensors"])
            try:
                return super().run_backward(*args, **kwargs)
            finally:
                after()

    torch.autograd.Variable._execution_engine = Engine()


class Losses:
    def __init__(self, torch: Any) -> None:
        self._copies = HostCopies(torch)
        self._slots: list[Any] = []

    def __len__(self) -> int:
        return len(self._slots)

    def see(self, tensors: Any) -> None:
        self._slots += self._copies.of(tensors)

    def sums(self, ends: list[int], start: int = 0) -> list[float]:
        """The total of each step that had a loss. Call it when the GPU has caught up."""
        spans = [self._slots[first:end] for first, end in zip([start, *ends], ends)]
        return [sum(slot.item() for slot in span) for span in spans if span]

    def diverged(self, ends: list[int]) -> bool:
        """Whether two steps in a row had no finite loss. One still on its way reads as 0."""
        totals = self.sums(ends[1:], start=ends[0])
        return any(not (math.isfinite(a) or math.isfinite(b)) for a, b in zip(totals, totals[1:]))
