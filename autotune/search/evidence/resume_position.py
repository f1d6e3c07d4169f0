"""Tells whether a resumed job goes on at today's place in its data, with other micro-batches."""

from autotune.search.evidence.job_length import STEPS_AHEAD
from autotune.search.evidence.run_pair import RunPair

# Batches. A job may read fewer ahead, so one that loads no optimizer state must skip many.
_LEAST_SKIPPED, _LEAST_WITHOUT_STATE = 20, 100
_RESUME = "Store the position in steps or samples, or keep today's batch until the job is done."


def difference(pair: RunPair) -> str | None:
    """Says why a run's place differs."""
    return _other_position(pair) or _other_epoch_number(pair)


def _other_position(pair: RunPair) -> str | None:
    """Names a resumed job that passes over other samples, since it counts them in batches."""
    ranks, ratio = pair.ranks, pair.ratio
    theirs, ours = (max(rank.skipped_batches, rank.unread_batches) for rank in ranks)
    passes = max(ranks[1].passes_per_step[1:], default=1)
    least = _LEAST_SKIPPED if ranks[0].loads_state else _LEAST_WITHOUT_STATE
    if theirs < least or abs(ours - theirs * ratio) <= STEPS_AHEAD * passes + ratio:
        return None
    return (
        f"The job skips {ours:,} batches before its first step, where {theirs * ratio:,.0f} would "
        f"hold the samples that it skips today. So it would resume at another place. {_RESUME}"
    )


def _other_epoch_number(pair: RunPair) -> str | None:
    """Names an outermost loop that stands elsewhere after as many steps, all within one epoch."""
    theirs, ours = pair.ranks
    if not pair.today.steps_done == pair.run.steps_done < min(theirs.epoch_steps, ours.epoch_steps):
        return None
    passes_apart = abs(sum(theirs.passes_per_step) - sum(ours.passes_per_step))
    for place, usual in theirs.loop_limits.items():
        own = ours.loop_limits.get(place, usual)
        is_apart = 0 < abs(own.reached - usual.reached) < passes_apart / 2  # Or it counts passes.
        if usual.is_outermost and own.end == usual.end and is_apart:
            return (
                f"After as many steps, {place} stands at {own.reached} of {own.end}, and today at "
                f"{usual.reached}, so the job would resume at another place. {_RESUME}"
            )
    return None
