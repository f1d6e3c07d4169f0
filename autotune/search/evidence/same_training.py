"""Tells whether a point trains as today's does. Where it does not, its speed is no gain."""

import itertools
import math
from statistics import fmean, median

from autotune.model.journal import Observation
from autotune.model.runs import GradientNotes
from autotune.search.evidence import (
    job_length,
    phases,
    ramps,
    resume_position,
    schedules,
    step_time,
)
from autotune.search.evidence.counted_work import ROUGH
from autotune.search.evidence.job_length import DERIVE
from autotune.search.evidence.run_pair import RunPair

_MOST_UNTRAINED = 0.1  # Of the steps, beyond today's share. Jobs skip a loss that is not finite.
_OTHER_FILL = 0.1  # Of a step's mean samples. A run cuts its last epoch short.
_LATER_STEPS = 2  # A start that falls within a step shows late, or early.
_OTHER_PERIOD = 1.5  # Times the steps between the moves of an average.
_FIRST_LOSSES, _ALIKE = 3, 0.2  # Steps, and the share by which their batches may differ.
# Of the passes, as logarithms. Losses and gradients differ by less through chance.
_CLEAR_IN_LOSSES, _CLEAR_IN_SIZES = 0.5, 1.0
_WORTH_A_REJECTION = 0.1  # Of a step's time. A cheap log of samples may come less often.
_DIVIDE_ONCE = (
    "which can change the job's updates. Average the loss over a micro-batch, and divide it by the "
    "accumulation exactly once. If a library makes that loss, use AdamW without clipping, whose "
    "updates ignore its scale. Hugging Face's Trainer takes `--max_grad_norm 0` for that."
)
_SHORT_EPOCHS = "What is left at an epoch's end gives its epochs another number of steps."


def difference(today: Observation, run: Observation, has_same_samples: bool) -> str | None:
    """Says how a run trains otherwise than today's. `has_same_samples` is about one step."""
    if (untrained := _untrained_share(run)) > _untrained_share(today) + _MOST_UNTRAINED:
        return f"It made no backward pass in {untrained:.0%} of its steps."
    copies = max((rank.dataset_copies for rank in run.result.ranks), default=1)
    usual = (max(rank.dataset_copies, rank.loader_workers or 1) for rank in today.result.ranks)
    if copies > max(usual, default=1):
        return (
            f"Its {copies} workers never look at `get_worker_info()`, so each may read all of the "
            "job's IterableDataset and repeat its samples. Split it among them with that. If you "
            "know that they do not repeat any, make that number today's value."
        )
    pair = RunPair(today, run)
    if today.result.ranks and run.result.ranks and (said := job_length.other_stream(pair)):
        return said
    if not has_same_samples or pair.ratio == 1:
        return None
    return (
        job_length.difference(pair)
        or resume_position.difference(pair)
        or _other_rate(pair)
        or _other_onset(pair)
        or _other_share_trained(pair)
        or _other_candidates(pair)
        or (_other_gradients(pair) or _other_term(pair) if _does_the_same_work(pair) else None)
        or _other_average(pair)
        or _other_phases(pair)
    )


def other_fill(pair: RunPair) -> tuple[float, float] | None:
    """The mean samples of both runs' steps, if they differ, as short epochs can make them.

    The loaders and the model must agree on that, since a job may load what it does not train on.
    """
    theirs, ours = (_mean_per_step(one, "loaded_samples_per_step") for one in pair.runs)
    rows_before, rows_after = (_mean_per_step(one, "rows_per_step") for one in pair.runs)
    if not (theirs and rows_before) or math.isclose(theirs, ours, rel_tol=_OTHER_FILL):
        return None
    rows_agree = math.isclose(ours * rows_before, theirs * rows_after, rel_tol=_OTHER_FILL / 2)
    return (theirs, ours) if rows_agree else None


def other_rows(pair: RunPair) -> tuple[float, float] | None:
    """The mean rows of both runs' steps, if they vary and differ, and no short epoch is why."""
    if not (works := pair.works) or (works[0].batch and works[0].batch == works[1].batch):
        return None  # Its batches may be packed.
    theirs, ours = (_mean_per_step(one, "rows_per_step") for one in pair.runs)
    is_by_chance = any(len(set(one.result.ranks[0].rows_per_step)) > 2 for one in pair.runs)
    differs = _OTHER_FILL < abs(math.log(ours / theirs)) < ROUGH  # Beyond, rows are no samples.
    return (theirs, ours) if is_by_chance and differs and not other_fill(pair) else None


def _mean_per_step(run: Observation, field: str) -> float:
    """A count's mean over all steps, short and long ones too, summed over the ranks."""
    return sum(fmean(getattr(rank, field) or [0]) for rank in run.result.ranks)


def _untrained_share(run: Observation) -> float:
    """The share of steps in which a batch entered the model and no backward pass followed."""
    shares = []
    for rank in run.result.ranks:
        steps = itertools.zip_longest(rank.rows_per_step, rank.passes_per_step)
        shares.append(fmean([not passes for rows, passes in steps if rows] or [0]))
    return max(shares, default=0)


def _other_rate(pair: RunPair) -> str | None:
    if not (said := schedules.difference(pair)):
        return None
    return f"{said} {_SHORT_EPOCHS if other_fill(pair) else DERIVE}"


def _other_onset(pair: RunPair) -> str | None:
    """Names work, such as a discriminator's, that sets in or ends at another step."""
    steps = pair.shared_steps
    theirs, ours = (ramps.first_change(rank, steps) for rank in pair.ranks)
    if abs(theirs - ours) <= _LATER_STEPS:
        return None
    return (
        f"Its backward passes in a step stay the same for {ours} of {steps} steps, and today's for "
        f"{theirs}, as when a second loss sets in. {DERIVE}"
    )


def _other_share_trained(pair: RunPair) -> str | None:
    """Names a job that skips whole micro-batches, and so more samples if those are larger."""
    rows = other_rows(pair)
    if not (rows and all(work.batch for work in pair.works or ())):
        return None
    return (
        "It trains on {1:.3g} rows a step on average, and today's on {0:.3g}. If the job skips a "
        "micro-batch for one long or bad sample, leave out only that sample.".format(*rows)
    )


def _other_candidates(pair: RunPair) -> str | None:
    """Names a matrix of the loss whose columns follow the micro-batch, since they are samples."""
    theirs, ours = (rank.loss_widths for rank in pair.ranks)
    # These are layers, one of which may happen to be as wide as each micro-batch is long.
    fixed = {one[:2] for one in theirs} & {one[:2] for one in ours}
    pairs = [
        (abs(b.width * pair.ratio - a.width), a.width, b.width)
        for a, b in itertools.product(theirs, ours)
        if a.place == b.place and a.may_hold_pairs and b.may_hold_pairs
        if not {a[:2], b[:2]} <= fixed
    ]
    error, before, after = min(pairs, default=(math.inf, 0, 0))
    if error > 2 * max(pair.ratio, 1):  # A sample may leave itself out.
        return None
    return (
        f"Its loss holds each sample against {after} of its micro-batch, and today's against "
        f"{before}, so another size is another training."
    )


def _other_gradients(pair: RunPair) -> str | None:
    """Names removed passes, or a scale that follows the passes, unless the job makes up for it."""
    theirs, ours = pair.ranks
    losses = _median_ratio(theirs.losses[:_FIRST_LOSSES], ours.losses[:_FIRST_LOSSES])
    # An optimizer's stored state was made at today's scale.
    ignores_scale = all(one.ignores_loss_scale and not one.loads_state for one in (theirs, ours))
    pairs = list(zip(theirs.gradients, ours.gradients, strict=False))
    for before, after in pairs or [(GradientNotes([], 1),) * 2]:
        sizes = _median_ratio(before.sizes, after.sizes)
        # Clipping that the job wrote itself gives any gradients the same size.
        unshrunk = (sizes or 0) * after.shrunk_by / before.shrunk_by
        is_alike, was_alike = (
            math.isclose(one or 0, 1, rel_tol=_ALIKE) for one in (sizes, unshrunk)
        )
        keeps_as_much = math.isclose(before.kept_share, after.kept_share, rel_tol=_ALIKE)
        if not (keeps_as_much or (is_alike and was_alike)):
            return (
                f"{after.kept_share:.0%} of its backward passes reach an update, and "
                f"{before.kept_share:.0%} of today's, since the job clears, clips or scales its "
                "gradients in between. Do that once a step."
            )
        scales = ("summed loss", losses, _CLEAR_IN_LOSSES), ("gradient", sizes, _CLEAR_IN_SIZES)
        for what, scale, least in scales:
            if _follows(scale, pair.ratio, least) and not (is_alike or ignores_scale):
                return f"A step's {what} is {scale:.3g} times today's, {_DIVIDE_ONCE}"
    return None


def _other_term(pair: RunPair) -> str | None:
    """Names a term whose part of a step's loss follows the passes. No optimizer undoes that."""
    theirs, ours = pair.ranks
    whole = _median_ratio(theirs.losses[:_FIRST_LOSSES], ours.losses[:_FIRST_LOSSES])
    for name, added in ours.loss_terms.items():
        scale = _median_ratio(theirs.loss_terms.get(name, []), added) or 1
        is_with_the_rest = math.isclose(scale, whole or scale, rel_tol=_ALIKE)
        if _follows(scale, pair.ratio, _CLEAR_IN_LOSSES) and not is_with_the_rest:
            return (
                f"The model's output `{name}` adds {scale:.3g} times as much to a step's loss as "
                "today, unlike the rest. Divide it by the accumulation exactly once. If a library "
                "adds it, derive its coefficient from the batch."
            )
    return None


def _other_average(pair: RunPair) -> str | None:
    """Names a running average, of the weights or in a buffer, that follows the micro-batches."""
    if any(one.averages_each_pass for rank in pair.ranks for one in rank.gradients):
        return (
            "The job updates an average of its weights (an EMA) with each micro-batch, or a buffer "
            "such as a codebook, so that would span another number of steps. Update it once a "
            "step. If an interval sets that, derive it from the batch."
        )
    before, after = (sum((one.average_periods for one in r.gradients), ()) for r in pair.ranks)
    for theirs, ours in zip(before, after, strict=True) if len(before) == len(after) else ():
        with_fewer_passes, with_more = (ours, theirs) if pair.ratio < 1 else (theirs, ours)
        if with_fewer_passes > _OTHER_PERIOD * with_more > 0:
            return (
                "An average or a copy of its weights (an EMA) moves in "
                f"{'fewer' if ours > theirs else 'more'} of its steps than today. {DERIVE}"
            )
    return None


def _follows(scale: float | None, ratio: float, least: float) -> bool:
    """Whether a scale moved as the passes did, or against them, since it may be divided twice."""
    expected, seen = abs(math.log(ratio)), abs(math.log(scale or 1))
    return expected > least and abs(seen - expected) < max(_ALIKE, expected / 4)


def _does_the_same_work(pair: RunPair) -> bool:
    """Whether a step's rows or elements are today's. If neither are, a parameter is at fault."""
    counts = zip(*((work.rows, work.elements) for work in pair.works or ()), strict=True)
    return bool(pair.ratio) and any(math.isclose(*both, rel_tol=_ALIKE) for both in counts)


def _median_ratio(theirs: list[float], ours: list[float]) -> float | None:
    ratios = (b / a for a, b in zip(theirs, ours, strict=False) if a)
    usable = [ratio for ratio in ratios if 0 < ratio < math.inf]
    return median(usable) if usable else None


def _other_phases(pair: RunPair) -> str | None:
    """Names evaluations or saves whose number follows the backward passes, not the steps."""
    steps = pair.shared_steps
    theirs, ours = (int((phases.steps_of(one) < steps).sum()) for one in pair.runs)
    if abs(ours - theirs) < 2 or abs(ours - theirs * pair.ratio) > max(pair.ratio, 1):
        return None
    usual, own = map(step_time.timed, pair.runs)
    seconds = max(usual.aside_seconds, own.aside_seconds) * abs(ours - theirs) / steps
    if seconds < _WORTH_A_REJECTION * own.step_seconds:
        return None
    return f"It evaluates or saves in {ours} of {steps} steps, and today's in {theirs}. {DERIVE}"
