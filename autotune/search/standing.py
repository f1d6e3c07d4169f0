"""Judges every configuration from its runs so far. A pure function of the plan and the results."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from autotune.model.result import Judged, Outcome, Ratio, Screened
from autotune.model.runs import TrialResult
from autotune.search import ranking
from autotune.search.losses import LossCheck
from autotune.search.timing import Timing, allocator_share

# Step times must rule out this slowdown. The allocator's own clock covers smaller ones.
RULED_OUT = 0.05
BROKEN = ("oom", "unsupported", "failed", "wrong_loss")
REJECTED = (*BROKEN, "slow")

_FAILURES: dict[str, Outcome] = {"oom": "oom", "unsupported": "unsupported"}


@dataclass(frozen=True)
class Plan:
    """What there is to confirm, and by which thresholds."""

    baselines: tuple[str, ...]  # The user's present setting first, then from the simplest.
    fronts: tuple[tuple[Screened, ...], ...] = ()
    unscreened: tuple[str, ...] = ()  # Those that cannot be replayed.
    variants: tuple[str, ...] = ()  # Those that differ from another only in host options.
    screened: Mapping[str, Screened] = field(default_factory=dict)
    max_slowdown: float = 0.01
    min_gain: float = 0.005
    memory_limit_bytes: int | None = None

    @property
    def allocator_limit(self) -> float:
        replayed = (self.screened[config] for config in self.baselines if config in self.screened)
        return ranking.slowdown_limit(self.max_slowdown, replayed)


class Standing:
    def __init__(
        self, plan: Plan, timed: Sequence[TrialResult], others: Sequence[TrialResult] = ()
    ) -> None:
        """`others` are runs of another length or kind. Only their failures and losses count."""
        self.plan = plan
        good = [result for result in timed if result.status == "ok"]
        self._runs: dict[str, list[TrialResult]] = defaultdict(list)
        for result in good:
            self._runs[result.config].append(result)
        self.seeded = all(len({_requests(r) for r in runs}) == 1 for runs in self._runs.values())
        self.loss_seen = any(rank.losses for result in good for rank in result.ranks)
        self.timing = Timing(good, paired=self.seeded)
        everything = [*timed, *others]
        self.candidates = {
            config: self._measured(config) for config in dict.fromkeys(r.config for r in everything)
        }
        self._find_faults(everything, [r for r in good if r.config in plan.baselines])
        self.references = self._judge_baselines()
        for config, candidate in self.candidates.items():
            if config not in plan.baselines and candidate.outcome not in BROKEN:
                self._judge_finalist(candidate)

    def runs(self, config: str) -> int:
        return len(self._runs.get(config, ()))

    def sizes(self, *outcomes: str) -> dict[str, float]:
        """Peaks of those with these outcomes, baselines first. Unseeded: scaled to one demand."""
        order = dict.fromkeys((*self.plan.baselines, *self.candidates))
        chosen = [self.candidates[c] for c in order if self.runs(c) and c not in self.plan.variants]
        demand = max(
            (entry.peak_requested_bytes for entry in self.plan.screened.values()), default=0
        )
        demand = demand or max((c.peak_requested_bytes or 0 for c in chosen), default=0)
        return {
            c.config: (
                demand / c.efficiency
                if c.efficiency and not self.seeded
                # Managed memory that spilled to the host is no saving.
                else max(c.peak_reserved_bytes or 0, c.peak_requested_bytes or 0)
            )
            for c in chosen
            if c.outcome in outcomes
        }

    def smallest_usable(self) -> str | None:
        sizes = self.sizes("baseline", "accepted")
        if sizes or self.references:
            return ranking.choose(sizes, self.plan.min_gain)
        # No baseline fits, so a slow run is better than none.
        slow = self.sizes("slow")
        return min(slow, key=lambda c: self.candidates[c].allocator_share or 0, default=None)

    def winner(self) -> str | None:
        base = self.smallest_usable()
        for variant in self.variants_of(base):
            ratio = self.timing.ratio(variant, base or "")
            if ratio and ratio.high < 1 and self.candidates[variant].outcome == "accepted":
                return variant
        return base

    def variants_of(self, base: str | None) -> list[str]:
        return [v for v in self.plan.variants if ranking.without_host_options(v) == base]

    def runs_to_settle(self, config: str) -> int:
        """More runs, of it and the baselines, that would accept it if it is fast enough."""
        ratio = self.candidates[config].time_ratio
        assumed = min(max(ratio.estimate if ratio else 1, 1), 1 + self.plan.max_slowdown / 2)
        each = self.timing.runs_each(math.log(self._ceiling / assumed))
        group = {config, *self.references}
        return max(sum(max(each - self.runs(member), 0) for member in group), len(group))

    @property
    def _ceiling(self) -> float:
        return 1 + max(RULED_OUT, self.plan.max_slowdown)

    def _measured(self, config: str) -> Judged:
        candidate = Judged(config=config, evidence="measured", outcome="undecided")
        if entry := self.plan.screened.get(config):
            candidate.predicted_slowdown = entry.predicted_slowdown
            candidate.predicted_reserved_bytes = None if entry.oom else entry.peak_reserved_bytes
        if not (runs := self._runs.get(config)):
            return candidate
        peaks = [peak_bytes(result) for result in runs]
        candidate.peak_requested_bytes, candidate.peak_reserved_bytes = max(
            peaks, key=lambda p: p[1]
        )
        if all(requested and reserved for requested, reserved in peaks):
            candidate.efficiency = fmean(requested / reserved for requested, reserved in peaks)
        shares = [share for result in runs if (share := allocator_share(result)) is not None]
        candidate.allocator_share = fmean(shares) if shares else None
        used = max((rank.peak_card_used_bytes for r in runs for rank in r.ranks), default=0)
        candidate.peak_card_used_bytes = used or None
        candidate.runs = len(runs)
        candidate.step_seconds = self.timing.step_seconds[config]
        return candidate

    def _find_faults(self, results: list[TrialResult], baselines: list[TrialResult]) -> None:
        losses = LossCheck(baselines)
        limit = self.plan.memory_limit_bytes or math.inf
        for result in results:
            candidate = self.candidates[result.config]
            if result.status != "ok":
                _mark(candidate, _FAILURES.get(result.status, "failed"), result.reason)
            elif peak_bytes(result)[1] > limit:
                _mark(candidate, "oom", "It reserved more than the memory limit.")
            elif fault := losses.fault(result):
                _mark(candidate, "wrong_loss", fault)

    def _judge_baselines(self) -> list[str]:
        """Returns those that work and are not shown slow. The first needs no further proof."""
        measured = [self.candidates[config] for config in self.plan.baselines if self.runs(config)]
        working = [candidate.config for candidate in measured if candidate.outcome not in BROKEN]
        for config in working:
            self._judge_speed(self.candidates[config], working)
        references = [config for config in working if self.candidates[config].outcome != "slow"]
        for config in references:
            if config == references[0] or self.candidates[config].outcome == "accepted":
                _mark(self.candidates[config], "baseline", "")
        return references

    def _judge_finalist(self, candidate: Judged) -> None:
        self._judge_speed(candidate, self.references)
        share, limit = candidate.allocator_share or 0, self.plan.allocator_limit
        if share > limit:
            reason = f"It spent {share:.1%} of step time in the allocator; {limit:.1%} is allowed."
            _mark(candidate, "slow", reason)

    def _judge_speed(self, candidate: Judged, references: list[str]) -> None:
        rivals = [config for config in references if config != candidate.config]
        found = [self.timing.ratio(candidate.config, rival) for rival in rivals]
        ratios = [ratio for ratio in found if ratio]
        if ratios:
            itself = [Ratio(estimate=1, low=1, high=1)] if len(rivals) < len(references) else []
            candidate.time_ratio = max((*ratios, *itself), key=lambda ratio: ratio.estimate)
        if (least := max((ratio.low for ratio in ratios), default=0)) > 1 + self.plan.max_slowdown:
            _mark(candidate, "slow", f"Its steps took at least {least - 1:.1%} longer.")
        elif not rivals or (
            min(map(self.runs, (candidate.config, *rivals))) > 1
            and all(ratio and ratio.high < self._ceiling for ratio in found)
        ):
            _mark(candidate, "accepted", "")


def peak_bytes(result: TrialResult) -> tuple[int, int]:
    """Requested and reserved, at the worst rank."""
    return (
        max((rank.peak_requested_bytes for rank in result.ranks), default=0),
        max((rank.peak_reserved_bytes for rank in result.ranks), default=0),
    )


def _requests(result: TrialResult) -> tuple[str, ...]:
    return tuple(sorted(rank.request_hash for rank in result.ranks))


def _mark(candidate: Judged, outcome: Outcome, reason: str) -> None:
    candidate.outcome, candidate.reason = outcome, reason
