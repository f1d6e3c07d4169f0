"""Finds the point that promises most: its expected gain, times the chance that it works and fits.

An estimate only orders the points. None is taken to fail before it has run.
"""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
from scipy import special

from autotune.jobfile import Job
from autotune.model.candidate import Parameters
from autotune.search.decide.best_point import fitting, pick
from autotune.search.evidence.tried_points import Points, Tried
from autotune.search.propose.memory_model import chance_to_fit
from autotune.search.propose.on_demand_runs import hoped_rate
from autotune.search.propose.speed_model import Surface
from autotune.search.propose.survey_settings import may_pass

_WORTH_A_RUN = 0.002  # Of the best speed so far.
_ROUGHNESS = 0.02  # Of speed: what no neighbour tells about a point.
_CLEARLY = 1.05
_SECOND_CHANCE = 0.3  # That a point which failed works again, or under another setting.


class ExpectedGain:
    def __init__(self, job: Job) -> None:
        self._job, self._points = job, job.grid.points
        self._row = {point: row for row, point in enumerate(self._points)}
        self._speed = Surface(job.grid)
        self._cached: tuple[object, Parameters | None] = (None, None)

    def best(self, points: Points, pending: list[Parameters]) -> Parameters | None:
        """The point to run next, or None if none is worth it. Those `pending` are about to."""
        known = [(one.point, one.ending, one.need) for one in points.all]
        if self._cached[0] != (key := (len(points.runs), known, list(pending))):
            worth = self._worth(points, pending)
            row = int(worth.argmax())
            self._cached = key, self._points[row] if worth[row] > _WORTH_A_RUN else None
        return self._cached[1]

    def _worth(self, points: Points, pending: list[Parameters]) -> np.ndarray:
        works, fits = self._chance_to_work(points), self._chance_below(points, points.limit_bytes)
        usable, closed = works * fits, [*pending, *(one.point for one in points.working)]
        works[[self._row[point] for point in closed]] = 0
        rates = {one.point: hoped_rate(points, one) for one in points.all if one.chosen_by}
        if not (best := max((rates[one.point] for one in fitting(points)), default=0)):
            return works * fits / max((works * fits).max(), 1e-300)  # Whatever fits is a gain.
        weights, mean, deviation = self._estimate(points, rates, best, pending)
        chosen, today = pick(points, lambda _: True), self._job.grid.today
        if self._job.goal == "memory" and chosen and today in rates:
            keeps_speed = weights @ special.ndtr((mean - rates[today] / best) / deviation)
            smaller = self._chance_below(points, int(chosen.need.needed_bytes / _CLEARLY))
            return np.asarray(works * keeps_speed * smaller * (_CLEARLY - 1))
        lead = (mean - 1) / deviation
        density = np.exp(-(lead**2) / 2) / math.sqrt(2 * math.pi)
        gain = weights @ (deviation * (lead * special.ndtr(lead) + density))
        for point, twin in points.plain_twins.items():  # Checkpoints only help a point to fit.
            gain[self._row[point]] *= 1 - usable[self._row[twin]]
        return np.asarray(gain * works * fits * self._has_reason(points, usable))

    def _estimate(
        self, points: Points, rates: dict[Parameters, float], best: float, pending: list[Parameters]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Estimates every point's speed. One under way counts as middling, to spread runs."""
        speeds = [rate / best for rate in rates.values()]
        speeds += [min(float(np.mean(speeds)), 1.0)] * len(pending)
        by_point = {one.point: one.chosen_by for one in points.all if one.chosen_by}
        known = [replace(one, runs=one.counted) for one in by_point.values()]  # Not the checks.
        noise = [one.spread(known[-1] if one is known[0] else known[0])[0] for one in known]
        errors = [
            math.hypot(n / len(one.counted) ** 0.5, _ROUGHNESS)
            for n, one in zip(noise, known, strict=True)
        ]
        errors = list(np.multiply(errors + [_ROUGHNESS] * len(pending), speeds))
        rows = [self._row[point] for point in (*rates, *pending)]
        weights, mean, deviation = self._speed.estimate(rows, speeds, errors)
        return weights, mean, np.hypot(deviation, _ROUGHNESS)

    def _has_reason(self, points: Points, usable: np.ndarray) -> np.ndarray:
        """Weighs each point by whether there is a reason to try its batch size.

        A batch below today's needs one: a larger cannot be used, or was seen to be slower, or the
        job lists no larger one but today's. There is none for a batch above one that does not fit.
        """
        if not (name := points.batch_parameter):
            return np.ones(len(usable))
        sizes = np.array([float(dict(point)[name]) for point in self._points])
        others = self._job.grid.choices.keys() - {name}
        rests = np.array([str([pair for pair in p if pair[0] in others]) for p in self._points])
        is_below = (rests[:, None] == rests) & (sizes[:, None] < sizes)  # The row's, the column's.
        too_large = [self._row[one.point] for one in _sized(points) if one not in fitting(points)]
        may_fit = ~is_below[too_large].any(axis=0)
        rates = {point: one.chosen_by.rate for point, one in points.tried.items() if one.chosen_by}
        seen, speeds = [self._row[point] for point in rates], np.array(list(rates.values()))
        if (is_below[np.ix_(seen, seen)] & (speeds[:, None] > _CLEARLY * speeds)).any():
            return np.asarray(may_fit)
        is_in_doubt = sizes < min(sizes[0], sizes[1:].max(initial=0))
        return np.asarray(may_fit * np.where(is_in_doubt, 1 - (is_below * usable).max(axis=1), 1))

    def _chance_below(self, points: Points, limit: int | None) -> np.ndarray:
        """For each point, the chance that it needs no more than `limit`."""
        if not (limit and (sized := _sized(points))):
            return np.ones(len(self._points))
        cut, floor = [one.ending == "oom" for one in sized], _CLEARLY * (points.limit_bytes or 0)
        sizes = [max(one.need.needed_bytes, floor if one.ending == "oom" else 1) for one in sized]
        rows = [self._row[one.point] for one in sized]
        shares = [size / limit for size in sizes]
        return chance_to_fit(self._job.grid, points.batch_parameter, rows, shares, cut)

    def _chance_to_work(self, points: Points) -> np.ndarray:
        """For each point, the chance that it runs: low for values only seen in failures."""
        tried, choices = points.tried.values(), self._job.grid.choices
        cleared = {pair for one in tried if one.ending in ("ok", "oom") for pair in one.point}
        blame: Counter[tuple[str, str]] = Counter()
        for failed in (one for one in tried if one.ending in ("failed", "wrong_loss")):
            suspects = {pair for pair in failed.point if pair[0] in choices} - cleared
            blame.update(dict.fromkeys(suspects, 6 // max(len(suspects), 1) or 1))
        chance = np.array([0.6 ** sum(blame[pair] for pair in point) for point in self._points])
        for one in (one for one in tried if not one.speed):
            chance[self._row[one.point]] *= _SECOND_CHANCE if may_pass(points, one) else 0
        return chance


def _sized(points: Points) -> list[Tried]:
    """The points whose memory is known: they worked, or ran out of it for good."""
    ended = (one for one in points.tried.values() if one.ending in ("ok", "oom"))
    return [one for one in ended if not may_pass(points, one)]
