"""Estimates which points fit, from the memory that a few needed.

A job holds a fixed part, its weights and their state, and a part that its parameters multiply: a
number may act in proportion, inversely or not at all, and each other value has a factor of its
own. Below some size the optimizer's update sets the peak instead. Many such laws are drawn, and
moved towards those that explain the runs. A run that did not fit says only "more than this".
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import special

from autotune.jobfile import Grid
from autotune.search.points.surface import scale_of

_LAWS, _ROUNDS, _MOVES = 512, 10, 5
_MISFIT = 0.03  # How far a real job strays from the law that suits it best.
_SURPRISE = 0.01  # The least chance to fit, since no estimate rules a point out.
# Quantiles of a number's power.
_POWERS = ((0, 0.02, 0.15, 0.18, 0.52, 0.57, 0.96, 1), (-2, -1, -1, 0, 0, 1, 1, 2))


class Footprint:
    def __init__(self, grid: Grid) -> None:
        points = [dict(point) for point in grid.points]
        scales, kinds = [], []
        for name, choices in grid.choices.items():
            values = [point[name] for point in points]
            if (logs := scale_of(values)) is not None:
                scales.append(logs)
            else:
                kinds += [np.array(values) == choice for choice in choices]
        features = np.array(scales + kinds, dtype=float).reshape(-1, len(points))
        self._scales, self._features = len(scales), features - features[:, :1]

    def _sizes(self, laws: np.ndarray, rows: np.ndarray, smallest: float) -> np.ndarray:
        """The logarithm of each point's size. Every column of `laws` is a standard normal."""
        level, fixed, floor, effects = np.split(laws, [1, 2, 3], axis=1)
        powers, factors = np.split(effects, [self._scales], axis=1)
        powers = np.interp(special.ndtr(powers), *_POWERS)
        factors = 0.6 * factors * np.abs(factors)  # Most matter little, and a few a great deal.
        varying = np.exp(1.7 * level - 1.7 + np.hstack([powers, factors]) @ self._features[:, rows])
        fixed = 0.1 + 0.9 * special.ndtr(fixed + 0.5)
        return np.log(smallest * np.maximum(fixed + varying, floor > 0))

    def chance_to_fit(
        self, rows: Sequence[int], shares: Sequence[float], at_least: Sequence[bool]
    ) -> np.ndarray:
        """`shares` are the sizes of the points in `rows`, with the limit as 1."""
        random, seen, smallest = np.random.default_rng(0), np.array(rows), min(shares)

        def fit(laws: np.ndarray) -> np.ndarray:
            errors = (self._sizes(laws, seen, smallest) - np.log(shares)) / _MISFIT
            errors = np.where(at_least, np.minimum(errors, 0), errors)
            return -2.5 * np.log1p(errors**2 / 4).sum(axis=1)  # Student's t: one run may be odd.

        # Sequential Monte Carlo: the runs count for more in each round.
        laws = random.standard_normal((_LAWS, 3 + len(self._features)))
        fits, before = fit(laws), 0.0
        for heat in np.geomspace(0.03, 1, _ROUNDS):
            weights = special.softmax((heat - before) * fits)
            drawn = np.searchsorted(np.cumsum(weights), (np.arange(_LAWS) + 0.5) / _LAWS)
            laws, fits, before = laws[drawn], fits[drawn], heat
            for _ in range(_MOVES):
                step = random.random((_LAWS, 1)) * (random.random(laws.shape) < 0.3)
                moved = np.sqrt(1 - step**2) * laws + step * random.standard_normal(laws.shape)
                new = fit(moved)
                taken = -random.exponential(size=_LAWS) < heat * (new - fits)
                laws[taken], fits[taken] = moved[taken], new[taken]
        sizes = self._sizes(laws, np.arange(self._features.shape[1]), smallest)
        return _SURPRISE + (1 - _SURPRISE) * special.ndtr(-sizes / _MISFIT).mean(axis=0)
