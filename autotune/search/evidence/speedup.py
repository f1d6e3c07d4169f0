"""How much faster one point is than another, with an interval that covers both kinds of luck.

A process has its luck, which repeats reveal. A window of steps has its own, which the steps reveal.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
from scipy import special

from autotune.model.result import CONFIDENCE, Ratio
from autotune.search.evidence.step_time import Timed

# Runs differed by 0.6% where steps did by 4%, and by 5.8% where steps did by 8%. A few repeats
# cannot tell a job's own figure, so one is assumed from its steps, with the weight of one repeat.
_STEP_NOISES, _ASSUMED_SPREADS, _ASSUMED_REPEATS = (0.04, 0.08), (0.015, 0.058), 1
# Student's law lets two runs that differ by a third stand for processes that differ threefold.
# None does, so no more than this spread is taken to hide beyond the one that was seen.
_UNSEEN = 0.15
_MOST = 0.75  # Of a run. Its last steps are what tells a warm-up.


@dataclass(frozen=True)
class Speed:
    """The speed of one point, from its runs."""

    samples: float  # In a step.
    counted: Sequence[Timed]  # The runs that make its figure.
    runs: Sequence[Timed]  # With those that only show how much its runs differ.

    @cached_property
    def step_seconds(self) -> float:
        return float(np.mean([run.step_seconds for run in self.counted]))

    @property
    def rate(self) -> float:
        """Samples per second."""
        return self.samples / self.step_seconds

    @property
    def is_sorted(self) -> bool:
        """Whether its batches came sorted by length, so that its runs met only some lengths."""
        return any(run.is_sorted for run in self.counted)

    def spread(self, other: Speed) -> tuple[float, int]:
        """The standard deviation of the logarithm of a run's speed, and its degrees of freedom."""
        noise = _step_noise(*[*self.runs, other.runs[0]][:2])
        noise = math.inf if self.runs[0].is_loader_bound else noise  # It waits for the CPU.
        assumed = float(np.interp(noise, _STEP_NOISES, _ASSUMED_SPREADS))
        logs = np.log([run.step_seconds for run in self.runs])
        squares = _ASSUMED_REPEATS * assumed**2 + logs.var() * len(logs)
        freedom = _ASSUMED_REPEATS + len(logs) - 1
        return math.sqrt(squares / freedom), freedom


def over(one: Speed, other: Speed) -> Ratio:
    """The speed of `one` over that of `other`, with its interval. Above 1, `one` is faster."""
    if one is other:
        return Ratio(estimate=1, low=1, high=1)
    parts: list[tuple[float, float]] = []  # Variances, each with its degrees of freedom.
    for speed, partner in ((one, other), (other, one)):
        spread, freedom = speed.spread(partner)
        parts.append((spread**2 / len(speed.counted), freedom))
    # A step that is long at both points, such as one with a long batch, moves no ratio.
    length = 1 + max(run.steps[-1] for run in (*one.counted, *other.counted))
    pull = _pull(one.counted, length) - _pull(other.counted, length)
    parts.append((float(pull @ pull), max(int(np.count_nonzero(pull)) - 1, 1)))
    variance = sum(part for part, _ in parts)
    welch = variance**2 / sum(part**2 / freedom for part, freedom in parts)  # Degrees of freedom.
    tail = (1 - CONFIDENCE) / 2 / min(len(one.counted), len(other.counted))  # A look at each round.
    by_student = special.stdtrit(welch, 1 - tail) * math.sqrt(variance)
    factor = math.exp(min(by_student, special.ndtri(1 - tail) * math.sqrt(variance + _UNSEEN**2)))
    low, high = _least(one, other, factor), 1 / _least(other, one, factor)
    return Ratio(estimate=one.rate / other.rate, low=low, high=high)


def _least(one: Speed, other: Speed, noise: float) -> float:
    """The least that `one` gains, with the noise against it and the costs that step times hide."""
    ours, theirs = noise * (1 + unreached_stalls(one, other)) / one.rate, 1 / other.rate
    ours *= _unmet_length(one, other)
    with_phases = (theirs + phase_cost(other, one)) / (ours + phase_cost(one, other))
    once_warm = max(theirs * (1 - noise * unended_warm_up(other, one)), min(theirs, 1 / one.rate))
    return min(with_phases, once_warm / ours)


def _unmet_length(one: Speed, other: Speed) -> float:
    """How much longer the samples of `other` were, where sorted batches gave `one` short ones."""
    ours, theirs = (fmean(run.elements for run in x.counted) / x.samples for x in (one, other))
    return max(theirs / ours, 1) if ours and (one.is_sorted or other.is_sorted) else 1


def unreached_stalls(one: Speed, other: Speed) -> float:
    """The share that stalls may add to `one`, which `other` met after more samples than it ran."""
    reach = one.samples * (1 + max(run.steps[-1] for run in one.counted))
    late = (run.stall_seconds for run in other.counted if run.first_stall * other.samples >= reach)
    return sum(late) / len(other.counted) / other.samples * one.rate


def phase_cost(one: Speed, other: Speed) -> float:
    """The seconds a sample that were set aside, if both evaluate and save as often.

    Runs with fewer samples that met none pay as much for each as `other` does.
    """
    ours, theirs = (
        fmean([run.aside_seconds for run in x.counted if run.aside_seconds] or [0])
        for x in (one, other)
    )
    apart = min(run.aside_period * x.samples for x in (one, other) for run in x.counted)
    return (ours or (theirs if one.samples < other.samples else 0)) / apart


def unended_warm_up(one: Speed, other: Speed) -> float:
    """The share of `one` that may be warm-up, since that of `other` outlasted most of its runs.

    A cache fills by samples, not by steps.
    """
    reach = one.samples * min(run.steps[-1] for run in one.counted)
    long = (r.cold_seconds for r in other.counted if r.steps[0] * other.samples >= reach * _MOST)
    if one.samples >= other.samples or any(run.cold_seconds for run in one.counted):
        return 0.0
    return max(long, default=0) / other.samples * one.rate


def _pull(runs: Sequence[Timed], length: int) -> np.ndarray:
    """By what share each step moves the mean."""
    pull = np.zeros(length)
    for run in runs:
        pull[run.steps] += (run.seconds / run.step_seconds - 1) / len(run.steps) / len(runs)
    return pull


def _step_noise(one: Timed, other: Timed) -> float:
    """What the same steps differ by in two runs, beyond the runs' own luck."""
    _, ours, theirs = np.intersect1d(one.steps, other.steps, return_indices=True)
    ratios = one.seconds[ours] / other.seconds[theirs]
    logs = np.log(ratios[ratios > 0])  # A short stall may fall below zero once stalls are spread.
    return float(1.05 * np.median(np.abs(logs - np.median(logs)))) if len(logs) > 1 else math.inf
