"""A setting's memory: from runs of its own where it has had any, and else from replay."""

from __future__ import annotations

import math
from collections.abc import Sequence

from autotune.model.candidate import Candidate
from autotune.model.journal import Observation
from autotune.model.result import Judged
from autotune.search.judge.faults import CAPPED
from autotune.search.judge.plan import Plan
from autotune.search.judge.prediction import predicted

_SAME_REQUESTS = 0.005  # Sizes that depend on the data, as in a mixture of experts, vary a little.


def is_seeded(runs: Sequence[Observation]) -> bool | None:
    """Whether the runs asked for the same sizes. None until two can be compared.

    The first step is left out: libraries try workspaces there whose sizes depend on free memory.
    """
    asked = [
        min(run.result.ranks, key=lambda rank: rank.rank).requested_bytes_per_step[1:]
        for run in runs
        if run.ok and run.result.ranks and run.purpose != "inspect"
    ]
    asked = [steps for steps in asked if any(steps)]
    if len(asked) < 2:
        return _same_digests(runs)
    return all(
        abs(one - other) <= _SAME_REQUESTS * one
        for steps in asked[1:]
        for one, other in zip(asked[0], steps, strict=False)
        if one and other
    )


def _same_digests(runs: Sequence[Observation]) -> bool | None:
    """Runs of format 1 have only a digest, which compares between repeats of one setting."""
    seen: dict[Candidate, list[tuple[str, ...]]] = {}
    for run in runs:
        digests = tuple(sorted(rank.request_hash for rank in run.result.ranks))
        if run.ok and run.purpose == "confirm" and any(digests):
            seen.setdefault(run.candidate, []).append(digests)
    agree = [len(set(repeats)) == 1 for repeats in seen.values() if len(repeats) > 1]
    return all(agree) if agree else None


def own_runs(plan: Plan, candidate: Candidate, runs: Sequence[Observation]) -> list[Observation]:
    """A recording is not capped, so it counts only if the cap would have changed nothing."""
    limit = plan.memory_limit_bytes or math.inf
    return [
        run
        for run in runs
        if run.ok and run.candidates == (candidate,) and run.purpose != "inspect"
        if run.purpose in CAPPED or run.peak_reserved_bytes <= limit
    ]


def figures(plan: Plan, candidate: Candidate, own: Sequence[Observation], seeded: bool) -> Judged:
    judged = predicted(candidate, plan.screened.get(candidate), "undecided")
    if not own:
        return judged
    judged.evidence, judged.outcome, judged.reason = "measured", "undecided", ""
    requested, reserved = max((_peaks(plan, run, seeded) for run in own), key=lambda p: p[1])
    spilled = max(run.peak_spilled_bytes for run in own)
    judged.peak_requested_bytes, judged.peak_reserved_bytes = requested or None, reserved
    judged.peak_spilled_bytes = spilled
    judged.efficiency = requested / (reserved + spilled) if requested and reserved else None
    judged.highest_reserved_bytes = max(run.peak_reserved_bytes for run in own)
    judged.peak_card_used_bytes = max(run.peak_card_used_bytes for run in own) or None
    return judged


def size_bytes(plan: Plan, judged: Judged, seeded: bool) -> float:
    """What settings are ranked by. An unseeded job's runs are scaled to the recorded demand."""
    if not seeded and judged.efficiency and plan.demand_bytes:
        return plan.demand_bytes / judged.efficiency
    held = (judged.peak_reserved_bytes or 0) + (judged.peak_spilled_bytes or 0)
    return max(held, judged.peak_requested_bytes or 0)  # Managed memory also spills.


def _peaks(plan: Plan, run: Observation, seeded: bool) -> tuple[int, int]:
    """Requested and reserved. Of a longer run, over the recorded steps, where that is known."""
    ranks = run.result.ranks
    is_longer = ranks and all(len(rank.reserved_bytes_per_step) > plan.steps for rank in ranks)
    if is_longer and seeded and plan.demand_bytes and not plan.cut_short:
        reserved = max(rank.reserved_bytes_per_step[plan.steps - 1] for rank in ranks)
        return min(plan.demand_bytes, run.peak_requested_bytes), reserved
    return run.peak_requested_bytes, run.peak_reserved_bytes
