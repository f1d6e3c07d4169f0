"""Keeps the value of each loss passed to `backward`."""

# ruff: noqa: B905, RUF007 (Python 3.9 has neither a strict zip nor pairwise.)
from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

_SLOTS_PER_BUFFER = 4096


def watch_backward(torch: Any, on_backward: Callable[[Any], None]) -> None:
    """Watches the autograd engine itself, since Megatron and others call it directly."""

    class Engine(torch._C._ImperativeEngine):
        def run_backward(self, *args: Any, **kwargs: Any) -> Any:
            accumulates = args[6] if len(args) > 6 else kwargs.get("accumulate_grad")
            is_recomputation = torch._C._current_graph_task_id() != -1
            if accumulates and not is_recomputation:
                on_backward(args[0] if args else kwargs["tensors"])
            return super().run_backward(*args, **kwargs)

    torch.autograd.Variable._execution_engine = Engine()


class Losses:
    """Copies losses to pinned host memory, which neither waits for the GPU nor allocates on it.

    Keeping the tensors themselves would pin blocks that the job frees, and change its peak.
    """

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._buffers: dict[tuple[Any, bool], Any] = {}
        self._slots: list[Any] = []

    def __len__(self) -> int:
        return len(self._slots)

    def see(self, tensors: Any) -> None:
        for tensor in tensors:
            if self._is_loss(tensor):
                slot = self._next_slot(tensor)
                slot.copy_(tensor.detach().reshape(()), non_blocking=True)
                self._slots.append(slot)

    def sums(self, ends: list[int], start: int = 0) -> list[float]:
        """The total of each step that had a loss. Call it when the GPU has caught up."""
        spans = [self._slots[first:end] for first, end in zip([start, *ends], ends)]
        return [sum(slot.item() for slot in span) for span in spans if span]

    def diverged(self, ends: list[int]) -> bool:
        """Whether two steps in a row had no finite loss. One still on its way reads as 0."""
        totals = self.sums(ends[1:], start=ends[0])
        return any(not (math.isfinite(a) or math.isfinite(b)) for a, b in zip(totals, totals[1:]))

    def _is_loss(self, tensor: Any) -> bool:
        if type(tensor) is not self._torch.Tensor or tensor.numel() != 1:
            return False
        if tensor.is_cuda:
            return not self._torch.cuda.is_current_stream_capturing()
        return bool(tensor.is_cpu)

    def _next_slot(self, tensor: Any) -> Any:
        # A copy between types would make a temporary on the GPU, so each type has its buffer.
        kind = (tensor.dtype, tensor.is_cuda)
        index = len(self._slots) % _SLOTS_PER_BUFFER
        if index == 0:
            self._buffers.clear()
        if kind not in self._buffers:
            self._buffers[kind] = self._torch.zeros(
                _SLOTS_PER_BUFFER, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
            )
        return self._buffers[kind][index]
