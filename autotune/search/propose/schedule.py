"""Says which runs to make next. A function of the standing, so resuming needs no other state."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from autotune.model.candidate import Candidate
from autotune.search.judge import rule
from autotune.search.judge.standing import Standing
from autotune.search.propose import finalists, turns
from autotune.search.propose.orders import Batches, Order

Propose = Callable[[Sequence[Candidate]], Candidate]

_SURPRISE = 2.33  # Standard errors that one time in a hundred are exceeded.


class Schedule:
    """`propose` picks among settings that have not run. `slots` may start a cluster."""

    def __init__(
        self, standing: Standing, runs_left: int, propose: Propose, slots: Callable[[], int]
    ) -> None:
        self._standing, self._plan = standing, standing.plan
        self._left, self._propose, self._slots = runs_left, propose, slots

    def next_batches(self) -> Batches:
        """No batch means that the answer is in, or that no run that is left could change it."""
        standing = self._standing
        if self._left <= 0 or standing.sizes_itself:
            return []
        for baseline in standing.references:
            if standing.judged[baseline].peak_reserved_bytes is None:
                return [[self._alone(baseline)]]
        given_up = [one for one in standing.sizes("undecided") if self._is_hopeless(one)]
        sizes = {k: v for k, v in standing.sizes(*rule.OPEN).items() if k not in given_up}
        leader = rule.choose(self._plan, sizes)
        fresh = finalists.replayed(standing, sizes, given_up)
        if fresh and self._left >= self._cost_of_opening(fresh[0]):
            return self._timing(self._propose(fresh))
        is_open = leader is not None and self._needs_timing(leader)
        # A probe rarely wins, so it must not use up the runs that would settle the leader.
        spare = self._left - (2 * (1 + len(standing.references)) if is_open else 0)
        probes = finalists.unreplayed(standing, sizes[leader] if leader else None)
        if probes and spare > 0:
            return self._probing(probes, min(spare, self._slots()))
        return self._timing(leader) if leader and is_open else self._host_options(leader)

    def _needs_timing(self, candidate: Candidate) -> bool:
        """The present setting needs no proof, but one round may still show it to be slow."""
        standing = self._standing
        if standing.judged[candidate].outcome == "undecided":
            return True
        comparisons = standing.comparisons(candidate)
        is_timed = bool(comparisons) and all(found.is_complete for found in comparisons)
        return bool(standing.rivals(candidate)) and not is_timed

    def _is_hopeless(self, candidate: Candidate) -> bool:
        """Whether it would take a surprise for it to pass, with every run that is left."""
        group, limit = self._group(candidate), self._plan.max_slowdown
        more = self._left / (len(group) if turns.problem(self._standing, group) else 1)
        for found in self._standing.comparisons(candidate):
            known = found.runs / (found.runs + more)
            to_pass = min(limit, 2 * limit - _SURPRISE * found.error * math.sqrt(known))
            at_best = found.slowdown - _SURPRISE * found.error * math.sqrt(1 - known)
            if found.is_complete and at_best > to_pass:
                return True
        return False

    def _group(self, candidate: Candidate) -> list[Candidate]:
        return [candidate, *self._standing.rivals(candidate)]

    def _cost_of_opening(self, candidate: Candidate) -> int:
        group = self._group(candidate)
        if len(group) == 1 or not turns.problem(self._standing, group):
            return len(group)
        owed = sum(max(2 - self._runs_alone(one), 0) for one in group)
        return owed if self._standing.timed else 1  # A short budget still learns its peak.

    def _timing(self, candidate: Candidate) -> Batches:
        group = self._group(candidate)
        if len(group) == 1 or turns.problem(self._standing, group):
            return self._separately(group)
        done = sum(run.in_turn and candidate in run.candidates for run in self._standing.timed)
        count = min(self._slots(), self._left, len(group) - done % len(group))
        return [[turns.order(self._standing, group, done + i)] for i in range(count)]

    def _separately(self, group: Sequence[Candidate]) -> Batches:
        """Runs those of the group that are behind, in an order that turns with every round."""
        group = sorted(group, key=self._runs_alone)
        done = self._runs_alone(group[0])
        behind = [one for one in group if self._runs_alone(one) == done]
        slots = self._slots()
        if len(behind) == 1 and self._left > 2 and slots > 1:
            behind = list(group[:2])  # Alone on another GPU, it could be compared with nothing.
        copies = min(slots, self._left // len(behind), 2) if len(behind) == len(group) > 1 else 1
        firsts = ((done + copy) % len(behind) for copy in range(max(copies, 1)))
        rounds = ((behind[first:] + behind[:first])[: self._left] for first in firsts)
        return [[self._alone(one) for one in batch] for batch in rounds]

    def _probing(self, probes: list[Candidate], count: int) -> Batches:
        batches: Batches = []
        while probes and len(batches) < count:
            probe = self._propose(probes)
            probes = [one for one in probes if one != probe]
            batches.append([self._alone(probe)])
        return batches

    def _host_options(self, base: Candidate | None) -> Batches:
        """Tries them on the winner: each once, then the fastest for as long as it looks faster."""
        standing = self._standing
        variants = [one for one, other in self._plan.variants.items() if other == base]
        if base is None or not variants or standing.decide().winner != base:
            return []
        if untried := [one for one in variants if finalists.is_new(standing, one)]:
            return self._separately([self._propose(untried), base])
        working = (one for one in variants if not standing.faults.rules_out(one))
        compared = {one: found for one in working if (found := standing.timing.compare(one, base))}
        fastest = min(compared, key=lambda one: compared[one].slowdown, default=None)
        if fastest is None or compared[fastest].slowdown > -self._plan.max_slowdown / 2:
            return []
        return self._separately([fastest, base])

    def _alone(self, candidate: Candidate) -> Order:
        return Order("confirm", (candidate,), self._plan.steps)

    def _runs_alone(self, candidate: Candidate) -> int:
        return sum(run.candidates == (candidate,) for run in self._standing.timed)
