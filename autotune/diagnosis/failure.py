"""The request that failed in a trace: where it was made, and what else had the card."""

from autotune.diagnosis.card import Card
from autotune.diagnosis.records import Finding
from autotune.runtime.watch import cause
from autotune.traces import Trace
from autotune.units import format_size

_NOT_THE_JOBS = ("other_process", "memory_limit")


def out_of_memory(trace: Trace, card: Card) -> Finding | None:
    if not trace.failed_request_bytes:
        return None
    place = trace.metadata.get("failed_at", "")
    next_step = "`autotune search` with the job's command records it under a more frugal allocator."
    if card.missing_bytes:
        next_step = f"Find at least {format_size(card.missing_bytes)}, and leave room beyond that."
    return Finding(
        "out_of_memory",
        f"A request for {format_size(trace.failed_request_bytes)} failed"
        + (f" at {place}," if place else "")
        + f" while tensors held {format_size(trace.live_at_failure_bytes)}. The peaks shown leave "
        "it out, and the job may need more than it got to ask for.",
        next_step,
        {"request_bytes": trace.failed_request_bytes, "source": place},
    )


def kept_from_the_job(trace: Trace, card: Card) -> list[Finding]:
    """A neighbour or a cap. Only our own recordings hold the figures that show them."""
    card_bytes = trace.stated_number("whole_card_bytes")
    if not card_bytes or not trace.failed_request_bytes:
        return []
    at = cause.Figures(
        request_bytes=trace.failed_request_bytes,
        live_bytes=trace.live_at_failure_bytes,
        reserved_bytes=trace.stated_number("reserved_at_failure_bytes") or 0,
        free_bytes=trace.stated_number("free_at_failure_bytes") or 0,
        card_bytes=card_bytes,
    )
    if trace.card_bytes != at.available_bytes:
        at = at._replace(allowed_bytes=trace.card_bytes)
    found = [one for one in cause.causes(at) if one.kind in _NOT_THE_JOBS]
    if card.needed_bytes > max(at.needed_bytes, at.available_bytes):
        held = format_size(card.needed_bytes)
        earlier = f" That is at the failure. Before it, with more room, tensors held {held}."
        found = [one._replace(message=one.message + earlier) for one in found]
    return [finding(one) for one in found]


def finding(one: cause.Cause) -> Finding:
    return Finding(one.kind, one.message, one.next_step, {"winnable_bytes": one.winnable_bytes})
