"""Keeps the value of each loss passed to `backward`."""

# ruff: noqa: B905 (Python 3.9 has no strict zip.)
from __future__ import annotations

from typing import Any

_SLOTS_PER_BUFFER = 4096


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

    def see(self, tensors: Any, grad_tensors: Any = None) -> None:
        """Takes the arguments of `torch.autograd.backward`."""
        if grad_tensors is not None:  # Recomputation or a pipeline stage, not a loss.
            return
        for tensor in tensors if isinstance(tensors, (list, tuple)) else [tensors]:
            if self._is_loss(tensor):
                slot = self._next_slot(tensor)
                slot.copy_(tensor.detach().reshape(()), non_blocking=True)
                self._slots.append(slot)

    def sums(self, ends: list[int]) -> list[float]:
        """The total of each step that had a loss. Call it when the GPU has caught up."""
        spans = [(start, end) for start, end in zip([0, *ends], ends) if end > start]
        return [sum(slot.item() for slot in self._slots[start:end]) for start, end in spans]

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
            self._buffers[kind] = self._torch.empty(
                _SLOTS_PER_BUFFER, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda
            )
        return self._buffers[kind][index]
