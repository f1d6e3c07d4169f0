"""Finds a parameter that did not take effect: the counted work contradicts `samples_per_step`."""

import math
from collections.abc import Sequence
from itertools import product

from autotune.jobfile import Job
from autotune.jobfile.expression import number
from autotune.model.candidate import Parameters
from autotune.model.journal import Observation
from autotune.model.points import label
from autotune.search.evidence.counted_work import EXACT, ROUGH, Measure, Work, agrees, counted

_UNSTEADY = 0.1  # Of the rows, where they vary from step to step.
_CHECK = (
    "Check that the job reads the value, that no settings file overrides it, and that any second "
    "loader's batch follows it. If the job accumulates by itself, correct `samples_per_step`."
)
_NO_OPTIMIZER = (
    " Without an optimizer of torch's, each backward pass counts as a step. If the job accumulates "
    "them, call `autotune.runtime.mark_step()` after each update."
)


def contradiction(job: Job, today: Observation, run: Observation) -> str | None:
    """Says which parameter did not take effect, if the counts of two runs show that."""
    if not (formula := job.samples_per_step):
        return None
    before, after, point = counted(today), counted(run), run.candidate.parameters
    changed = [name for name in _changed(job, point) if name in formula.names]
    assumed = [name for name in changed if name in job.assumed]
    if assumed and not before:
        return _not_as_assumed(job, assumed[0], "the job's work could not be counted to check it")
    if not (before and after):
        return None
    samples, todays = job.grid.samples[point], job.grid.samples[job.grid.today]
    now, usual = dict(point), dict(job.grid.today)
    values = ((number(now[name]), number(usual[name])) for name in changed)
    measures = _measures(before, after, [float(a / b) for a, b in values if a and b])
    others = _by_other_inputs(today, run, after.passes / (before.passes or 1))
    loaded = [(after.loaded / todays, EXACT)] if after.loaded and before.loaded == todays else []
    if loaded and not agrees(loaded, samples / todays):  # Then only an exact count will do.
        measures, others = loaded if measures[0][1] == ROUGH else measures, []
    if agrees(measures + others, samples / todays):
        return _all_ignored(changed, today, run, before, after) if samples == todays else None
    if too_large := _outgrows_the_data(job, run, after):
        return too_large
    hint = _NO_OPTIMIZER if before.passes == after.passes == samples / todays == 1 else ""
    if assumed:
        rows = f"{before.rows:,.0f} rows a step, and {after.rows:,.0f} with {label(point)}"
        return _not_as_assumed(job, assumed[0], f"the job as it is trains on {rows}") + hint
    return _ignored(job, point, before, after, measures) + hint


def unconfirmed_samples(job: Job, runs: list[Observation]) -> str | None:
    """A warning if the counted work does not bear out today's `samples_per_step`."""
    works = (counted(run) for run in runs if run.candidate.parameters == job.grid.today)
    work, formula = next(filter(None, works), None), job.samples_per_step
    if not formula or (work and _bears_out(work, job.samples or 0)):
        return None
    varied = {name for run in runs for name in job.changed(run.candidate.parameters)}
    seen = f"{work.rows:,.0f} rows entered the model" if work else "no work could be counted"
    if names := [n for n in job.assumed if n in formula.names and n not in varied]:
        cause = f"so are the {job.samples:,.15g} samples a step behind each rate in samples: {seen}"
        return _not_as_assumed(job, names[0], cause)
    if not (work and _are_rows_samples(job, runs)):
        return None
    return (
        f"`samples_per_step` gives {job.samples:,.15g}, but {seen} in a step, over all ranks. "
        "Unless the job passes each sample through the model several times, each rate in samples "
        "is off by as much: correct the formula."
    )


def _changed(job: Job, point: Parameters) -> list[str]:
    return [name for name, value in point if (name, value) not in job.grid.today]


def _all_ignored(
    changed: list[str], today: Observation, run: Observation, before: Work, after: Work
) -> str | None:
    """Names parameters that make up for each other, if the micro-batches did not change either."""
    theirs, ours = (max(r.result.ranks[0].largest_batch_per_step or [0]) for r in (today, run))
    if not (len(changed) > 1 and theirs and agrees([(ours / theirs, ROUGH)], 1)):
        return None
    if not before.batch or (before.batch, before.passes) != (after.batch, after.passes):
        return None
    return (
        f"{' and '.join(f'`{name}`' for name in changed)} did not take effect. With "
        f"{label(run.candidate.parameters)}, a step has {after.rows:,.0f} rows in "
        f"{after.passes:g} backward passes, as it does today. {_CHECK}"
    )


def _outgrows_the_data(job: Job, run: Observation, work: Work) -> str | None:
    point = run.candidate.parameters
    samples, is_one_epoch = job.grid.samples[point], run.result.ranks[0].epoch_steps == 1
    if not (is_one_epoch and work.loaded and work.loaded < samples):
        return None
    return (
        f"With {label(point)}, a step should have {samples:,.15g} samples, and a whole epoch gave "
        f"it {work.loaded:,.0f}. List smaller values, or use more data."
    )


def _ignored(job: Job, point: Parameters, before: Work, after: Work, seen: list[Measure]) -> str:
    """Words the error. It names each parameter whose old value would explain the `seen` work."""
    formula, now, usual = job.samples_per_step, dict(point), dict(job.grid.today)
    assert formula
    todays = job.grid.samples[job.grid.today]
    suspects = [
        name
        for name in _changed(job, point)
        if name in formula.names
        if agrees(seen, float(formula.value(now | {name: usual[name]}) or 0) / todays)
    ]
    names = " or ".join(f"`{name}`" for name in suspects or _changed(job, point))
    said = job.grid.samples[point] / todays
    return (
        f"{names} did not take effect as `samples_per_step` says. With {label(point)}, a "
        f"step should do {said:.3g} times today's work, and it did {seen[0][0]:.3g} times: "
        f"{after.rows:,.0f} rows entered the model, against {before.rows:,.0f}, with "
        f"{after.elements:,.0f} elements against {before.elements:,.0f}, in {after.passes:g} "
        f"backward passes against {before.passes:g}. {_CHECK}"
    )


def _not_as_assumed(job: Job, name: str, cause: str) -> str:
    return (
        f"`{name}` is only assumed to be {dict(job.grid.today)[name]} today, and {cause}. Find the "
        "job's real value, state it in the command or its settings file, and run `autotune init` "
        "again."
    )


def _bears_out(work: Work, samples: float) -> bool:
    room = 0 if work.has_steady_rows else _UNSTEADY
    return math.isclose(work.rows, samples, rel_tol=room) or work.elements == samples


def _are_rows_samples(job: Job, runs: list[Observation]) -> bool:
    """Whether a pass always has as many rows as one parameter says, or one rank's share of that."""
    counts = [(work, dict(run.candidate.parameters)) for run in runs if (work := counted(run))]
    for name, ranks in product(dict(job.grid.today), {1, len(runs[0].result.ranks)}):
        sizes = [(work, (number(point[name]) or 0) / ranks) for work, point in counts]
        if all(work.batch == size for work, size in sizes) and any(size > 1 for _, size in sizes):
            return True
    return False


def _measures(before: Work, after: Work, changes: Sequence[float]) -> list[Measure]:
    """The ratios that may stand for the samples.

    Rows are no samples where batches are packed into one row, or where the sequence comes first.
    The second shows in rows that widen with the batch. `changes` are the ratios by which the
    parameters of `samples_per_step` moved.
    """
    rows, elements = after.rows / before.rows, after.elements / max(before.elements, 1)
    passes = after.passes / before.passes if before.passes else 0
    wider = after.width / before.width if before.width and after.width else 1
    if wider != 1 and changes and passes:
        if not (before.has_steady_rows or after.has_steady_rows):
            return [(passes * wider, EXACT)]
        if math.isclose(rows, passes) and any(math.isclose(wider, one) for one in changes):
            return [(elements, EXACT)]
    if all(work.has_steady_rows and work.has_steady_elements for work in (before, after)):
        return [(rows, EXACT), (elements, EXACT)]
    is_packed = before.rows == before.passes and after.rows == after.passes
    if before.has_steady_rows and after.has_steady_rows and not is_packed:
        return [(rows, EXACT)]
    return [(elements, ROUGH), (rows, EXACT)]


def _by_other_inputs(today: Observation, run: Observation, passes: float) -> list[Measure]:
    """The ratio of work by each argument whose size changed, given that of the backward passes.

    The batch may follow a whole graph among a model's arguments, or go to a smaller module.
    """
    sizes = zip(*(one.result.ranks[0].largest_inputs for one in (today, run)), strict=False)
    return [(passes * after / before, EXACT) for before, after in sizes if 0 < before != after]
