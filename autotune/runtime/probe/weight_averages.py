"""Sees when a job's running averages move: one of its weights (an EMA), or a codebook."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from autotune.runtime.probe.host_copies import HostCopies
from autotune.runtime.probe.timeline import increments

_MATRICES, _ELEMENTS, _LOOKS, _MOST_FOLLOWED = 2, 128, 3, 8
_UNEVEN = 2  # Updates. A copy that is taken at each new best varies by more.
_NEAR = 0.5  # Of a weight's size. Two that were drawn apart differ by 1.4.


class WeightAverages:
    """Looks for tensors with nearly the values of two of `weights`, before three passes in a row.

    It also reads the buffers that are matrices, which batch norm's statistics are not. Each look
    waits for the GPU and walks all objects, so it stops once one finds nothing new. The tensors
    of the first look are also read at each update, which waits for nothing.
    """

    def __init__(self, torch: Any, weights: list[Any], copies: HostCopies) -> None:
        self._is_readable, self._module = copies.is_readable, torch.nn.Module
        matrices = [w for w in weights if copies.is_readable(w) and w.requires_grad and w.dim() > 1]
        self._weights = list(map(weakref.ref, matrices[len(matrices) // 2 :][:_MATRICES]))
        self._states: set[tuple[float, ...]] = set()
        self._new_looks, self._copies = 0, copies
        self._followed: list[tuple[Any, list[Any]]] = []  # Each with its values at the updates.

    @property
    def move_with_passes(self) -> bool:
        return self._new_looks == _LOOKS

    def periods(self) -> list[float]:
        """The updates between each tensor's moves, or all if it never moved. 0 if they vary.

        Call it when the GPU has caught up.
        """
        found = []
        for _, seen in self._followed:
            values = [str(one.tolist()) for one in seen]  # As text, a NaN equals itself.
            moves = [at + 1 for at in range(1, len(values)) if values[at] != values[at - 1]]
            gaps = increments([*moves, len(values)])
            is_even = max(gaps) <= min(gaps[1:-1] or gaps[:1]) + _UNEVEN
            period = moves[-1] / len(moves) if moves else len(values) + 1
            found.append(period if is_even else 0)
        return sorted(found)

    def look(self) -> None:
        weights: list[Any] = [w for one in self._weights if self._is_readable(w := one())]
        new = self._states_near(weights) - self._states if weights else set()
        self._states |= new
        self._new_looks += bool(new)
        if not new or self.move_with_passes:
            self._weights = []

    def see_update(self) -> None:
        """Any average has reason to move after an update, so the first two looks must hold none."""
        for tensor, seen in self._followed:
            seen += self._copies.of_starts([tensor()], _ELEMENTS)
        if self._new_looks < 2:
            self._weights = []

    def _states_near(self, weights: list[Any]) -> set[tuple[float, ...]]:
        """Each copy's first values, and its writes, which change no value while the rate is 0."""
        starts = [(weight, _start(weight)) for weight in weights]
        found: set[tuple[float, ...]] = set()
        own = {one.data_ptr() for w in weights for one in (w, w.grad) if self._is_readable(one)}
        for one in gc.get_objects():
            with contextlib.suppress(Exception):  # A tensor may be a transform's leftover.
                if issubclass(type(one), self._module):
                    found.update(_matrix_states(filter(self._is_readable, one._buffers.values())))
                if not (self._is_readable(one) and one.is_leaf) or one.data_ptr() in own:
                    continue
                for weight, theirs in starts:
                    if one.shape == weight.shape and _is_near(ours := _start(one), theirs):
                        found.add((*ours, one._version if one.dtype == weight.dtype else 0))
                        if not self._states and len(self._followed) < _MOST_FOLLOWED:
                            self._followed.append((weakref.ref(one), []))
        return found


def _matrix_states(buffers: Iterable[Any]) -> Iterator[tuple[float, ...]]:
    """The fractions among each matrix's first values. Whole ones are counts, and a NaN is none."""
    matrices = (one for one in buffers if one.dim() > 1 and one.is_floating_point())
    return (tuple(value for value in _start(one) if value % 1 > 0) for one in matrices)


def _start(tensor: Any) -> tuple[float, ...]:
    return tuple(tensor.detach().view(-1)[:_ELEMENTS].tolist())


def _is_near(ours: tuple[float, ...], theirs: tuple[float, ...]) -> bool:
    distance = sum(abs(value - theirs[at]) for at, value in enumerate(ours))
    return distance < _NEAR * sum(map(abs, theirs))
