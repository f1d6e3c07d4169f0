"""The one step time: the total over the steps after warm-up, divided by their number.

Only a step that is known to hold an evaluation or a save may be set aside. Any other stall counts.
"""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

import numpy as np

from autotune.model.journal import Observation
from autotune.model.runs import RankResult
from autotune.search.evidence import counted_work, phases, ramps
from autotune.search.evidence.phases import LEAST_WARM_UP

_SETTLED, _SETTLED_DEVIATIONS = 1.05, 2.0  # A step within either of the last ones is not slow.
_LONG_WARM_UP = 4  # Steps.
_MOSTLY = 0.6
_STALL = 2.0  # Times the usual step.
# Sizes are sorted if they have this rank correlation with the step, over this range and count.
_SORTED, _SORTED_RANGE, _FEWEST_SORTED = 0.9, 1.25, 8
_LOADER_BOUND = 0.9  # Of a step, that the loader's workers need.


class Timed(NamedTuple):
    """The steps of one run that count."""

    steps: np.ndarray  # Their numbers, from 0.
    seconds: np.ndarray
    first_stall: float = math.inf  # The step of the first that is half as long as the longest.
    stall_seconds: float = 0.0  # What stalls add to `step_seconds`.
    aside: Mapping[int, float] = {}  # What each step that was set aside took beyond it.
    aside_period: float = math.inf  # The whole steps from one of those to the next.
    cold_seconds: float = 0.0  # What a step of a long warm-up took beyond it.
    loader_factor: float = 1.0  # By which `seconds` were raised for what the loader's workers cost.
    is_loader_bound: bool = False
    elements: float = 0.0  # That entered the model in a step, if they were counted.
    is_sorted: bool = False  # Its batches kept getting longer, or shorter.

    @property
    def step_seconds(self) -> float:
        return float(self.seconds.mean())

    @property
    def aside_seconds(self) -> float:
        return fmean(self.aside.values() or [0])

    def with_phases(self, most_seconds: float = math.inf) -> "Timed":
        """The same with the evaluations and saves, spread over the steps between them.

        Each counts for `most_seconds` at most, since a short run cannot tell what it paid once.
        """
        costs = np.minimum(list(self.aside.values()), most_seconds)
        cost = float(costs.mean()) if self.aside else 0.0
        luck = costs - cost
        steps = np.array([*self.steps, *self.aside], dtype=int)
        seconds = np.append(self.seconds, self.step_seconds + luck) + cost / self.aside_period
        return self._replace(steps=np.sort(steps), seconds=seconds[steps.argsort()], aside={})


def slowest_rank(run: Observation) -> RankResult:
    rank = max(run.result.ranks, key=lambda rank: sum(rank.step_seconds), default=RankResult())
    return ramps.at_first_size(rank)


def all_seconds(run: Observation) -> np.ndarray:
    """The time of every step of the slowest rank. A job without steps counts as one step."""
    return np.maximum(slowest_rank(run).step_seconds or [run.result.wall_seconds], 1e-9)


def timed(run: Observation, most_steps: int | None = None, finds_warm_up: bool = True) -> Timed:
    """The steps that count, and their times. `most_steps` cuts runs to the same batches."""
    rank, seconds = slowest_rank(run), phases.warm(run, all_seconds(run))[:most_steps]
    every = np.arange(len(seconds))
    if len(steps := np.setdiff1d(every, phases.steps_of(run))) <= _MOSTLY * len(every):
        steps = every  # Evaluating is part of this job's every step.
    elements = np.array(rank.elements_per_step[: len(seconds)])
    elements = elements if len(elements) == len(seconds) else np.zeros(len(seconds))
    start = warm_up(seconds[steps], elements[steps])
    cold, steps = np.split(steps, [start if finds_warm_up else min(start, LEAST_WARM_UP)])
    shares = _share_of_a_batch(rank, len(seconds))
    done = shares[steps]
    whole = seconds[steps] + (1 - done) * seconds[steps].sum() / done.sum()
    stalled = whole > _STALL * np.quantile(whole, 1 - _MOSTLY)
    even = _with_even_stalls(steps, whole, stalled)
    usual = float(even.mean())
    workers = (np.take(each, steps, mode="clip") for each in rank.worker_seconds_per_step)
    needed = [each.sum() / done.sum() for each in workers]
    if is_loader_bound := bool(sum(needed) > _LOADER_BOUND * usual):  # Its stalls are only bursts.
        even, stalled = np.full(len(steps), usual), np.zeros_like(stalled)
    factor = float(max([usual, *needed]) + rank.restart_seconds) / usual
    cold_step = np.median(seconds[cold[1:]]) if len(cold) >= _LONG_WARM_UP else 0
    left_out = np.setdiff1d(every, [*cold, *steps])
    aside = left_out[left_out > steps[0]]
    if not len(aside) and phases.may_recur(run):  # One that recurs is no part of the warm-up.
        aside = left_out[-1:]
    return Timed(
        steps,
        even * factor,
        first_stall=min(steps[stalled & (whole >= whole.max() / 2)], default=math.inf),
        stall_seconds=float(usual - whole[~stalled].mean()) if stalled.any() else 0.0,
        aside={int(step): max(float(seconds[step] - usual * shares[step]), 0) for step in aside},
        aside_period=phases.period(run) * float(shares.mean()) if len(aside) else math.inf,
        cold_seconds=max(float(cold_step - usual), 0),
        loader_factor=factor,
        is_loader_bound=is_loader_bound,
        elements=float(elements[steps].sum() / done.sum()),
        is_sorted=_is_sorted(elements[1:]),
    )


def warm_up(seconds: np.ndarray, elements: np.ndarray | None = None) -> int:
    """The steps before the times settle: the longest start that is mostly slower than the end.

    A step with more `elements` than those at the end may take longer by as much.
    """
    end = max(len(seconds) // 4, 3)
    level = np.median(seconds[-end:])
    deviation = 1.48 * np.median(np.abs(seconds[-end:] - level))
    if elements is not None and (usual := np.median(elements[-end:])):
        seconds = seconds / np.maximum(elements / usual, 1)
    slow = seconds[LEAST_WARM_UP:-end] > max(
        _SETTLED * level, level + _SETTLED_DEVIATIONS * deviation
    )
    counts = np.arange(1, len(slow) + 1)
    longest = counts[slow & (np.cumsum(slow) > _MOSTLY * counts)].max(initial=0)
    return min(LEAST_WARM_UP + int(longest), len(seconds) - 1)


def _is_sorted(elements: np.ndarray) -> bool:
    if len(elements) < _FEWEST_SORTED or elements.max() <= _SORTED_RANGE * elements.min():
        return False
    ranks = np.searchsorted(np.sort(elements), elements)
    return bool(abs(np.corrcoef(np.arange(len(ranks)), ranks)[0, 1]) > _SORTED)


def _share_of_a_batch(rank: RankResult, count: int) -> np.ndarray:
    """Each step's samples as a share of a whole batch, or 1 where they always vary.

    Rows are no samples in a batch of graphs, or where the sequence comes first. The loader knows
    better there. Without one, only the elements can tell.
    """
    rows = _shares(rank.rows_per_step, rank.passes_per_step, count)
    if any(rank.loaded_samples_per_step):
        other = _shares(rank.loaded_samples_per_step, rank.passes_per_step, count)
    else:
        other = _shares_at_epoch_ends(rank.elements_per_step, count)
    return other if other.sum() < min(rows.sum(), count) - 1 else rows


def _shares_at_epoch_ends(elements: list[int], count: int) -> np.ndarray:
    """Finds steps at even distances that lie further below the others than those lie apart."""
    sizes, shares = np.maximum(elements[:count], 1), np.ones(count)
    ranked = np.sort(sizes if len(sizes) == count else shares)
    for least in ranked[1:][np.diff(ranked) > ranked[-1:] - ranked[1:]][::-1]:
        ends = np.flatnonzero(sizes < least)
        if ends[0] and np.array_equal(ends, np.arange(ends[0], count, ends[0] + 1)):
            shares[ends] = sizes[ends] / np.delete(sizes, ends).mean()
            break
    return shares


def _shares(counts: list[int], passes: list[int], count: int) -> np.ndarray:
    whole = max(counted_work.without_leftovers(counts, passes), default=0)
    if len(counts) < count or not whole or counts.count(whole) < len(counts) // 2:
        return np.ones(count)
    return np.maximum(counts[:count], 1) / whole


def _with_even_stalls(steps: np.ndarray, seconds: np.ndarray, stalled: np.ndarray) -> np.ndarray:
    """Spreads a stall that comes every so many steps over them, wherever the run cut its cycle."""
    gaps = set(np.diff(steps[stalled]).tolist())
    first, *_, last = np.flatnonzero(stalled) if gaps else (0, 0)
    if len(gaps) != 1 or max(first + 1, len(steps) - last) > (period := gaps.pop()):
        return seconds
    excess = seconds[stalled].mean() - seconds[~stalled].mean()
    return np.asarray(seconds - stalled * excess + excess / period)
