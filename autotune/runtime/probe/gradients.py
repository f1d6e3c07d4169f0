"""Notes what reaches a job's first updates: how large the gradients are, and from which passes."""

# ruff: noqa: B905 (Python 3.9 has no strict zip.)
from __future__ import annotations

import math
import weakref
from typing import Any

from autotune.runtime.clock import key_of, weights_of
from autotune.runtime.patching import call_around, call_before
from autotune.runtime.probe.host_copies import HostCopies

_UPDATES, _TENSORS, _ELEMENTS = 3, 8, 128
_CLIPS = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")


class Gradients:
    """Follows a few weights of the job's first optimizer, through the updates after its first."""

    def __init__(self, torch: Any) -> None:
        self._torch, self._copies = torch, HostCopies(torch)
        self._optimizer_key: int | None = None
        self._weights: list[Any] = []  # Weak references.
        self._by_update: list[list[Any]] = []
        self._around_passes: list[list[Any]] = [[]]  # For each update, before and after each.
        self._unclipped: list[Any] = []
        self._scale_matters = False
        for name in _CLIPS:
            for module in (torch.nn.utils, torch.nn.utils.clip_grad):
                if hasattr(module, name):
                    call_around(torch, module, name, self._on_clip)
        call_before(torch.optim.Optimizer, "load_state_dict", self._on_resume)

    def see_edge_of_pass(self) -> None:
        """Call it before and after each backward pass."""
        if self._weights:
            self._around_passes[-1].append(self._copied())

    def see_update(self, optimizer: Any) -> None:
        if optimizer is None or len(self._by_update) == _UPDATES:
            return
        self._scale_matters |= not _is_scale_free(self._torch, optimizer)
        if self._optimizer_key is None:
            self._optimizer_key, weights = key_of(optimizer), list(weights_of(optimizer))
            self._weights = list(map(weakref.ref, weights[:: -(len(weights) // _TENSORS + 1)]))
        elif key_of(optimizer) == self._optimizer_key:
            self._by_update.append(self._unclipped or self._copied())
            self._around_passes.append([])
            self._unclipped = []
            self._weights = self._weights if len(self._by_update) < _UPDATES else []

    def report(self) -> dict[str, Any]:
        """Call it when the GPU has caught up."""
        updates = [list(map(_size, edges)) for edges in self._around_passes[:-1]]
        passes = sum(map(len, updates)) / 2
        return {
            "gradient_sizes": list(map(_size, zip(*self._by_update))),
            "cleared_share": 1 - sum(map(_passes_kept, updates)) / passes if passes else 0,
            "ignores_loss_scale": bool(self._by_update) and not self._scale_matters,
        }

    def _copied(self) -> list[Any]:
        gradients = [getattr(weight(), "grad", None) for weight in self._weights]
        return list(self._copies.of_starts(gradients, _ELEMENTS))

    def _on_clip(self, *_: Any) -> None:
        """Clipping hides the gradients' scale from the first updates, and not from later ones."""
        self._scale_matters = True
        self._unclipped = self._unclipped or self._copied()

    def _on_resume(self, _optimizer: Any, state_dict: Any) -> None:
        self._scale_matters |= bool(state_dict.get("state"))  # It was made at today's scale.


def _size(copies: Any) -> float:
    return float(sum(abs(value) for copy in copies for value in copy.tolist()))


def _passes_kept(sizes: list[float]) -> float:
    """How many passes' gradients are left at an update, from their sizes before and after each."""
    kept = 0.0
    for left, found in zip([0, *sizes[1::2]], sizes[::2]):
        kept = 1 + kept * (found / left if found < left < math.inf else 1)
    return kept


def _is_scale_free(torch: Any, optimizer: Any) -> bool:
    """Whether an undivided loss gives the same updates, as under Adam without coupled decay."""
    kinds = torch.optim
    if getattr(optimizer, "averages_passes", None) is True or type(optimizer) is kinds.AdamW:
        return True
    decays = any(group.get("weight_decay") for group in optimizer.param_groups)
    return type(optimizer) in (kinds.Adam, kinds.SparseAdam) and not decays
