"""The one rule for what fits."""

from collections.abc import Sequence

from autotune.jobfile import Job
from autotune.model.journal import Observation
from autotune.traces import Trace


def capacity_bytes(job: Job, trace: Trace | None, runs: Sequence[Observation] = ()) -> int | None:
    """What the allocator may have: `memory_limit`, or the card less what lies outside of it.

    The first run that worked shows what lies outside. Without runs, the limit may exceed the card.
    """
    card_bytes = trace.available_bytes if trace else None
    for run in [run for run in runs if run.ok][:1] or runs[:1]:
        outside = run.peak_card_used_bytes - run.peak_reserved_bytes - run.result.others_bytes
        if run.peak_spilled_bytes:  # It had all that the card gave.
            card_bytes = run.peak_reserved_bytes
        elif run.card_bytes and (run.ok or not trace):
            card_bytes = run.card_bytes - (max(outside, 0) if run.ok else 0)
    sizes = (job.memory_limit, card_bytes if runs or not job.memory_limit else None)
    return min(filter(None, sizes), default=None)


def limit_bytes(capacity: int | None, card_bytes: int | None, fraction: float) -> int | None:
    """The capacity, or a memory fraction's share of the card if that is lower."""
    share = int(fraction * card_bytes) if card_bytes and fraction < 1 else None
    return min((size for size in (share, capacity) if size is not None), default=None)


def fits(size_bytes: float, limit: int | None) -> bool:
    return limit is None or size_bytes <= limit
