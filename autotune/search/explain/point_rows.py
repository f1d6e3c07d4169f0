"""Makes the row of each point in a result's table."""

from collections.abc import Collection

from autotune.configs import ON_DEMAND
from autotune.model.points import label, typed
from autotune.model.result import Judged, Outcome, TriedPoint
from autotune.search.decide.fits import fits
from autotune.search.evidence.tried_points import Points, Tried

_MEMORY_FIELDS = (
    *("config", "evidence", "efficiency", "recomputed_share", "highest_reserved_bytes"),
    *("peak_requested_bytes", "peak_reserved_bytes", "peak_spilled_bytes"),
)


def row_of(points: Points, tried: Tried, chosen: Tried | None) -> TriedPoint:
    runs = [one for one in (*tried.surveys, *tried.repeats) if one.ok] or tried.surveys[-1:]
    if tried is points.today:  # Its survey may have needed another setting, to record.
        runs.sort(key=lambda one: one.candidate.config != points.todays_setting)
    run, speed = runs[0], tried.speed
    outcome, reason = _outcome(points, tried, chosen)
    row = TriedPoint(
        config=run.candidate.text,
        parameters=typed(tried.point),
        label=label_of(tried, points.job.grid.choices),
        on_demand=tried.on_demand,
        recomputed_share=run.recomputed_share,
        evidence="measured",
        outcome=outcome,
        reason=reason,
        epoch_check_steps=tried.epoch_check_steps,
        runs=len(tried.surveys) + len(tried.repeats),
        step_seconds=speed.step_seconds if speed else None,
        samples_per_second=speed.rate if speed else None,
        samples_per_step=points.samples(tried.point),
    )
    if speed and run.peak_reserved_bytes:
        row.peak_requested_bytes = run.peak_requested_bytes or None
        row.peak_reserved_bytes = run.peak_reserved_bytes
        alike = (one for one in runs if one.candidate == run.candidate)
        row.highest_reserved_bytes = max(one.peak_reserved_bytes for one in alike)
        row.peak_spilled_bytes = run.peak_spilled_bytes
        held_bytes = run.peak_reserved_bytes + run.peak_spilled_bytes
        row.efficiency = run.peak_requested_bytes / held_bytes or None
        set_memory(row, row, tried)
    return row


def set_memory(row: TriedPoint, setting: Judged, tried: Tried) -> None:
    """Gives a row the memory of `setting`: of its own run, or for the pick of the export."""
    for field in _MEMORY_FIELDS:
        setattr(row, field, getattr(setting, field))
    row.least_bytes, row.headroom_bytes = tried.need.needed_bytes, tried.need.headroom_bytes
    # What recomputes or spills fills the card, and makes room for a long batch when one comes.
    peak_bytes, gives_way = row.peak_reserved_bytes or 0, tried.on_demand or row.peak_spilled_bytes
    with_room = row.least_bytes if gives_way else peak_bytes + row.headroom_bytes
    row.needed_bytes = max(peak_bytes, with_room, row.highest_reserved_bytes or 0)


def _outcome(points: Points, tried: Tried, chosen: Tried | None) -> tuple[Outcome, str]:
    if tried.ending != "ok":
        return tried.ending, tried.reason
    if tried is chosen:
        return "accepted", ""
    if not fits(tried.need.peak_bytes, points.limit_bytes):
        return "oom", "It needs more memory than the limit."
    if not fits(tried.need.needed_bytes, points.limit_bytes):
        return "oom", "It leaves too little headroom for long batches."
    if tried is points.today:
        return "baseline", ""
    ours, theirs = (one.speed.rate if one and one.speed else 0 for one in (tried, chosen))
    is_slow = ours * (1 + points.job.max_slowdown) < theirs
    return ("slow", "") if is_slow else ("larger", "It was not shown to be better.")


def label_of(tried: Tried, names: Collection[str] = ()) -> str:
    return " ".join(filter(None, (label(tried.point, names), ON_DEMAND if tried.on_demand else "")))
