"""What the runs so far say about each point. The sampler and the decision read only this."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median
from typing import Literal

from scipy import special

from autotune.jobfile import Grid
from autotune.model.candidate import Parameters
from autotune.search.judge.blocks import OWN_STEP

# Runs of one job differ by 0.6% to 6%. A few repeats cannot tell which, so this is assumed, with
# the weight of so many repeats, and the job's own runs correct it.
_ASSUMED_SPREAD, _ASSUMED_REPEATS = 0.03, 2

Ending = Literal["ok", "oom", "wrong_loss", "failed"]


@dataclass(frozen=True)
class Sighting:
    """One run at one point."""

    point: Parameters
    ending: Ending = "ok"
    step_seconds: float | None = None
    peak_bytes: int | None = None  # Under the allocator that needs least. After `oom`, at least.
    headroom_bytes: int = 0
    netted_bytes: int = 0  # What a rare step needs beyond both, and `spill` would take.
    stopped_early: bool = False
    may_pass: bool = False  # It failed in a way that need not happen again.
    is_check: bool = False  # It recorded nothing, and had no part in the choice.
    steps: int = 0
    reason: str = ""  # Where the job itself reported no failure.


@dataclass(frozen=True)
class Tried:
    """All runs at one point."""

    point: Parameters
    samples: float
    runs: tuple[Sighting, ...]

    @cached_property
    def ending(self) -> Ending:
        lasting = [run.ending for run in self.runs if run.ending != "ok" and not run.may_pass]
        return lasting[0] if lasting else "ok" if self.timed else self.runs[-1].ending

    @cached_property
    def timed(self) -> list[float]:
        """The logarithm of each run's samples per second. Whole runs displace shortened ones."""
        runs = [run for run in self.runs if run.ending == "ok" and run.step_seconds]
        runs = [run for run in runs if not run.stopped_early] or runs
        return [math.log(self.samples / (run.step_seconds or 1)) for run in runs]

    @property
    def may_pass(self) -> bool:
        """It has failed, but deserves another run: again, or under another allocator."""
        is_repeated = sum(run.ending == "failed" for run in self.runs) > 1
        return all(run.may_pass for run in self.runs) and not is_repeated

    @property
    def is_whole(self) -> bool:
        return any(run.ending == "ok" and not run.stopped_early for run in self.runs)

    @cached_property
    def counted(self) -> list[float]:
        """Those of `timed` that make its speed. After a check, the others only show its spread."""
        checks = (run.step_seconds for run in self.runs if run.is_check)
        return [math.log(self.samples / seconds) for seconds in checks if seconds] or self.timed

    @cached_property
    def rate(self) -> float:
        """Samples per second, or 0 if no run was timed."""
        return math.exp(fmean(self.counted)) if self.timed else 0.0

    @cached_property
    def highest(self) -> Sighting:
        runs = [run for run in self.runs if run.ending == self.ending]
        return max(runs, key=lambda run: (run.peak_bytes or 0) + run.headroom_bytes)

    @property
    def needed_bytes(self) -> int:
        return (self.highest.peak_bytes or 0) + self.highest.headroom_bytes


@dataclass(frozen=True)
class Evidence:
    grid: Grid
    sightings: tuple[Sighting, ...]
    limit_bytes: int | None  # None on the CPU, where every point fits.
    max_slowdown: float

    @cached_property
    def tried(self) -> dict[Parameters, Tried]:
        by_point: dict[Parameters, list[Sighting]] = {}
        for run in self.sightings:
            by_point.setdefault(run.point, []).append(run)
        return {p: Tried(p, self.grid.samples[p], tuple(runs)) for p, runs in by_point.items()}

    @cached_property
    def working(self) -> list[Tried]:
        return [tried for tried in self.tried.values() if tried.ending == "ok"]

    def fits(self, size_bytes: int | None) -> bool:
        return (size_bytes or 0) <= (self.limit_bytes or math.inf)

    def needs_net(self, tried: Tried) -> bool:
        return self.fits(tried.needed_bytes) != self.fits(
            tried.needed_bytes + tried.highest.netted_bytes
        )

    @cached_property
    def fitting(self) -> list[Tried]:
        """With their headroom, and the fastest first."""
        found = [tried for tried in self.working if self.fits(tried.needed_bytes)]
        return sorted(found, key=lambda tried: -tried.rate)

    @cached_property
    def spread(self) -> float:
        """The standard deviation of the logarithm of a run's speed."""
        return _spread(self.working)[0]

    def margin(self, one: Tried, other: Tried, confidence: float) -> float:
        """Half the interval on the logarithm of their ratio of speeds."""
        runs = 1 / len(one.counted) + 1 / len(other.counted)
        return _margin(self.working, confidence) * math.sqrt(runs)


def own_margin(tried: Tried, confidence: float) -> float:
    """By its own runs alone. A point that the host bounds is noisier than one that the GPU does."""
    return _margin([tried], confidence) / math.sqrt(len(tried.counted))


def _spread(points: Sequence[Tried]) -> tuple[float, int]:
    """With its degrees of freedom."""
    squares = sum((run - fmean(t.timed)) ** 2 for t in points for run in t.timed)
    repeats = sum(len(tried.timed) - 1 for tried in points) + _ASSUMED_REPEATS
    return math.sqrt((squares + _ASSUMED_REPEATS * _ASSUMED_SPREAD**2) / repeats), repeats


def _margin(points: Sequence[Tried], confidence: float) -> float:
    spread, repeats = _spread(points)
    return float(special.stdtrit(repeats, (1 + confidence) / 2)) * spread


def usual_step_seconds(steps: Sequence[float]) -> float | None:
    """The mean after warm-up, without the steps that do other work. None if there is no step."""
    timed = steps[min(max(2, len(steps) // 8), len(steps) - 1) :]
    if not timed:
        return None
    longest = OWN_STEP * median(timed)
    # Long steps that come as often as this are the point's own stall, such as a starved loader.
    usual = [step for step in timed if step <= longest]
    return fmean(usual if len(timed) - len(usual) <= max(2, len(timed) // 10) else timed) or None
