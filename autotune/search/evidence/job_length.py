"""Tells whether a point with other micro-batches would train for as many steps as today's."""

import math

from autotune.model.journal import Observation
from autotune.model.runs import LoopLimit
from autotune.search.evidence.run_pair import RunPair

DERIVE = "If the job counts that in micro-batches, derive its option from the batch too."
ALL_ELSE = "all else that counts them, such as a schedule's milestones and the intervals of hooks"
STEPS_AHEAD = 1.5  # A count that moves with each pass is up to a step ahead, and epochs round.

_LONGER = 1.1  # Epochs round to whole steps.
_ROUGHLY = 0.2  # A count of a few steps may be off by one.
_SHORTEST_SLICE, _READ_AHEAD = 20, 2  # Batches. A shorter slice may follow the passes by chance.
_ENDLESS_EPOCH = 100_000  # Steps. Such a length stands for a stream that the job ends otherwise.


def difference(pair: RunPair) -> str | None:
    """Says why a run's length differs."""
    return _longer(pair) or _other_epoch(pair) or _other_limit(pair) or _other_slice(pair)


def other_stream(pair: RunPair) -> str | None:
    """Names an IterableDataset that gives each worker an epoch of its own."""
    theirs, ours = pair.ranks
    if not (theirs.stream_items and ours.stream_items):
        return None
    more = ours.stream_items / theirs.stream_items
    is_the_same = any(math.isclose(more, one, rel_tol=_ROUGHLY) for one in (1, pair.ratio))
    if is_the_same or (theirs.loader_workers or 1) == (ours.loader_workers or 1):
        return None
    return (
        f"Its workers together cut a stream, for training or evaluation, at {ours.stream_items:,} "
        f"items, and today's at {theirs.stream_items:,}. Divide that limit by the workers."
    )


def is_seen(pair: RunPair) -> bool:
    """Whether today's job ended by itself, or the runs' loops show limits that can be compared."""
    return pair.today.fell_short or bool(_steps_to_shared_limits(pair))


def is_derived(pair: RunPair) -> bool:
    """Whether a limit of the job's loops is another than today, as a count of micro-batches is."""
    theirs, ours = (rank.loop_limits for rank in pair.ranks)
    return any(theirs[place].end != ours[place].end for place in _steps_to_shared_limits(pair))


def most_steps(run: Observation) -> float:
    """The steps after which the job's outermost loop ends. Infinite if that was not seen."""
    limits = run.result.ranks[0].loop_limits.values()
    lengths = (_steps_to(limit, run) for limit in limits if limit.is_outermost)
    return min(filter(None, lengths), default=math.inf)


def _longer(pair: RunPair) -> str | None:
    """Names a length that is counted in backward passes, if today's job ended by itself."""
    theirs, ours = pair.today.steps_done, pair.run.steps_done
    by_passes = min(theirs / (pair.ratio or 1), pair.run.steps)
    before, after = (sum(rank.elements_per_step) for rank in pair.ranks)
    does_more = ours > _LONGER * theirs and after > _LONGER * before
    if theirs == pair.today.steps or not does_more or abs(ours - by_passes) > STEPS_AHEAD:
        return None
    return f"It trains for {ours:,} steps or more, and today's job ends after {theirs:,}. {DERIVE}"


def _other_epoch(pair: RunPair) -> str | None:
    """Names a loader whose epoch has other steps, since it gives or skips a count of batches."""
    lengths = (rank.epoch_steps_by_loader for rank in pair.ranks)
    for theirs, ours in zip(*lengths, strict=False):
        if abs(ours - theirs) <= STEPS_AHEAD or min(theirs, ours) >= _ENDLESS_EPOCH:
            continue
        lasts = f"A DataLoader lasts for {ours:,.0f} steps, and today for {theirs:,.0f}"
        if math.isclose(ours * pair.ratio, theirs):
            return (
                f"{lasts}, since it gives as many batches with either. Derive that number from the "
                "batch too, or the batch size of a second loader."
            )
        if max(theirs, ours) > _LONGER * min(theirs, ours) and _has_same_rows(pair):
            return (
                f"{lasts}, so an epoch is other work. Its sampler may round each bucket to whole "
                "batches, or skip a number of batches to resume."
            )
    return None


def _has_same_rows(pair: RunPair) -> bool:
    """Whether both runs' steps have one steady number of rows, unlike under a budget of tokens."""
    works = pair.works or ()
    return len({work.rows for work in works}) == 1 and all(work.has_steady_rows for work in works)


def _other_limit(pair: RunPair) -> str | None:
    """Names the limit that first ends the job's loops, if it comes after other steps than today."""
    if not (shared := _steps_to_shared_limits(pair)):
        return None
    theirs, ours = map(min, zip(*shared.values(), strict=True))
    if abs(math.log(ours / theirs)) <= max(abs(math.log(pair.ratio)) / 2, _ROUGHLY):
        return None
    place = min(shared, key=lambda at: min(shared[at]))
    usual, own = (rank.loop_limits[place] for rank in pair.ranks)
    if start := _resumed_at(usual, own, pair):
        cause = (
            f"counts micro-batches from {start:,} up to {own.end:,}. Derive only those that are "
            f"left, and give that limit as `$(({start} + {{left}}))`."
        )
    elif own.end == usual.end:
        cause = (
            f"counts micro-batches up to {own.end:,}. Derive that limit from the batch too, and "
            f"{ALL_ELSE}."
        )
    else:
        cause = (
            f"counts up to {own.end:,}, and today up to {usual.end:,}. If it counts steps or "
            "epochs, that limit must stay the same."
        )
    return (
        f"Unless the job ends sooner, it would train for {'more' if ours > theirs else 'fewer'} "
        f"steps than today: {place} {cause}"
    )


def _other_slice(pair: RunPair) -> str | None:
    """Names an `islice` that ends an epoch, or the job, after a fixed number of micro-batches."""
    theirs, ours = pair.ranks
    most = min(_ENDLESS_EPOCH, most_steps(pair.today), theirs.epoch_steps or math.inf)
    passes = [sum(rank.passes_per_step) for rank in pair.ranks]
    for stop in sorted(theirs.slices.keys() & ours.slices.keys()):
        ahead = ((rank.slices[stop] - n) % stop for rank, n in zip(pair.ranks, passes, strict=True))
        steps = stop * pair.today.steps_done / max(passes[0], passes[0] * pair.ratio, 1)
        if stop >= _SHORTEST_SLICE and max(ahead) <= _READ_AHEAD and _LONGER * steps < most:
            return (
                f"An `islice` cuts its data after {stop:,} micro-batches of any size, so an epoch "
                "that gets so far has other steps than today. Derive that number from the batch."
            )
    return None


def _steps_to_shared_limits(pair: RunPair) -> dict[str, tuple[float, float]]:
    """The steps that would reach each limit in both runs, by its place."""
    if not pair.ratio or pair.today.steps_done != pair.run.steps_done:
        return {}
    before, after = (rank.loop_limits for rank in pair.ranks)
    found = {}
    for place in (place for place in before if place in after):
        start = _resumed_at(before[place], after[place], pair)
        usual, own = (
            one._replace(reached=one.reached - start, end=one.end - start)
            for one in (before[place], after[place])
        )
        theirs, ours = _steps_to(usual, pair.today), _steps_to(own, pair.run)
        if theirs and ours and _counts(usual, own, pair.ratio):
            found[place] = theirs, ours
    return found


def _resumed_at(usual: LoopLimit, own: LoopLimit, pair: RunPair) -> int:
    """Where a count of backward passes began, if both runs agree on that. Else 0."""
    theirs, ours = (sum(rank.passes_per_step) for rank in pair.ranks)
    start = usual.reached - theirs  # A count from 1 may be one ahead.
    return start if start == own.reached - ours and start > 1 and theirs != ours else 0


def _counts(today: LoopLimit, other: LoopLimit, ratio: float) -> bool:
    """Whether a value went with the steps or with the passes, as a sequence's length does not."""
    expected = (today.reached, today.reached * ratio)
    return any(math.isclose(other.reached, one, rel_tol=_ROUGHLY, abs_tol=1) for one in expected)


def _steps_to(limit: LoopLimit, run: Observation) -> float | None:
    """The steps that would reach a limit. None if it says nothing of the job's length.

    Its count must have risen in every step, or with the epochs if its loop is the outermost.
    A loop within that one must not simply last for an epoch.
    """
    steps, epoch_steps = run.steps_done, run.result.ranks[0].epoch_steps
    if limit.reached >= max(steps - 1, 1):
        length = steps * limit.end / limit.reached
        is_an_epoch = math.isclose(length, epoch_steps, rel_tol=_ROUGHLY)
        return None if is_an_epoch and not limit.is_outermost else length
    counts_epochs = epoch_steps and abs(limit.reached - steps / epoch_steps) <= 1
    return limit.end * epoch_steps if limit.is_outermost and counts_epochs else None
