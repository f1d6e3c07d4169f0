"""Names a failure's culprit from the census that the watcher or the recorder took of it."""

from autotune.diagnosis import signs
from autotune.diagnosis.answers import Culprit
from autotune.runtime.frames import shows_training
from autotune.runtime.watch.census import Census
from autotune.traces import Trace

PILING_UP = ("stored_tensors", "many_graphs")  # The situations that say what a leak is made of.
LEAST_NAMED_SHARE = 0.15  # Logits and attention scores are cheap to be rid of, so less counts.

_LEAST_SHARE = 1 / 3
_MANY_PASSES = 8  # Fewer are usual for two towers, or for a network and its critic.
_WITH_A_CACHE = {"generate", "vllm", "sglang"}  # What these store are keys and values.


def piled_up(trace: Trace, is_growing: bool) -> Culprit | None:
    """Finds stored tensors or graphs that fill most of the card, whatever the batch."""
    census = _read(trace)
    return census and (_stored(trace, census) or _many_graphs(trace, census, is_growing))


def largest_part(trace: Trace) -> Culprit | None:
    """Activations go first, since the pass that failed would have made more of them."""
    if not ((census := _read(trace)) and census.weights_bytes):  # `gc.freeze` hides weights.
        return None
    computes = census.passes or "computing" in signs.traits(signs.failed_stack(trace))
    named = [(census.scores_bytes, "attention"), (census.logits_bytes, "logits")]
    parts = [
        (*max(named), LEAST_NAMED_SHARE),
        (_activation_bytes(trace, census) if computes else 0, "activations", _LEAST_SHARE),
        (census.optimizer_bytes, "optimizer_state", _LEAST_SHARE),
        (census.weights_bytes + census.gradients_bytes, "weights", _LEAST_SHARE),
    ]
    for size_bytes, name, least_share in parts:
        if size_bytes >= least_share * trace.live_at_failure_bytes:
            reason = f"When it failed, such tensors held {trace.part_of_peak(size_bytes)}."
            return Culprit(name, name, reason, size_bytes, is_part=least_share < _LEAST_SHARE)
    return None


def _read(trace: Trace) -> Census | None:
    census = Census.read(trace.metadata)
    has_cache = signs.traits(signs.failed_stack(trace)) & _WITH_A_CACHE
    return census._replace(stored_bytes=0) if census and has_cache else census


def _stored(trace: Trace, census: Census) -> Culprit | None:
    """Finds tensors that the job has put aside, such as outputs, copies or a dataset."""
    if 2 * census.stored_bytes <= trace.live_at_failure_bytes:
        return None
    reason = (
        f"When it failed, {census.stored_tensors:,} stored tensors that are no weights and have no "
        f"graph held {trace.part_of_peak(census.stored_bytes)}."
    )
    trains = trace.stated_number("failed_with_grad") or shows_training(signs.failed_stack(trace))
    name = "evaluation_outputs" if census.weights_bytes and not trains else None
    return Culprit(name, "stored_tensors", reason, census.stored_bytes)


def _many_graphs(trace: Trace, census: Census, is_growing: bool) -> Culprit | None:
    """Finds graphs that pile up. After a backward pass, only growth shows that they hold much."""
    size_bytes = _activation_bytes(trace, census)
    is_most = 2 * size_bytes > trace.live_at_failure_bytes
    is_unused = trace.failed_in_first_step and not census.gradients_bytes
    if census.passes < _MANY_PASSES or not (is_most and (is_unused or is_growing)):
        return None
    reason = (
        f"When it failed, the graphs of {census.passes:,} passes through the same weights held "
        f"{trace.part_of_peak(size_bytes)}."
    )
    return Culprit("activations", "many_graphs" if census.optimizers else "keeps_graph", reason)


def _activation_bytes(trace: Trace, census: Census) -> int:
    known_bytes = census.weights_bytes + census.gradients_bytes + census.optimizer_bytes
    return trace.live_at_failure_bytes - known_bytes - census.stored_bytes
