"""How often the search decides rightly, when its runs are simulated with known noise.

    python benchmarks/decision_rates.py [SEARCHES]

Only the runs are simulated. The study, the schedule and the judgement are the product's own, with
the default budget and thresholds.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from autotune.configs import DEFAULT, EXPANDABLE
from autotune.jobfile import Budget
from autotune.model.result import Screened
from autotune.model.runs import RankResult, TrialResult
from autotune.search import ranking
from autotune.search.confirming import Confirming
from autotune.search.standing import Plan

STEPS = 40
# Standard deviations of step time: per run, and per step.
NOISE = {"quiet": (0.006, 0.04), "noisy": (0.058, 0.08)}

FINALISTS = tuple(f"backend:vmm,page_size:{size}MiB" for size in (8, 32, 128))
UNSCREENED = ("backend:async", "backend:cudaMallocAsync")
RESERVED_GIB = {DEFAULT: 56.0, EXPANDABLE: 46.5}
RESERVED_GIB |= dict(zip(FINALISTS, (44.5, 44.6, 44.9), strict=True))
RESERVED_GIB |= dict.fromkeys(UNSCREENED, 54.0)


@dataclass(frozen=True)
class Scenario:
    """`slow` take 5% longer, for a reason that the allocator's own clock does not show."""

    title: str
    slow: tuple[str, ...] = ()
    default_fits: bool = True


EQUAL = Scenario("All equally fast")
SLOW = (
    Scenario("Finalists 5% slower", FINALISTS),
    Scenario("Finalists 5% slower, default does not fit", FINALISTS, default_fits=False),
    Scenario("Finalists and expandable 5% slower", (*FINALISTS, EXPANDABLE)),
)


@dataclass(frozen=True)
class Rates:
    finalist: float
    slow: float
    left_open: float
    runs: float


class Simulation:
    def __init__(self, scenario: Scenario, noise: str, seed: int) -> None:
        self._scenario = scenario
        self._per_run, self._per_step = NOISE[noise]
        self._random = np.random.default_rng(seed)
        self._work = self._random.lognormal(-1.5, 0.4, STEPS)  # Batches differ in length.
        self.runs = 2  # The recording and the final run.

    def run(self, batches: list[list[str]]) -> Iterator[TrialResult]:
        for config in (config for batch in batches for config in batch):
            self.runs += 1
            if config == DEFAULT and not self._scenario.default_fits:
                yield TrialResult(name=str(self.runs), config=config, status="oom")
                continue
            speed = 1.05 if config in self._scenario.slow else 1.0
            speed *= self._random.lognormal(0, self._per_run)
            seconds = self._work * speed * self._random.lognormal(0, self._per_step, STEPS)
            reserved = int(RESERVED_GIB[config] * 2**30)
            rank = RankResult(peak_reserved_bytes=reserved, step_seconds=seconds.tolist())
            yield TrialResult(name=str(self.runs), config=config, status="ok", ranks=[rank])


def plan() -> Plan:
    slowdowns = {DEFAULT: 0.0, EXPANDABLE: 0.0}
    slowdowns |= dict(zip(FINALISTS, (0.008, 0.002, 0.0001), strict=True))
    screened = {
        config: Screened(
            config=config,
            peak_requested_bytes=int(44.4 * 2**30),
            peak_reserved_bytes=int(RESERVED_GIB[config] * 2**30),
            predicted_slowdown=slowdown,
        )
        for config, slowdown in slowdowns.items()
    }
    fronts = ranking.fronts(screened.values())
    return Plan((DEFAULT, EXPANDABLE), fronts, UNSCREENED, screened=screened)


def one_search(scenario: Scenario, noise: str, seed: int) -> tuple[str | None, bool, int]:
    """The winner, whether a smaller candidate was left open, and the runs made."""
    simulation = Simulation(scenario, noise, seed)
    budget = Budget().trials
    standing = Confirming(plan()).run(simulation.run, lambda: budget - simulation.runs, lambda: 1)
    winner = standing.winner()
    smallest_open = min(standing.sizes("undecided").values(), default=float("inf"))
    return winner, smallest_open < RESERVED_GIB[winner or DEFAULT] * 2**30, simulation.runs


def rates(scenario: Scenario, noise: str, searches: int) -> Rates:
    outcomes = [one_search(scenario, noise, seed) for seed in range(searches)]
    return Rates(
        finalist=fmean(winner in FINALISTS for winner, _, _ in outcomes),
        slow=fmean(winner in scenario.slow for winner, _, _ in outcomes),
        left_open=fmean(is_open for _, is_open, _ in outcomes),
        runs=fmean(runs for _, _, runs in outcomes),
    )


def main(searches: int) -> None:
    print("| Truth | Noise | A finalist wins | A slower one is exported | Left open | Mean runs |")
    print("|---|---|---|---|---|---|")
    for scenario in (EQUAL, *SLOW):
        for noise in NOISE:
            found = rates(scenario, noise, searches)
            slow = f"{found.slow:.1%}" if scenario.slow else "-"
            print(
                f"| {scenario.title} | {noise} | {found.finalist:.1%} | {slow} | "
                f"{found.left_open:.1%} | {found.runs:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
