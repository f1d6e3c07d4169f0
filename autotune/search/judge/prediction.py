"""Judges settings by replay alone."""

from __future__ import annotations

from collections.abc import Callable, Collection

from autotune.model.candidate import Candidate
from autotune.model.result import Judged, Outcome, Screened
from autotune.search.judge import costs, rule
from autotune.search.judge.plan import Plan


def predicted(candidate: Candidate, entry: Screened | None, outcome: Outcome) -> Judged:
    judged = Judged(config=candidate.text, evidence="predicted", outcome=outcome)
    if entry is None:
        return judged
    judged.peak_requested_bytes = entry.peak_requested_bytes
    if entry.oom:
        judged.outcome, judged.reason = "oom", "It runs out of memory in replay."
        return judged
    if outcome == "slow":
        judged.reason = f"Its driver calls would take {costs.slowdown(entry):.1%} of step time."
    judged.peak_reserved_bytes = judged.predicted_reserved_bytes = entry.peak_reserved_bytes
    judged.peak_spilled_bytes = entry.peak_spilled_bytes
    judged.efficiency = entry.peak_requested_bytes / max(entry.held_bytes, 1)
    if not entry.peak_spilled_bytes:  # Replay prices driver calls, but not work on host pages.
        judged.predicted_slowdown = entry.predicted_slowdown
    return judged


def finalists(
    plan: Plan,
    is_fast_enough: Callable[[Screened], bool],
    has_rival: bool,
    skip: Callable[[Candidate], bool] = lambda _candidate: False,
) -> list[Candidate]:
    """Each family's best buy. Where nothing else runs, the fastest that does, even if it spills."""
    families = [
        {one: entry for one, entry in entries.items() if not skip(one)}
        for entries in plan.families.values()
    ]
    fast = (
        {one: e for one, e in entries.items() if not e.peak_spilled_bytes and is_fast_enough(e)}
        for entries in families
    )
    found = [costs.best_bargain(entries) for entries in fast if entries]
    left = {one: entry for entries in families for one, entry in entries.items()}
    return found if found or has_rival or not left else [costs.fastest(left)]


def decide(plan: Plan, failed: Collection[Candidate] = ()) -> rule.Decision:
    """`failed` ran out of memory on the GPU, whatever replay says."""

    def is_fast_enough(entry: Screened) -> bool:
        return costs.slowdown(entry) <= plan.predicted_limit

    judged = {}
    for one in plan.baselines:
        entry = plan.screened.get(one)
        is_slow = entry and not is_fast_enough(entry)
        judged[one] = predicted(one, entry, "slow" if is_slow else "baseline")
        if one in failed:
            judged[one] = Judged(config=one.text, evidence="measured", outcome="oom")
    has_rival = any(found.peak_reserved_bytes for found in judged.values())
    for one in finalists(plan, is_fast_enough, has_rival):
        judged[one] = predicted(one, plan.screened[one], "accepted")
    sizes = {one: plan.screened[one].held_bytes for one in judged if one in plan.screened}
    decision = rule.decide(plan, judged, sizes)
    for one, found in list(judged.items()):
        if found.outcome == "accepted" and one != decision.winner:
            found.outcome = "larger"
            if one.config != decision.fallback:
                del judged[one]
    if decision.winner and (at_any_speed := finalists(plan, lambda _entry: True, True)):
        smallest = costs.best_bargain({one: plan.screened[one] for one in at_any_speed})
        entry = plan.screened[smallest]
        saves = entry.held_bytes < sizes[decision.winner] * (1 - costs.NEAR_TIE)
        if saves and not is_fast_enough(entry):
            judged[smallest] = predicted(smallest, entry, "slow")
    return decision
