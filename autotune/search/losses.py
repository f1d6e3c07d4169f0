"""Checks that a configuration leaves the job's arithmetic alone."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from autotune.model.runs import TrialResult

_LEAST_TOLERANCE = 0.001
_SPREADS = 5


def _losses(result: TrialResult) -> dict[tuple[int, int], float]:
    return {
        (rank.rank, step): loss for rank in result.ranks for step, loss in enumerate(rank.losses)
    }


class LossCheck:
    def __init__(self, baselines: Sequence[TrialResult]) -> None:
        runs = [_losses(result) for result in baselines]
        broken = [{key for key, loss in run.items() if not math.isfinite(loss)} for run in runs]
        # Where every baseline overflows, as mixed precision can, that is the job's own doing.
        self._excused = set.intersection(*broken) if broken else set()
        sound = [i for i, keys in enumerate(broken) if keys == self._excused]
        shared = set.intersection(*(set(runs[i]) for i in sound)) if sound else set()
        self._keys = sorted(shared - self._excused)
        # Until a baseline has been repeated, the job's own spread is unknown.
        repeats = max(Counter(baselines[i].config for i in sound).values(), default=0)
        self._tolerance = math.inf
        if self._keys and repeats > 1:
            values = np.array([[runs[i][key] for key in self._keys] for i in sound])
            self._centre = np.median(values, axis=0)
            self._scale = float(np.abs(self._centre).mean()) or 1.0
            spread = float(np.ptp(values, axis=0).max()) / self._scale
            self._tolerance = max(_SPREADS * spread, _LEAST_TOLERANCE)

    def fault(self, result: TrialResult) -> str | None:
        losses = _losses(result)
        for (rank, step), loss in losses.items():
            if not math.isfinite(loss) and (rank, step) not in self._excused:
                return f"Its loss was {loss} at step {step + 1}."
        if math.isinf(self._tolerance):
            return None
        seen = zip(self._keys, self._centre, strict=True)
        gap = max((abs(losses[key] - usual) for key, usual in seen if key in losses), default=0)
        if gap / self._scale > self._tolerance:
            return (
                f"Its loss was {gap / self._scale:.2%} away from the baselines', "
                f"and {self._tolerance:.2%} is allowed."
            )
        return None
