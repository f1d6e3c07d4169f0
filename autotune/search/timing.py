"""Compares the speed of configurations from a few noisy runs each.

A run's score is the log of its mean step time after warm-up, over the same steps in every run.
Scores are fitted as configuration + GPU + noise, so only runs on one GPU are ever compared. The
noise is judged from repeated runs: steps within a run share its luck, and cannot stand in for that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from autotune.model.result import CONFIDENCE, Ratio
from autotune.model.runs import TrialResult

# A step this much slower than in the configuration's other runs was stalled by something else.
_STALL = 1.3
_GROWTH = 0.002  # Of the peak, in one step.


def timed_steps(result: TrialResult) -> list[float]:
    """The slowest rank's step times after warm-up. A job without steps counts as one step."""
    steps = max((rank.step_seconds for rank in result.ranks), key=sum, default=[])
    warm_up = min(max(2, len(steps) // 8), len(steps) - 1)
    return steps[warm_up:] or [result.wall_seconds]


def allocator_share(result: TrialResult) -> float | None:
    """Time in a bundled allocator over step time, in the second half of the steps."""
    shares = []
    for rank in result.ranks:
        half = len(rank.step_seconds) // 2
        if rank.allocator_seconds_per_step and (seconds := sum(rank.step_seconds[half:])):
            shares.append(sum(rank.allocator_seconds_per_step[half:]) / seconds)
    return max(shares, default=None)


class Timing:
    def __init__(self, results: Sequence[TrialResult], paired: bool) -> None:
        """`paired` says that step i does the same work in every run."""
        self._configs = list(dict.fromkeys(result.config for result in results))
        self.step_seconds: dict[str, float] = {}
        self._freedom = 0
        if results:
            self._fit(results, paired)

    def _fit(self, results: Sequence[TrialResult], paired: bool) -> None:
        rows = [timed_steps(result) for result in results]
        steps = np.maximum([row[: min(map(len, rows))] for row in rows], 1e-9)
        steps = steps[:, _steady(results, steps.shape[1])]
        floors = []
        for config in self._configs:
            own = [i for i, result in enumerate(results) if result.config == config]
            if len(own) > 1:
                steps[own] = _without_stalls(steps[own]) if paired else steps[own]
                floors.append(_step_noise(steps[own], paired))
            self.step_seconds[config] = float(steps[own].mean())
        gpus = [(r.node, tuple(rank.device_uuid for rank in r.ranks)) for r in results]
        design = np.array(
            [
                [result.config == config for config in self._configs]
                + [gpu == other for other in dict.fromkeys(gpus)]
                for result, gpu in zip(results, gpus, strict=True)
            ],
            dtype=float,
        )
        self._design, self._solver = design, np.linalg.pinv(design, rcond=1e-9)
        self._scores = np.log(steps.mean(axis=1))
        residuals = self._scores - design @ self._solver @ self._scores
        self._freedom = len(results) - round(np.trace(self._solver @ design))
        if self._freedom:
            # A few runs can agree by luck, but never truly better than their steps allow.
            between_runs = float(residuals @ residuals) / self._freedom
            self._deviation = math.sqrt(max(between_runs, float(np.mean(floors or 0))))

    def ratio(self, config: str, reference: str) -> Ratio | None:
        """None until some run was repeated, and the two have met on one GPU."""
        if not self._freedom or not {config, reference} <= set(self._configs):
            return None
        contrast = np.zeros(self._design.shape[1])
        contrast[self._configs.index(config)] += 1
        contrast[self._configs.index(reference)] -= 1
        weights = contrast @ self._solver
        if np.abs(weights @ self._design - contrast).max() > 1e-6:
            return None
        estimate = float(weights @ self._scores)
        margin = _quantile(self._freedom) * self._deviation * float(np.linalg.norm(weights))
        low, high = math.exp(estimate - margin), math.exp(estimate + margin)
        return Ratio(estimate=math.exp(estimate), low=low, high=high)

    def runs_each(self, gap: float) -> int:
        """Runs of each of two configurations that narrow their interval to `gap` on each side."""
        if not self._freedom:
            return 2
        fits = (
            runs
            for runs in range(2, 1000)
            if _quantile(2 * runs - 2) * self._deviation * math.sqrt(2 / runs) < gap
        )
        return next(fits, 1000)


@functools.cache
def _quantile(freedom: int) -> float:
    return float(special.stdtrit(freedom, (1 + CONFIDENCE) / 2))


def _steady(results: Sequence[TrialResult], count: int) -> list[int]:
    """Which timed steps to compare: those in which no run's peak grew much.

    Growth is warm-up that comes late: a long job pays for it once. Half of the steps always stay.
    """
    growth = np.zeros(count)
    for result in results:
        timed = len(timed_steps(result))
        for peaks in (rank.reserved_bytes_per_step for rank in result.ranks):
            if len(peaks) > timed:
                rises = np.diff(peaks)[-timed:][:count] / max(peaks[-1], 1)
                growth = np.maximum(growth, rises)
    most = max(_GROWTH, float(np.median(growth)))
    return [step for step in range(count) if growth[step] <= most]


def _without_stalls(steps: np.ndarray) -> np.ndarray:
    """Caps one-off stalls. A slow step that comes back in every run stays."""
    fastest = steps.min(axis=0)
    usual = np.median(steps / fastest, axis=1, keepdims=True)
    return np.minimum(steps, fastest * usual * _STALL)


def _step_noise(steps: np.ndarray, paired: bool) -> float:
    """The variance that step noise alone gives to a run's score."""
    shares = steps / steps.sum(axis=1, keepdims=True)
    if paired:
        return float(shares.var(axis=0, ddof=1).sum())
    return float(shares.var(axis=1).mean() * steps.shape[1])
