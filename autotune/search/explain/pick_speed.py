"""Words the pick's speed: the headline, why it may be unproven, and the close calls."""

import math
from collections.abc import Iterator

from autotune.model.result import Ratio, TriedPoint
from autotune.search.decide.best_point import fitting, pick
from autotune.search.decide.fits import fits
from autotune.search.evidence import job_length, speedup
from autotune.search.evidence.run_pair import RunPair
from autotune.search.evidence.tried_points import Points, Tried
from autotune.search.explain.point_rows import label_of
from autotune.search.propose.point_runs import MOST_RUNS
from autotune.units import format_size

_NOT_COUNTED = (
    "No batch was seen to enter a model, so the work of a step could not be counted. The speed-up "
    "holds only if the job reads every value as `samples_per_step` says."
)
_STILL_COLD = (
    "The pick was slow for about as many samples as today's runs had, as when a cache fills. "
    "Today's point may get faster too, so raise `steps` and search again."
)
_SORTED = (
    "The batches came sorted by length, and the runs met only some of the lengths. Raise `steps` "
    "until a run goes from the shortest to the longest several times, and search again."
)
_FIRST_STEPS_ONLY = "was timed in its first steps only. Raise `budget` and run again to check it."
_HIDDEN = 0.05  # Of the step time: a cost outside it that is worth a word.
_CYCLES = 2.5  # From one stall to the next, that a run needs to show their cost.


def why_unproven(points: Points, chosen: Tried) -> str | None:
    if not (chosen.speed and points.today.speed):
        return None
    if points.job.goal == "speed" and (stalls := _unreached_stalls(points, chosen.speed)):
        return stalls
    if any(one.speed and one.speed.is_sorted for one in (chosen, points.today)):
        return _SORTED
    if chosen.point == points.job.grid.today:
        return None
    if not points.is_counted(chosen):
        return _NOT_COUNTED
    if points.checks_epochs and not chosen.epoch_check_steps:
        return f"The pick {_FIRST_STEPS_ONLY}"
    is_cold = speedup.unended_warm_up(points.today.speed, chosen.speed) > _HIDDEN
    return _STILL_COLD if is_cold else None


def _unreached_stalls(points: Points, ours: speedup.Speed) -> str | None:
    """Names a point that may beat the pick, once the pick pays for the same stalls."""
    for rival in fitting(points):
        if not (theirs := rival.speed):
            continue
        share, gain = speedup.unreached_stalls(ours, theirs), speedup.over(theirs, ours)
        if share > _HIDDEN and gain.estimate * (1 + share) > 1 + _HIDDEN:
            first = min(run.first_stall for run in theirs.counted) * theirs.samples / ours.samples
            return (
                f"{label_of(rival, points.job.grid.choices)} met stalls, as at an epoch's end, "
                "which the pick's runs were too short to reach. It may be up to "
                f"{gain.high:.2f} times as fast. Search again with "
                f"`steps: {math.ceil(_CYCLES * first)}`."
            )
    return None


def _times(gain: Ratio) -> str:
    return f"{gain.estimate:.2f} times as fast as today ({gain.low:.2f} to {gain.high:.2f})"


def headline(points: Points, chosen: Tried, rows: dict[Tried, TriedPoint]) -> str:
    gain = points.speedup(chosen)
    rate = chosen.speed.rate if chosen.speed else 0
    unit = "samples" if points.job.samples else "steps"
    if chosen.speed and points.unconfirmed_samples():
        rate, unit = 1 / chosen.speed.step_seconds, "steps"
    what, speed = label_of(chosen), f"{rate:,.{1 if rate >= 10 else 2}f} {unit} a second"
    if chosen is points.today:
        return f"Today's point stays, of {len(points.tried)} tried: {what}, at {speed}."
    if gain is None:
        return f"Today's point does not work, and {what} does, at {speed}."
    if points.today not in fitting(points):
        runs_now = fits(points.today.need.peak_bytes, points.limit_bytes)
        why = "leaves too little headroom for long batches" if runs_now else "does not fit"
        return f"{_times(gain)}, with {what}: {speed}. Today's point {why}."
    if points.job.goal == "memory":
        ours, theirs = (format_size(rows[one].needed_bytes or 0) for one in (chosen, points.today))
        return f"{ours} in place of today's {theirs}, with {what}: {_times(gain)}."
    return f"{_times(gain)}, with {what}: {speed}."


def close_calls(points: Points, chosen: Tried) -> Iterator[str]:
    """Says why a point that looks faster than the pick, or may be faster, was not taken."""
    names, ours = points.job.grid.choices, chosen.speed
    hope = pick(points, lambda _: True) if chosen is points.today else None
    for rival in fitting(points):
        if rival is chosen or not (ours and rival.speed):
            continue
        gain, what = speedup.over(rival.speed, ours), label_of(rival, names)
        looks_faster = gain.estimate > 1 + points.job.max_slowdown and points.job.goal == "speed"
        slower = speedup.phase_cost(rival.speed, ours) - speedup.phase_cost(ours, rival.speed)
        if points.lacks_epoch_check(rival):
            if looks_faster:
                yield f"{what} looks faster, but {_FIRST_STEPS_ONLY}"
        elif looks_faster and slower * rival.speed.rate > _HIDDEN:
            yield f"{what} has faster steps, but its evaluations or saves take longer."
        elif looks_faster and speedup.unended_warm_up(ours, rival.speed) > _HIDDEN:
            yield f"{what} has faster steps, but the pick may still be warming up: raise `steps`."
        elif rival is hope:
            more = "`budget` or `steps`" if len(points.checks(rival)) < MOST_RUNS else "`steps`"
            yield (
                f"{what} ran {_times(gain)}. That is within the noise, so it is not exported. "
                f"More {more} narrow the interval."
            )
        elif looks_faster and gain.low <= 1:
            yield f"{what} ran {gain.estimate - 1:.0%} faster than the pick, within the noise."


def training(points: Points, chosen: Tried) -> Iterator[str]:
    samples, todays = points.samples(chosen.point), points.job.samples
    is_confirmed = not points.unconfirmed_samples()
    if samples == todays:
        if is_confirmed:
            yield (
                f"A whole step has {samples:,.15g} samples by `samples_per_step`, as it does today."
            )
        yield from _other_micro_batches(points.today, chosen)
    elif todays and is_confirmed:
        yield (
            f"This changes the training: a step has {samples:,.15g} samples, and today it has "
            f"{todays:,.15g}."
        )
        if gain := points.speedup(chosen):
            yield (
                "For the same number of steps, the job now takes "
                f"{samples / todays / gain.estimate:.2f} times as long."
            )


def _other_micro_batches(today: Tried, chosen: Tried) -> Iterator[str]:
    """Names what a step's samples in other portions may change, which a search cannot see."""
    if (ratio := RunPair(today.surveys[-1], chosen.surveys[-1]).ratio) in (0, 1):
        return
    text = (
        "The micro-batch changes, and with it batch normalisation and any loss that compares the "
        "samples of a batch or is added for each one, as a router's is."
    )
    pairs = [RunPair(run, chosen.surveys[-1]) for run in (*today.surveys, *today.repeats) if run.ok]
    if any(map(job_length.is_derived, pairs)):
        text += f" The job's loop counts micro-batches, so also derive {job_length.ALL_ELSE}."
    elif not any(map(job_length.is_seen, pairs)):
        text += (
            " If the job counts its length in micro-batches, as some do with iterations, it now "
            f"trains on {1 / ratio:.3g} times as many samples: derive that option from the batch."
        )
    yield text
