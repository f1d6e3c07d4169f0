"""Judges every setting from the runs so far."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from autotune.model.candidate import Candidate
from autotune.model.journal import Observation
from autotune.model.result import Judged, Ratio
from autotune.search.judge import blocks, memory, rule
from autotune.search.judge.faults import CAPPED, Faults
from autotune.search.judge.fit import Comparison
from autotune.search.judge.plan import Plan
from autotune.search.judge.timing import Timing

_MOST_RUNS = 1000


class Standing:
    def __init__(
        self, plan: Plan, runs: Sequence[Observation], waiting: Sequence[Candidate] = ()
    ) -> None:
        """`waiting` could win, but the budget left them no run."""
        self.plan, self.runs = plan, runs
        self.faults = Faults(plan, runs)
        self.seeded = memory.is_seeded(runs)
        self.catches_ooms = any(run.caught_oom for run in runs)
        # It shrinks its work when memory runs out, so each setting was given a different job.
        self.sizes_itself = self.catches_ooms and self.seeded is False
        self.timed = [run for run in runs if run.ok and run.purpose == "confirm"]
        self.timing = Timing([] if self.sizes_itself else self.timed)
        # A recording that spilled only served to get a whole trace.
        entered = (run for run in runs if not (run.purpose == "record" and run.peak_spilled_bytes))
        named = (*plan.baselines, *(one for run in entered for one in run.candidates), *waiting)
        self.judged = {one: self._figures(one) for one in dict.fromkeys(named)}
        working = [one for one, found in self.judged.items() if found.outcome not in rule.BROKEN]
        # The baselines that work and are not shown to be slow. The first needs no further proof.
        self.references = [one for one in plan.baselines if one in working]
        self.references = [one for one in self.references if not self._shown_slow(one)]
        for one in working:
            self._judge_speed(one)

    def rivals(self, candidate: Candidate) -> list[Candidate]:
        return [one for one in self.references if one != candidate]

    def comparisons(self, candidate: Candidate) -> list[Comparison]:
        """With each rival, or none while any is missing."""
        found = [self.timing.compare(candidate, rival) for rival in self.rivals(candidate)]
        return list(filter(None, found)) if all(found) else []

    def slowdown(self, candidate: Candidate) -> float | None:
        """The estimate against the fastest rival."""
        return max((found.slowdown for found in self.comparisons(candidate)), default=None)

    def sizes(self, *outcomes: str) -> dict[Candidate, float]:
        return {
            one: memory.size_bytes(self.plan, found, self.seeded is not False)
            for one, found in self.judged.items()
            if found.outcome in outcomes and found.peak_reserved_bytes is not None
            if one not in self.plan.variants and self.plan.allows(one)
        }

    def decide(self) -> rule.Decision:
        limit = self.plan.max_slowdown
        plausible = (
            one
            for one in self.sizes("undecided")
            if (slowdown := self.slowdown(one)) is not None and slowdown <= limit
        )
        sizes = self.sizes(*rule.OPEN)
        decision = rule.decide(self.plan, self.judged, sizes, frozenset(plausible))
        for variant, base in self.plan.variants.items():
            found = self.timing.compare(variant, base) if base == decision.winner else None
            is_faster = found and found.is_complete and found.slowdown + found.margin < 0
            if is_faster and self.judged[variant].outcome not in rule.REJECTED:
                return replace(decision, winner=variant)
        return decision

    def runs_to_settle(self, candidate: Candidate, in_turn: bool) -> int:
        """More runs of the job that would accept it, if it is fast enough."""
        group = 1 + len(self.rivals(candidate))
        if in_turn and not self.judged[candidate].runs:
            return group
        limit, needed = self.plan.max_slowdown, [1 if in_turn else 2]
        for found in self.comparisons(candidate):
            if math.isfinite(found.margin):
                room = max(2 * limit - min(max(found.slowdown, 0), limit), 1e-6)
                margin = min(found.margin, 3 * found.error)  # Few runs inflate it for a while.
                needed.append(math.ceil(found.runs * ((margin / room) ** 2 - 1)))
        return min(max(needed) * (1 if in_turn else group), _MOST_RUNS)

    def _figures(self, candidate: Candidate) -> Judged:
        own = memory.own_runs(self.plan, candidate, self.runs)
        judged = memory.figures(self.plan, candidate, own, self.seeded is not False)
        judged.runs = sum(candidate in run.candidates for run in self.timed)
        shares = [blocks.allocator_share(run) for run in own if run.purpose in CAPPED]
        if known := [share for share in shares if share is not None]:
            judged.allocator_share = fmean(known)
        if fault := self.faults.found.get(candidate):
            judged.evidence = "measured"
            judged.outcome, judged.reason = fault
            if not own:
                judged.peak_reserved_bytes = judged.efficiency = judged.peak_spilled_bytes = None
        return judged

    def _shown_slow(self, candidate: Candidate) -> str:
        """Before a round is whole, a busy spell of the machine may have hit one setting alone."""
        found = filter(None, (self.timing.compare(candidate, r) for r in self.rivals(candidate)))
        bounds = (c.slowdown - c.margin * (1 if c.is_complete else 2) for c in found)
        least = max(bounds, default=-math.inf)
        is_slow = least > self.plan.max_slowdown
        return f"Its steps took at least {least:.1%} longer." if is_slow else ""

    def _judge_speed(self, candidate: Candidate) -> None:
        judged, limit = self.judged[candidate], self.plan.max_slowdown
        comparisons = self.comparisons(candidate)
        is_reference = candidate in self.references
        passes = len(comparisons) == len(self.rivals(candidate)) and all(
            c.is_complete and c.slowdown <= limit and c.slowdown + c.margin <= 2 * limit
            for c in comparisons
        )
        if reason := self._shown_slow(candidate):
            judged.outcome, judged.reason = "slow", reason
        elif passes or [candidate] == self.references[:1]:
            judged.outcome = "baseline" if is_reference else "accepted"
        worst = max(comparisons, key=lambda c: c.slowdown, default=None)
        if worst and is_reference and worst.slowdown <= 0:
            judged.time_ratio = Ratio(estimate=1, low=1, high=1)
        elif worst and math.isfinite(worst.margin):
            ratio, margin = 1 + worst.slowdown, worst.margin
            judged.time_ratio = Ratio(
                estimate=ratio, low=max(ratio - margin, 0), high=ratio + margin
            )
        if not self.sizes_itself:
            judged.step_seconds = self._step_seconds(candidate)

    def _step_seconds(self, candidate: Candidate) -> float | None:
        """One that had no rival to be timed against has only its final run."""
        own = [
            r for r in self.runs if r.ok and r.purpose in CAPPED and r.candidates == (candidate,)
        ]
        if spilled := [s for r in own if r.peak_spilled_bytes for s in blocks.after_warm_up(r)]:
            return fmean(spilled)  # Its rare slow steps are its cost, and no stall to leave out.
        finals = (run for run in own if run.purpose == "final")
        return self.timing.step_seconds(candidate, (*self.references, candidate)[0]) or next(
            (blocks.mean_seconds(run, candidate) for run in finals), None
        )
