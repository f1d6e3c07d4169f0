"""The causes of a high peak other than growth. Each function returns its finding, or None."""

import statistics
from collections.abc import Mapping
from typing import Any

from autotune.diagnosis.lifetimes import Lifetimes
from autotune.diagnosis.records import Finding, Prediction, Split
from autotune.traces import Trace
from autotune.traces.snapshot import HOW_TO_RECORD
from autotune.units import format_size

_FULL_SHARE = 0.9
_LEAST_FRAGMENTED_SHARE = 0.07
_LEAST_FRAGMENTED_BYTES = 32 << 20  # Less is only the size of a segment or two.
_LEAST_PENDING_SHARE = 0.05
_LEAST_TRANSFER_SHARE = 0.01
_TOLERABLE_SLOWDOWN = 0.01


def card_full(trace: Trace, lifetimes: Lifetimes, available_bytes: int | None) -> Finding | None:
    if not available_bytes:
        return None
    live_bytes = lifetimes.peak_live_bytes
    needed_bytes = max(live_bytes, _needed_at_failure_bytes(trace))
    if needed_bytes < _FULL_SHARE * available_bytes:
        return None
    max_gain = max(1 - live_bytes / available_bytes, 0)
    message = (
        f"The card is full: tensors hold {format_size(live_bytes)} of the "
        f"{format_size(available_bytes)} available."
    )
    if live_bytes < available_bytes:
        message += f" An allocator can win {max_gain:.{0 if max_gain >= 0.01 else 1}%} at most."
    if needed_bytes > available_bytes:
        if needed_bytes > live_bytes:
            message += f" With the request that failed, the job needs {format_size(needed_bytes)}."
        message += " No allocator can make that fit."
    elif live_bytes < _FULL_SHARE * available_bytes:
        return None  # The failed request would have fitted: that is fragmentation.
    return Finding(
        "card_full",
        message,
        "Hold less: a smaller batch, activation checkpointing, lower precision or sharding. "
        "The largest tensors at the peak show where to start.",
        {"needed_bytes": needed_bytes, "available_bytes": available_bytes, "max_gain": max_gain},
    )


def fragmentation(
    trace: Trace, lifetimes: Lifetimes, reserved_bytes: int, predictions: list[Prediction]
) -> Finding | None:
    quick = [p for p in predictions if (p.predicted_slowdown or 0) <= _TOLERABLE_SLOWDOWN]
    best = min(quick or predictions, key=lambda prediction: prediction.peak_reserved_bytes)
    saving_bytes = max(reserved_bytes - best.peak_reserved_bytes, 0)
    failed_in_vain = 0 < _needed_at_failure_bytes(trace) <= (trace.card_bytes or 0)
    least_bytes = max(_LEAST_FRAGMENTED_SHARE * reserved_bytes, _LEAST_FRAGMENTED_BYTES)
    if saving_bytes < least_bytes and not failed_in_vain:
        return None
    message = (
        f"{format_size(reserved_bytes - trace.peak_requested_bytes)} of the "
        f"{format_size(reserved_bytes)} reserved holds no tensor even at the peak. "
        f"`{best.config}` is predicted to save {format_size(saving_bytes)} "
        f"({saving_bytes / reserved_bytes:.0%})."
    )
    if failed_in_vain:
        message += " The request that failed would have fitted, had the free memory been one piece."
    elif lifetimes.inherited:
        message += " The history starts mid-run, so some of that may be left from an earlier peak."
    return Finding(
        "fragmentation",
        message,
        "`autotune search` finds the smallest setting that keeps the job's speed.",
        {"config": best.config, "predicted_saving_bytes": saving_bytes},
    )


def pending_frees(trace: Trace, lifetimes: Lifetimes) -> Finding | None:
    excess_bytes = trace.peak_requested_bytes - lifetimes.peak_live_bytes
    if excess_bytes <= _LEAST_PENDING_SHARE * trace.peak_requested_bytes:
        return None
    source = lifetimes.pending_at_peak()[0].source
    return Finding(
        "pending_frees",
        f"At the peak, {format_size(lifetimes.pending_at_peak_bytes)} has been freed by the "
        "program but waits for work on another stream. Without that wait the peak would be "
        f"{format_size(excess_bytes)} lower." + (f" Most comes from {source}." if source else ""),
        "Keep the host from running ahead of that stream, or replace `record_stream` with "
        "`wait_stream` before the tensor is dropped.",
        {"pending_bytes": lifetimes.pending_at_peak_bytes, "excess_bytes": excess_bytes},
    )


def out_of_memory(trace: Trace) -> Finding | None:
    if not trace.failed_request_bytes:
        return None
    return Finding(
        "out_of_memory",
        f"A request for {format_size(trace.failed_request_bytes)} failed while tensors held "
        f"{format_size(trace.live_at_failure_bytes)}. The peaks shown leave it out, and the job "
        "may need more than it got to ask for.",
        "`autotune search` with the job's command records it under a more frugal allocator.",
        {"request_bytes": trace.failed_request_bytes},
    )


def no_history(split: Split) -> Finding:
    return Finding(
        "no_history",
        f"The snapshot has no history, so it shows one moment and not the peak. The "
        f"{format_size(split.holes_bytes)} that is free in it may be fragmentation, or cache "
        f"that the next step needs. {HOW_TO_RECORD}",
        "Diagnose a snapshot that was recorded in that way.",
    )


def pageable_transfers(trace: Trace, inspection: Mapping[str, Any]) -> Finding | None:
    up_bytes = inspection.get("pageable_upload_bytes_per_step", 0)
    down_bytes = inspection.get("pageable_download_bytes_per_step", 0)
    saving_seconds = inspection.get("pinning_saves_seconds_per_step", 0.0)
    step_seconds = statistics.median(trace.step_seconds or [0.0])
    if up_bytes + down_bytes < 1 << 20 or saving_seconds <= _LEAST_TRANSFER_SHARE * step_seconds:
        return None
    share = f" ({saving_seconds / step_seconds:.0%})" if step_seconds else ""
    return Finding(
        "pageable_transfers",
        f"Each step copies {format_size(up_bytes)} to the GPU and {format_size(down_bytes)} back "
        "through pageable host memory. At this machine's bandwidths, pinning it is predicted to "
        f"save {saving_seconds * 1e3:.1f} ms per step{share}.",
        "Use `pin_memory=True` in the DataLoader and for offload buffers, and copy with "
        "`non_blocking=True`.",
        {"bytes_per_step": up_bytes + down_bytes, "saving_seconds_per_step": saving_seconds},
    )


def _needed_at_failure_bytes(trace: Trace) -> int:
    failed_bytes = trace.failed_request_bytes
    return trace.live_at_failure_bytes + failed_bytes if failed_bytes else 0
