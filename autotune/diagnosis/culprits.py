"""Names the kind of tensor that fills a trace's peak, from a census, lifetimes and source lines."""

import numpy as np

from autotune.diagnosis import census_culprits, signs
from autotune.diagnosis.answers import Culprit, Finding
from autotune.diagnosis.lifetimes import Lifetimes
from autotune.diagnosis.replayed_trace import ReplayedTrace
from autotune.diagnosis.steps import Steps
from autotune.runtime.frames import EVALUATION
from autotune.traces import Trace
from autotune.units import format_size

_LEAST_GRAPH_TENSORS = 8
_LEAST_GRAPH_SHARE = 0.25
_OUTPUT_AGE = 4  # In forward passes, roughly.


def find(job: ReplayedTrace, outside: Finding | None, is_growing: bool) -> Culprit:
    """Names the culprit. `outside` is the finding of a peak outside training, if there is one."""
    trace, steps = job.trace, job.steps
    phase = (outside.figures["phase"] or "rare_work") if outside else ""
    failure = _of_failure(trace)
    if failure and failure.name == "evaluation_outputs":
        return failure
    card_bytes = trace.stated_number("whole_card_bytes")
    if card_bytes and (trace.failed_request_bytes or 0) > card_bytes and not failure:
        return Culprit(None, "one_request")
    if piled := census_culprits.piled_up(trace, is_growing):
        return piled
    if phase == EVALUATION and (graph := _kept_graph(trace, steps)):
        return graph
    if phase == "rare_work" and (graph := _graph_by_lifetimes(steps)):
        return graph._replace(situation="rare_graph")
    found = failure or _of_source_lines(job.lifetimes)
    if phase == EVALUATION:
        found = found or _gathered_outputs(steps)
    elif not phase:
        found = found or census_culprits.largest_part(trace) or _of_lifetimes(job)
    return found or Culprit(None, phase or "unknown")


def named_by_lines(lifetimes: Lifetimes) -> dict[str, np.ndarray]:
    """For each culprit that source lines can show, a mask of the blocks from those lines."""
    found = [signs.of_stack(signs.frames_in([one]), [], None) for one in lifetimes.trace.sources]
    names = [sign.culprit or "" if sign and sign.is_request else "" for sign in found]
    return {name: (np.array(names) == name)[lifetimes.source] for name in sorted({*names} - {""})}


def _of_failure(trace: Trace) -> Culprit | None:
    """Goes by the failed request's stack, as for a log. Lifetimes tell more of activations."""
    if not (request_bytes := trace.failed_request_bytes):
        return None
    stack = signs.failed_stack(trace)
    sign = signs.of_stack(stack, [], request_bytes / trace.needed_at_failure_bytes)
    if not sign or sign.culprit in (None, "activations"):
        return None
    size_bytes = request_bytes if sign.is_request else 0
    return Culprit(sign.culprit, sign.situation, sign.says, size_bytes, is_part=True)


def _of_source_lines(lifetimes: Lifetimes) -> Culprit | None:
    trace, held_bytes = lifetimes.trace, lifetimes.held_at_peak_bytes
    named = named_by_lines(lifetimes).items()
    size_bytes, name = max(((int(held_bytes[m].sum()), n) for n, m in named), default=(0, ""))
    if not name or size_bytes < census_culprits.LEAST_NAMED_SHARE * trace.peak_requested_bytes:
        return None
    reason = f"Going by their source lines, such tensors hold {trace.part_of_peak(size_bytes)}."
    return Culprit(name, name, reason, size_bytes)


def _of_lifetimes(job: ReplayedTrace) -> Culprit | None:
    trace, lifetimes, held_bytes = job.trace, job.lifetimes, job.lifetimes.held_at_peak_bytes
    if uses := job.uses:
        parts = {"weights": uses.weights, "optimizer_state": uses.optimizer}
        parts["activations"] = uses.activations
        size_bytes, name = max((int(held_bytes[part].sum()), name) for name, part in parts.items())
    else:  # Only what a step made for itself can be told from the rest.
        is_passing = lifetimes.freed_row < lifetimes.born_row.max(initial=0)
        is_passing |= (lifetimes.born_step > 0) & (lifetimes.born_step == trace.steps)
        is_passing[: lifetimes.inherited] = False
        size_bytes, name = int(held_bytes[is_passing].sum()), "activations"
        if 2 * size_bytes <= trace.peak_requested_bytes:
            return None
    reason = f"Going by their lifetimes, such tensors hold {trace.part_of_peak(size_bytes)}."
    return Culprit(name, name, reason, size_bytes)


def _kept_graph(trace: Trace, steps: Steps) -> Culprit | None:
    """Finds an evaluation that keeps its graph. If it failed under the watcher, torch said so."""
    if steps.highest_unusual < steps.count or "failed_with_grad" not in trace.metadata:
        return _graph_by_lifetimes(steps)
    reason = "Gradients were on when the evaluation failed, so it keeps its graph."
    with_grad = trace.stated_number("failed_with_grad")
    return Culprit("activations", "keeps_graph", reason) if with_grad else None


def _graph_by_lifetimes(steps: Steps) -> Culprit | None:
    """Finds a graph by its tensors, nearly all of which would else be gone a few requests later."""
    step, in_training = steps.highest_unusual, steps.tensors_at_usual_peak()
    newest = steps.requests_before_peak(step)
    kept = np.count_nonzero(steps.made_for_peak(step)[max(newest - in_training, 0) : newest])
    if kept < max(_LEAST_GRAPH_SHARE * in_training, _LEAST_GRAPH_TENSORS):
        return None
    reason = "The work at the peak keeps its graph: its tensors stay alive as they do in training."
    return Culprit("activations", "keeps_graph", reason)


def _gathered_outputs(steps: Steps) -> Culprit | None:
    """Finds tensors of an evaluation that outlive the batches after them."""
    step, in_training = steps.highest_unusual, steps.tensors_at_usual_peak()
    made_bytes = steps.lifetimes.size_bytes * steps.made_for_peak(step)
    older = max(steps.requests_before_peak(step) - _OUTPUT_AGE * in_training, 0)
    old_bytes = int(made_bytes[:older].sum())
    if not in_training or 2 * old_bytes <= made_bytes.sum():
        return None
    reason = f"The evaluation still holds {format_size(old_bytes)} from its earlier batches."
    return Culprit("evaluation_outputs", "evaluation_outputs", reason, old_bytes)
