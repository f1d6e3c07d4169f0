"""Notes what reaches a job's first updates: how large the gradients are, and from which passes."""

# ruff: noqa: B905 (Python 3.9 has no strict zip.)
from __future__ import annotations

import math
import weakref
from typing import Any

from autotune.runtime.clock import key_of, weights_of
from autotune.runtime.patching import call_around
from autotune.runtime.probe.host_copies import HostCopies
from autotune.runtime.probe.weight_averages import WeightAverages

_OPTIMIZERS, _UPDATES, _TENSORS, _ELEMENTS = 4, 3, 8, 128
_MOST_UPDATES = 32  # Of all optimizers together, since one may never update again.
_RESTORED = 0.9  # An update gets more than the last pass left: the job adds them up elsewhere.
_SAME_FACTOR = 0.007  # In powers of two. This is half a percent, which rounding stays below.
_CLIPS = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")


class Gradients:
    """Follows the job's first few optimizers, and notes whether the loss's scale matters."""

    def __init__(self, torch: Any, finds_averages: bool = False) -> None:
        self._finds_averages = finds_averages
        self._torch, self._copies = torch, HostCopies(torch)
        self._followed: dict[int, _Followed] = {}
        self._updates, self._scale_matters = 0, False
        for name in _CLIPS:
            for module in (torch.nn.utils, torch.nn.utils.clip_grad):
                if hasattr(module, name):
                    call_around(torch, module, name, self._on_clip)

    def see_start_of_pass(self) -> None:
        for one in self._followed.values():
            one.averages.look()
        self.see_edge_of_pass()

    def see_edge_of_pass(self) -> None:
        for one in self._open():
            one.see_edge_of_pass()

    def see_update(self, optimizer: Any) -> None:
        if optimizer is None or self._updates == _MOST_UPDATES:
            return
        for earlier in self._followed.values():
            earlier.averages.see_update()
        self._scale_matters |= not _is_scale_free(self._torch, optimizer)
        if (one := self._followed.get(key_of(optimizer))) and one in self._open():
            one.see_update()
        elif not one and len(self._followed) < _OPTIMIZERS:
            weights = list(weights_of(optimizer))
            is_early = self._finds_averages and self._updates < _OPTIMIZERS
            averages = WeightAverages(self._torch, weights if is_early else [], self._copies)
            self._followed[key_of(optimizer)] = _Followed(weights, self._copies, averages)
        self._updates += 1

    def report(self) -> dict[str, Any]:
        """Call it when the GPU has caught up."""
        followed = self._followed.values()
        scale_matters = self._scale_matters or any(one.is_clipped_by_hand() for one in followed)
        return {
            "gradients": [one.report() for one in followed],
            "ignores_loss_scale": bool(followed) and not scale_matters,
        }

    def _open(self) -> list[_Followed]:
        followed = self._followed.values() if self._updates < _MOST_UPDATES else ()
        return [one for one in followed if not one.is_done]

    def _on_clip(self, *_: Any) -> None:
        """Clipping hides the gradients' scale from the first updates, and not from later ones."""
        self._scale_matters = True
        for one in self._open():
            one.see_clip()


class _Followed:
    """Copies of a few of an optimizer's gradients, in the updates after its first."""

    def __init__(self, weights: list[Any], copies: HostCopies, averages: WeightAverages) -> None:
        self._copies, self.averages = copies, averages
        self._weights = list(map(weakref.ref, weights[:: -(len(weights) // _TENSORS + 1)]))
        self._by_update: list[list[Any]] = []
        self._around_passes: list[list[Any]] = [[]]  # For each update, before and after each.
        self._unclipped: list[Any] = []

    @property
    def is_done(self) -> bool:
        return len(self._by_update) == _UPDATES

    def see_edge_of_pass(self) -> None:
        self._around_passes[-1].append(self._copied())
        self._unclipped = []

    def see_clip(self) -> None:
        self._unclipped = self._unclipped or self._copied()

    def see_update(self) -> None:
        self._by_update.append(self._unclipped or self._copied())
        self._around_passes.append([])

    def is_clipped_by_hand(self) -> bool:
        """Whether the job shrinks each update's gradients by another factor, as clipping does.

        An average over the passes has one factor, and a loss scaler's moves by powers of two.
        """
        pairs = zip(map(_size, self._after_last_passes()), map(_size, self._by_update))
        logs = [math.log2(left / size) for left, size in pairs if 0 < size <= left < math.inf]
        return any(abs(math.remainder(one - logs[0], 1)) > _SAME_FACTOR for one in logs)

    def report(self) -> dict[str, Any]:
        updates = [list(map(_size, edges)) for edges in self._around_passes[:-1]]
        passes = sum(map(len, updates)) / 2
        unclipped = self._after_last_passes() if self.is_clipped_by_hand() else self._by_update
        sizes = list(map(_size, zip(*unclipped)))
        shrunk_by = sum(edges[-1] for edges in updates if edges) / (sum(sizes) or math.inf)
        is_cleared = any(0 in edges[2::2] for edges in updates)
        is_restored = is_cleared and 0 < shrunk_by < _RESTORED
        kept = sum(map(_passes_kept, updates))
        return {
            "sizes": sizes,
            "kept_share": kept / passes if passes and not is_restored else 1,
            "shrunk_by": 1 if is_cleared else max(shrunk_by, 1),
            "averages_each_pass": self.averages.move_with_passes,
            "average_periods": self.averages.periods(),
        }

    def _after_last_passes(self) -> list[list[Any]]:
        return [edges[-1] if edges else [] for edges in self._around_passes[:-1]]

    def _copied(self) -> list[Any]:
        gradients = [getattr(weight(), "grad", None) for weight in self._weights]
        return list(self._copies.of_starts(gradients, _ELEMENTS))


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
