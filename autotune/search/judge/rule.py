"""The one rule that picks a winner, for predicted and measured searches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from autotune.configs import DEFAULT, EXPANDABLE, Config
from autotune.model.candidate import Candidate
from autotune.model.result import Judged
from autotune.search.judge.plan import Plan

PROVEN = ("baseline", "accepted")
OPEN = (*PROVEN, "undecided")
BROKEN = ("oom", "unsupported", "failed", "wrong_loss")
REJECTED = (*BROKEN, "slow")

# What one of torch's settings must save to displace a simpler one, unless `min_gain` is lower.
_WORTH_A_CHANGE = 0.005

Sizes = Mapping[Candidate, float]


@dataclass(frozen=True)
class Decision:
    judged: dict[Candidate, Judged]  # Baselines first.
    winner: Candidate | None  # None when nothing fits.
    fallback: Config  # What a machine without this package gets in place of a bundled winner.


def choose(plan: Plan, sizes: Sizes) -> Candidate | None:
    """The smallest, but each step away from what the user has must save enough.

    The steps are: the present setting, another baseline, another of torch's, a bundled backend.
    Where the job file asks for a net, a setting that has one goes before all that have none.
    """
    if plan.spill_bytes:
        sizes = {one: size for one, size in sizes.items() if one.spill_bytes} or sizes
    others = [one for one in sizes if one not in plan.baselines]
    tiers = (
        [one for one in plan.baselines[:1] if one in sizes],
        [one for one in plan.baselines[1:] if one in sizes],
        [one for one in others if not one.bundled],
        [one for one in others if one.bundled],
    )
    chosen, least = None, float("inf")
    for smallest in (min(tier, key=sizes.__getitem__) for tier in tiers if tier):
        if chosen is None:
            chosen = smallest
        else:
            to_beat = least if smallest.bundled else sizes[chosen]
            needed = plan.min_gain if smallest.bundled else min(plan.min_gain, _WORTH_A_CHANGE)
            gain = 1 - sizes[smallest] / max(to_beat, 1)
            chosen = smallest if gain > 0 and gain >= needed else chosen
        least = min(least, sizes[smallest])
    return chosen


def decide(
    plan: Plan,
    judged: dict[Candidate, Judged],
    sizes: Sizes,
    plausible: frozenset[Candidate] = frozenset(),
) -> Decision:
    """`plausible` are undecided, with an estimate within the limit. Torch's own may win so."""
    usable = {
        one: size
        for one, size in sizes.items()
        if judged[one].outcome in PROVEN or (one in plausible and not one.bundled)
    }
    native = {
        one: size
        for one, size in sizes.items()
        if judged[one].outcome in OPEN and one.config.backend == "native"
    }
    no_virtual_memory = any(
        one.text == EXPANDABLE and found.outcome in BROKEN and found.outcome != "oom"
        for one, found in judged.items()
    )
    frugal = Config(DEFAULT if no_virtual_memory else EXPANDABLE)
    fallback = choose(plan, native)
    return Decision(judged, choose(plan, usable), fallback.config if fallback else frugal)
