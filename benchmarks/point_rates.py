"""How often the search over job parameters finds the best point, in simulation.

    python benchmarks/point_rates.py [JOBS]

Only the runs are simulated. The sampler, the repeats and the decision are the product's own.
Beside them: points drawn at random, and doubling the batch until it no longer fits.
"""

from __future__ import annotations

import itertools
import math
import random
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from statistics import fmean

import optuna
from simulated_jobs import Simulated, made_up, neox

from autotune.model.candidate import Parameters
from autotune.search.points import decision, proposing
from autotune.search.points.evidence import Evidence, Sighting
from autotune.search.points.sampler import PointSampler

RUNS = 15  # The default budget, with the last two, which time today's point and the pick again.
STEPS = 35  # That are timed.
# Standard deviations of step time: per run, and per step.
NOISE = {"quiet": (0.006, 0.04), "noisy": (0.058, 0.08)}
CLOSE = 0.03


class Trials:
    def __init__(self, job: Simulated, noise: str, seed: int) -> None:
        self.job, self.rng, self._noise = job, random.Random(seed), NOISE[noise]
        self.evidence = Evidence(job.grid, (), job.limit_bytes, max_slowdown=0.01)

    def run(self, point: Parameters, is_check: bool = False) -> None:
        job = self.job
        if point not in job.seconds:
            run = Sighting(point, "failed", may_pass=True)
        elif job.peak_bytes[point] > job.card_bytes:
            run = Sighting(point, "oom", peak_bytes=job.card_bytes)
        else:
            limit = proposing.give_up_step_seconds(self.evidence, point) or math.inf
            seconds = job.seconds[point] * self.rng.lognormvariate(0, self._noise[0])
            steps = 3 if seconds > limit else STEPS
            seconds *= self.rng.lognormvariate(0, self._noise[1] / math.sqrt(steps))
            run = Sighting(point, "ok", seconds, job.peak_bytes[point], stopped_early=steps < STEPS)
        run = replace(run, is_check=is_check)
        self.evidence = replace(self.evidence, sightings=(*self.evidence.sightings, run))

    @property
    def count(self) -> int:
        return len(self.evidence.sightings)

    def pick(self) -> Parameters:
        chosen = decision.pick(self.evidence)
        return chosen.point if chosen else self.job.grid.today


def ours(trials: Trials, runs: int, slots: int = 1) -> Parameters:
    sampler = PointSampler(trials.job.grid)
    study = optuna.create_study(sampler=sampler, directions=list(proposing.OBJECTIVES.values()))
    proposer = proposing.Proposer(sampler, study)
    while points := proposer.propose(trials.evidence, lambda: slots, runs - trials.count):
        for point in points:
            trials.run(point)
    return trials.pick()


def at_random(trials: Trials, runs: int) -> Parameters:
    today, *others = trials.job.grid.points
    for point in [today, *trials.rng.sample(others, min(runs - 1, len(others)))]:
        trials.run(point)
    return trials.pick()


def doubling(trials: Trials, runs: int) -> Parameters:
    """As batch size finders do: the largest batch that fits, with all else as it is."""
    job = trials.job
    (_, batch), *rest = best = job.grid.today
    for power in itertools.islice(itertools.count(), runs):
        point = (("batch", str(int(batch) * 2**power)), *rest)
        if point not in job.grid.samples:
            break
        trials.run(point)
        if not job.rate(point):
            break
        best = point
    return best


@dataclass(frozen=True)
class Rates:
    best: float
    close: float  # Within 3% of the best.
    speed: float  # The mean share of the best point's speed.
    runs: float
    covered: float  # The interval on the speed-up holds the true one.


def rates(
    method: Callable[[Trials, int], Parameters], jobs: Iterable[Simulated], noise: str, runs: int
) -> Rates:
    rows = []
    for seed, job in enumerate(jobs):
        trials = Trials(job, noise, seed)
        point = method(trials, runs - 2)
        share = job.rate(point) / job.rate(job.best)
        for checked in dict.fromkeys((job.grid.today, point)):
            trials.run(checked, is_check=True)
        gain = decision.speedup(trials.evidence, point)
        covered = bool(gain and gain.low <= job.rate(point) / job.rate(job.grid.today) <= gain.high)
        rows.append((share == 1, share >= 1 - CLOSE, share, trials.count, covered))
    return Rates(*map(fmean, zip(*rows, strict=True)))


def main(count: int) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    jobs = [made_up(seed) for seed in range(count)]
    for limit_gib in 14, 20, 24, 45:
        found = rates(ours, [neox(limit_gib)] * min(count, 100), "quiet", RUNS)
        print(f"NeoX in {limit_gib} GiB: the best in {found.best:.1%}, after {found.runs:.1f} runs")
    print("| Noise | Method | Within 3% | Share of best speed | Runs | Interval holds |")
    print("|---|---|--:|--:|--:|--:|")
    for noise, method in itertools.product(NOISE, (ours, at_random, doubling)):
        found = rates(method, jobs, noise, RUNS)
        print(
            f"| {noise} | {method.__name__} | {found.close:.1%} | {found.speed:.1%} "
            f"| {found.runs:.1f} | {found.covered:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
