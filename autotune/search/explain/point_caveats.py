"""What a reader should know before trusting the pick among points."""

import math
from collections.abc import Iterator

from autotune.configs import Config
from autotune.model.result import Judged
from autotune.search.decide.fits import fits
from autotune.search.evidence import counted_work, headroom, phases, ramps, same_training, speedup
from autotune.search.evidence.run_pair import RunPair
from autotune.search.evidence.tried_points import Points, Tried
from autotune.search.explain.words import name
from autotune.search.propose.expected_gain import ExpectedGain
from autotune.units import format_size

_DERIVE = " To keep them, derive an accumulation from the batch size."
_NOTABLE = 0.25  # Of a step.
_NOTABLE_LOSS = 0.05  # Of an epoch's samples.
_DRIFT = 1.5  # Between runs of one point. Processes differ by up to a quarter.
_EPOCHS = 1.4  # In `steps`, so that the usual `max_steps` holds two.
_LONGEST_EPOCH = 1000  # Steps. What follows a longer one takes little from a gain.


def warnings(
    points: Points, chosen: Tried | None, lost_net: bool, best: Judged | None
) -> Iterator[str]:
    job = points.job
    if doubt := points.unconfirmed_samples():
        yield doubt
    if chosen:
        yield from _of_samples(points, chosen)
        yield from _of_ramps(points, chosen)
    if not job.gpus:
        yield from _of_the_cpu(points, chosen)
    if chosen:
        yield from _of_length(points, chosen)
        if best and job.gpus:
            yield from _of_headroom(points, chosen, best)
        yield from _of_speeds(points, chosen)
    if fault := points.epoch_check[1]:
        yield f"Today's point did not get through a longer run. {fault}"
    if lost_net:
        yield (
            "A faster point would fit with `spill` as a net, but no setting with one passed its "
            "runs. If the budget ended first, raise `budget.trials` and run again."
        )
    if ExpectedGain(job).best(points, []):
        yield (
            f"The budget ended after {len(points.tried)} of {len(job.grid.points)} points, and "
            "another may be better. Raise `budget` and run again: it goes on from here."
        )


def coverage(points: Points, chosen: Tried) -> Iterator[str]:
    """Says whether the speeds hold evaluations and saves, and else how to have them counted."""
    ours, theirs = chosen.speed, points.today.speed
    if chosen.epoch_check_steps:
        yield _of_a_long_check(chosen, points.today)
        return
    if chosen is points.today or not (ours and theirs) or points.phase_seconds is not None:
        return
    runs = [run for run in (*chosen.surveys, *points.today.surveys) if run.ok]
    text = "The speed-up is that of training steps."
    if periods := [phases.period(run) for run in runs if phases.may_recur(run)]:
        times = [1 / a.rate + speedup.phase_cost(a, b) for a, b in ((theirs, ours), (ours, theirs))]
        text += f" If the evaluation or save that was seen recurs, it is {times[0] / times[1]:.2f}."
    elif not any(len(phases.steps_of(run)) for run in runs):
        text += " No evaluation, save or rollout was timed, so a whole run may gain less."
        periods = [rank.epoch_steps for run in runs for rank in run.result.ranks]
    if points.job.steps < (steps := math.ceil(_EPOCHS * max(periods, default=0))) < _LONGEST_EPOCH:
        both = " and as many `max_steps`" if steps > (points.job.max_steps or steps) else ""
        text += f" With `steps: {steps}`{both}, a search would see and count any that end an epoch."
    yield text


def _of_a_long_check(chosen: Tried, today: Tried) -> str:
    check = max((run for run in chosen.repeats if run.ok), key=lambda run: run.steps)
    held = "with evaluations or saves" if check.has_phases else "with no evaluation or save"
    text = f"The pick was timed over {check.steps_done:,} steps, {held} between them."
    timed = (run for one in (chosen, today) if one.speed for run in one.speed.counted)
    if check.fell_short:
        return f"{text} The job then ended. Its start and what follows its last step do not count."
    if any(run.cold_seconds > _NOTABLE * run.step_seconds for run in timed):
        return f"{text} A slow beginning, as when a cache fills, does not count."
    return text


def _of_samples(points: Points, chosen: Tried) -> Iterator[str]:
    job, samples = points.job, points.samples(chosen.point)
    if job.samples and samples != job.samples:
        hint = _DERIVE if job.grid.samples[chosen.point] != job.samples else ""
        yield (
            f"The samples per step change by a factor of {samples / job.samples:.3g}, so the "
            f"learning rate and the number of steps may need to change.{hint}"
        )
    worked = [[run for run in one.surveys if run.ok] for one in (points.today, chosen)]
    if not all(worked):  # A run that failed may have reported nothing.
        return
    pair = RunPair(*(own[-1] for own in worked))
    if samples == job.samples and (fill := same_training.other_fill(pair)):
        yield (
            "This changes the training: with what is left at an epoch's end, a step has "
            "{1:.3g} samples on average, and today {0:.3g}.".format(*fill)
        )
    if samples == job.samples and (rows := same_training.other_rows(pair)):
        yield (
            "This changes the training: a step has {1:.3g} rows on average, and today {0:.3g}, as "
            "where a budget of tokens is filled more or less well.".format(*rows)
        )
    theirs, ours = (rank.dropped_share for rank in pair.ranks)
    if ours > theirs + _NOTABLE_LOSS:
        yield (
            f"This changes the training: `drop_last` leaves out {ours:.0%} of an epoch's samples, "
            f"and today {theirs:.0%}."
        )


def _of_ramps(points: Points, chosen: Tried) -> Iterator[str]:
    for tried, whose in {chosen: "the pick's", points.today: "today's"}.items():
        ranks = (rank for run in (*tried.surveys, *tried.repeats) for rank in run.result.ranks)
        if factors := [sizes[-1] for rank in ranks if (sizes := ramps.step_sizes(rank))]:
            yield (
                f"With {whose} values, the job changes its own accumulation or batch: a later step "
                f"held {factors[-1]:.3g} times the first steps' samples. Speeds count that, and "
                "each step's time and samples are given at the first size."
            )


def _of_the_cpu(points: Points, chosen: Tried | None) -> Iterator[str]:
    if chosen and chosen is not points.today:
        yield (
            "With `gpus: 0` nothing is known of memory, so the pick may not fit on your GPU. "
            "Search there before you rely on it."
        )
    if points.job.memory_limit:
        yield "`memory_limit` has no effect with `gpus: 0`."


def _of_length(points: Points, chosen: Tried) -> Iterator[str]:
    ours, theirs = chosen.surveys[-1].steps_done, points.today.surveys[-1].steps_done
    if ours < theirs:
        yield (
            f"The job ended by itself after {ours} steps with the pick, and ran longer with "
            "today's values. Check that it still trains for as long as you want."
        )
    elif theirs < points.job.steps and points.today.speed:
        yield (
            f"The job ended by itself after {theirs} of {points.job.steps} steps with today's "
            "values, so the figures rest on fewer steps. Let it train for longer while you search."
        )


def _of_headroom(points: Points, chosen: Tried, best: Judged) -> Iterator[str]:
    need, size, limit = chosen.need, best.peak_reserved_bytes or 0, points.limit_bytes
    gives_way = chosen.on_demand or Config(best.config).spill_bytes
    if not fits(need.needed_bytes, limit):
        yield (
            f"No point leaves its headroom. This one comes closest, with "
            f"{format_size((limit or 0) - need.peak_bytes)} of the "
            f"{format_size(need.headroom_bytes)} it should have, so a long batch may not fit. "
            "List smaller values, or allow `spill`."
        )
    elif not (gives_way or fits(size + need.headroom_bytes, limit)):
        yield (
            f"Under {name(best.config)} it reserves {format_size(size)}, so part of its headroom "
            "is cache that must be emptied first. To be safe, raise `headroom` in the job file."
        )
    if not points.job.headroom and points.job.steps <= 2 * headroom.LEAST_STEPS:
        yield "So few steps hide how the peak varies. Raise the job's `steps` or `headroom`."


def _of_speeds(points: Points, chosen: Tried) -> Iterator[str]:
    """Says why today's speed, or the gain over it, may not be that of a long run."""
    if not (todays := points.today.speed):
        return
    recorded = (one for one in (chosen, points.today) if not one.on_demand)
    is_checked = all(any(run.ok for run in one.repeats) for one in recorded)
    if chosen is not points.today and not is_checked:
        recording = " Those also recorded memory, which slows small batches most."
        yield (
            "The speed-up comes from the runs that chose the pick, and a lucky one is favoured."
            f"{recording if points.job.gpus else ''} Raise `budget.trials` and run again to time "
            "both points afresh."
        )
    times = [run.step_seconds for run in todays.runs]
    if max(times) > _DRIFT * min(times):
        yield (
            f"Today's point took from {min(times) * 1000:.4g} to {max(times) * 1000:.4g} ms a step "
            "in its runs. If the job fills a cache on disk, let it finish that, and search again "
            "with another --out."
        )
    share = counted_work.elements_share(points.job, points.today.surveys[-1], chosen.surveys[-1])
    if share and (gain := points.speedup(chosen)):
        yield (
            f"This changes the training: a sample has {share:.3g} times as many elements as today. "
            f"Counted in those, the pick is {gain.estimate * share:.2f} times as fast."
        )
