"""The Optuna sampler that chooses the next point to run.

It takes the point with the highest expected gain in speed, times the chance that it works and
fits. An estimate only orders the points: none is ruled out before it has run.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from scipy import special

from autotune.jobfile import Grid
from autotune.model.candidate import Parameters
from autotune.search.points.evidence import Evidence
from autotune.search.points.footprint import Footprint
from autotune.search.points.surface import Surface

_WORTH_A_RUN = 0.001  # Of the best speed so far.
_ROUGHNESS = 0.02  # Of speed: what no neighbour tells about a point.


class PointSampler(optuna.samplers.BaseSampler):
    """Set `evidence` before asking. Points of trials still running count as already chosen."""

    evidence: Evidence

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._points = grid.points
        self._row = {point: row for row, point in enumerate(self._points)}
        self._speed, self._memory = Surface(grid), Footprint(grid)
        self._cached: tuple[Any, Parameters | None] = (None, None)
        self.space: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(values) for name, values in grid.choices.items()
        }

    def params(self, point: Parameters) -> dict[str, str]:
        return {name: value for name, value in point if name in self.space}

    def point_of(self, params: dict[str, Any]) -> Parameters:
        return next(point for point in self._points if self.params(point) == params)

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, BaseDistribution]:
        return self.space

    def sample_relative(self, study: Any, trial: Any, search_space: Any) -> dict[str, Any]:
        return self.params(self.promising(study) or self._grid.today)

    def sample_independent(self, study: Any, trial: Any, name: str, distribution: Any) -> Any:
        raise NotImplementedError("A point's parameters are only chosen together.")

    def promising(self, study: optuna.Study) -> Parameters | None:
        """None when no point is worth a run."""
        running = study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.RUNNING])
        pending = [self.point_of(trial.params) for trial in running if trial.params]
        if self._cached[0] != (key := (self.evidence.sightings, pending)):
            worth = self._worth(pending)
            row = int(worth.argmax())
            self._cached = key, self._points[row] if worth[row] > _WORTH_A_RUN else None
        return self._cached[1]

    def _worth(self, pending: list[Parameters]) -> np.ndarray:
        evidence = self.evidence
        chance = self._chance_to_work(pending) * self._chance_to_fit()
        if not evidence.fitting:  # Anything that fits is a gain, however unlikely.
            return chance / max(chance.max(), 1e-300)
        best = evidence.fitting[0].rate
        rows = [self._row[tried.point] for tried in evidence.working]
        speeds = [tried.rate / best for tried in evidence.working]
        errors = [
            speed * math.hypot(evidence.spread / math.sqrt(len(tried.timed)), _ROUGHNESS)
            for speed, tried in zip(speeds, evidence.working, strict=True)
        ]
        # A run under way is expected to be middling, which sends the next one elsewhere.
        rows += [self._row[point] for point in pending]
        errors += [evidence.spread] * len(pending)
        speeds += [min(float(np.mean(speeds)), 1.0)] * len(pending)
        weights, mean, deviation = self._speed.estimate(rows, speeds, errors)
        deviation = np.hypot(deviation, _ROUGHNESS)
        lead = (mean - 1) / deviation
        density = np.exp(-(lead**2) / 2) / math.sqrt(2 * math.pi)
        return weights @ (deviation * (lead * special.ndtr(lead) + density)) * chance

    def _chance_to_fit(self) -> np.ndarray:
        limit = self.evidence.limit_bytes
        sized = [t for t in self.evidence.tried.values() if t.ending in ("ok", "oom")]
        sized = [tried for tried in sized if not tried.may_pass]  # Another allocator may do.
        if not limit or not sized:
            return np.ones(len(self._points))
        is_cut = [tried.ending == "oom" for tried in sized]
        shares = [
            max(tried.needed_bytes / limit, 1.05 if cut else 1e-6)
            for tried, cut in zip(sized, is_cut, strict=True)
        ]
        return self._memory.chance_to_fit([self._row[t.point] for t in sized], shares, is_cut)

    def _chance_to_work(self, pending: list[Parameters]) -> np.ndarray:
        """A value that was only ever part of failures shares the blame for each of them."""
        tried = self.evidence.tried.values()
        cleared = {pair for t in tried if t.ending in ("ok", "oom") for pair in t.point}
        blame: Counter[tuple[str, str]] = Counter()
        for failed in (t for t in tried if t.ending in ("failed", "wrong_loss")):
            suspects = set(self.params(failed.point).items()) - cleared
            blame.update(dict.fromkeys(suspects, 6 // max(len(suspects), 1) or 1))
        chance = np.array([0.6 ** sum(blame[pair] for pair in point) for point in self._points])
        for one in tried:
            chance[self._row[one.point]] *= 0.3 if one.may_pass else 0
        chance[[self._row[point] for point in pending]] = 0
        return chance
