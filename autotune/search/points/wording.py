"""Puts the outcome of a search over parameters into words."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.configs import EXPANDABLE, Config
from autotune.jobfile import Job
from autotune.model import points
from autotune.model.result import Judged, SearchResult, TriedPoint, Tuning, Verdict
from autotune.search.explain import spill
from autotune.search.explain.words import name
from autotune.search.points import headroom
from autotune.search.points.evidence import Tried
from autotune.search.points.survey import Surveyed
from autotune.search.tuning import Finding
from autotune.units import format_size, size_rounded_up

NEEDS_RUNS = (
    "Only today's point was looked at, since a trace says nothing of the speed of other "
    "`parameters`. Search on a machine with a GPU."
)

_SLOWER = (
    "Timed again, the pick was slower than today's point. Keep today's, unless `autotune verify` "
    "shows a gain on an idle machine."
)
_NOTABLE = 0.005  # Of the peak.


def verdict(job: Job, found: Surveyed, result: SearchResult, tuning: Tuning) -> Verdict:
    """`result.verdict` is the allocator's so far. Only its gist is repeated here."""
    pick, allocator = found.pick, result.verdict
    faults = [
        f"{'Rejected' if one.outcome == 'wrong_loss' else 'Failed'}: {one.label}. {one.reason}"
        for one in tuning.points
        if one.outcome in ("wrong_loss", "failed")
    ]
    if not (pick and result.best):
        return Verdict(kind="nothing_fits", headline=_nothing_fits(tuning), details=faults)
    kind = allocator.kind
    is_in_doubt = result.unproven or result.sizes_itself
    if pick.point != job.grid.today and not is_in_doubt:  # Whatever else a longer search may save.
        config = Config(result.best.config)
        kind = (
            "bundled" if config.bundled else "one_liner" if config.text == EXPANDABLE else "torch"
        )
    details = [_training(job, pick)]
    is_slower = tuning.speedup and tuning.speedup.estimate * (1 + job.max_slowdown) < 1
    if is_slower and found.evidence.tried[job.grid.today] in found.evidence.fitting:
        kind = "cannot_tell"
        details.insert(0, _SLOWER)
    if found.finding:
        details += [_headroom(job, found, pick), *_larger(tuning, pick)]
        details += [allocator.headline if is_in_doubt else _allocator(result, result.best)]
        details += [*spill.details(found.finding), found.finding.diagnosis.seen.message]
    else:
        details.append("These runs were on the CPU, so memory and allocators were not compared.")
    headline = _headline(job, pick, tuning)
    return Verdict(kind=kind, headline=headline, details=[*details, *faults])


def _headline(job: Job, pick: Tried, tuning: Tuning) -> str:
    label, gain = points.label(pick.point), tuning.speedup
    rate = f"{pick.rate:,.{1 if pick.rate >= 10 else 2}f} samples a second"
    if pick.point == job.grid.today:
        return f"Today's point is the best of the {len(tuning.points)} tried: {label}, at {rate}."
    if gain is None:
        return f"Today's point does not work, and {label} does, at {rate}."
    times = f"{gain.estimate:.2f} times as fast as today ({gain.low:.2f} to {gain.high:.2f})"
    today = next(one for one in tuning.points if one.parameters == points.typed(job.grid.today))
    doubt = " Today's point does not fit." if today.outcome == "oom" else ""
    if not doubt and gain.low <= 1 <= gain.high:
        doubt = " That is within the noise of the runs."
    return f"{times}, with {label}: {rate}.{doubt}"


def _training(job: Job, pick: Tried) -> str:
    if pick.samples == job.samples:
        return f"A step has {pick.samples:,.15g} samples by `samples_per_step`, as it does today."
    return (
        f"This changes the training: a step has {pick.samples:,.15g} samples, and today it has "
        f"{job.samples:,.15g}."
    )


def _headroom(job: Job, found: Surveyed, pick: Tried) -> str:
    room, peak = pick.highest.headroom_bytes, pick.highest.peak_bytes or 0
    netted = pick.highest.netted_bytes
    if job.headroom:
        return f"It was chosen with {format_size(room)} of headroom, as the job file asks."
    if found.evidence.needs_net(pick):
        beyond = pick.needed_bytes + netted - (found.evidence.limit_bytes or 0)
        return (
            f"It is sized for the usual batch, with `spill` as a net. At most about one step in "
            f"{headroom.NETTED_STEPS} needs more than the card, by up to {format_size(beyond)}, "
            "and is slow. The speed above leaves those steps out."
        )
    if (room := room + netted) < _NOTABLE * peak:
        return (
            "Its steps reached the same highest peak again and again, so it needs no headroom. "
            "If longer batches may come, set `headroom`."
        )
    return (
        f"Its peak varies from step to step, so it was chosen with {format_size(room)} "
        f"({room / peak:.0%}) of headroom: by that spread, a batch that needs more comes about "
        f"once in {headroom.RARE_STEPS:,} steps. `headroom` in the job file changes this."
    )


def _allocator(result: SearchResult, best: Judged) -> str:
    size, rival = best.peak_reserved_bytes or 0, result.baselines.expandable
    text = f"Its allocator is {name(best.config)}, with {format_size(size)} reserved"
    text += f" ({best.evidence})."
    if best.config != EXPANDABLE and rival.outcome == "oom":
        text += " It does not fit under expandable segments."
    elif best.config != EXPANDABLE and rival.peak_reserved_bytes:
        theirs = format_size(rival.peak_reserved_bytes)
        text += f" Expandable segments take {theirs} ({rival.evidence})."
    open_ones = (one for one in result.finalists if one.outcome == "undecided")
    if (saving := size - min((o.peak_reserved_bytes or size for o in open_ones), default=size)) > 0:
        text += f" With a larger `budget.trials`, another may save {format_size(saving)}."
    return text


def _figures(point: TriedPoint) -> str:
    return (
        f"{point.label}, which needs {format_size(point.needed_bytes or 0)} for "
        f"{point.samples_per_second:.4g} samples a second"
    )


def _larger(tuning: Tuning, pick: Tried) -> Iterator[str]:
    if tuning.largest:
        is_pick = tuning.largest.outcome == "accepted"
        which = "the pick" if is_pick else _figures(tuning.largest)
        yield f"The largest point seen to fit is {which}."
    for one in tuning.front:
        if one.outcome == "oom" and (gain := (one.samples_per_second or 0) / pick.rate - 1) > 0:
            yield f"More memory would give another {gain:.0%}: {_figures(one)}." + (
                " Only its headroom does not fit. Set `headroom` if you know the longest batch."
                * tuning.lacks_only_headroom(one)
            )


def _nothing_fits(tuning: Tuning) -> str:
    limit = f" in {format_size(tuning.limit_bytes)}" if tuning.limit_bytes else ""
    start = f"None of the {len(tuning.points)} points tried fits{limit}."
    if not tuning.front:
        return f"{start} List smaller values, or use a larger card."
    least = tuning.front[0]
    return f"{start} The smallest, {least.label}, needs {size_rounded_up(least.needed_bytes or 0)}."


def warnings(job: Job, found: Surveyed) -> Iterator[str]:
    evidence, pick = found.evidence, found.pick
    if pick and pick.samples != job.samples:
        yield (
            f"The samples per step change from {job.samples:,.15g} to {pick.samples:,.15g}, so the "
            "learning rate and the number of steps may need to change. To keep them, derive an "
            "accumulation from the batch size."
        )
    if pick and not evidence.fits(pick.needed_bytes):
        spare = (evidence.limit_bytes or 0) - (pick.highest.peak_bytes or 0)
        yield (
            f"No point leaves its headroom. This one comes closest, with {format_size(spare)} of "
            f"the {format_size(pick.highest.headroom_bytes)} it should have, so a long batch may "
            "not fit. List smaller values, or allow `spill`."
        )
    if pick and job.gpus and not job.headroom and job.steps <= 2 * headroom.LEAST_STEPS:
        yield "So few steps say little about how the peak varies. Raise `steps`, or set `headroom`."
    if pick and pick.is_whole and (steps := max(run.steps for run in pick.runs)) < job.steps / 2:
        yield (
            f"At the pick the job ended after {steps} of {job.steps} steps, so its speed is rough, "
            "and too high if a batch was short. Give it more data."
        )
    gain = pick and pick.point != job.grid.today and evidence.tried[job.grid.today].timed
    if gain and job.gpus and not any(run.is_check for run in evidence.sightings):
        yield (
            "The speed-up comes from runs that recorded memory, which slows small batches most. "
            "Raise `budget.trials` and run again to time both points without that."
        )
    if found.lost_net:
        yield (
            "A faster point would fit with `spill` as a net, but no setting with one passed its "
            "runs. If the budget ended first, raise `budget.trials` and run again."
        )
    if found.finding:
        yield from _of_allocator(job, found, found.finding)
    if found.is_cut_short:
        yield (
            f"The budget ended after {len(evidence.tried)} of {len(job.grid.points)} points, and "
            "another may be better. Raise `budget` and run again: it goes on from here."
        )


def _of_allocator(job: Job, found: Surveyed, finding: Finding) -> Iterator[str]:
    """A point is sized under the allocator that needs least, and another one may have won."""
    winner, pick, evidence = finding.decision.winner, found.pick, found.evidence
    if not (winner and pick):
        return
    size = finding.decision.judged[winner].peak_reserved_bytes or 0
    is_short = evidence.fits(pick.needed_bytes) and not evidence.fits(
        size + pick.highest.headroom_bytes
    )
    if is_short and not winner.spill_bytes:
        yield (
            f"Under {name(winner.text)} it reserves {format_size(size)}, so part of its headroom "
            "is cache that must be emptied first. To be safe from that, raise `headroom`."
        )
