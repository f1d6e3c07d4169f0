"""A trace's findings on the allocator and the card. Each function returns one, or None."""

import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from autotune.diagnosis.answers import Finding, Remedy
from autotune.diagnosis.replayed_trace import ReplayedTrace
from autotune.traces import Trace
from autotune.traces.snapshot import HOW_TO_RECORD
from autotune.units import format_size

_FULL_SHARE = 0.9
_LEAST_FRAGMENTED_SHARE = 0.07
_LEAST_FRAGMENTED_BYTES = 32 << 20  # Less is only the size of a segment or two.
_LEAST_PENDING_SHARE = 0.05
_LEAST_TRANSFER_SHARE = 0.01
_TOLERABLE_SLOWDOWN = 0.01
_LEAST_FLUSHES = 3
_EXPANDABLE = "expandable_segments:True"


def card_full(job: ReplayedTrace, remedies: list[Remedy]) -> Finding | None:
    available_bytes, live_bytes = job.available_bytes, job.lifetimes.peak_live_bytes
    if not available_bytes:
        return None
    if not job.missing_bytes and live_bytes < _FULL_SHARE * available_bytes:
        return None
    max_gain = max(1 - live_bytes / available_bytes, 0)
    message = (
        f"The card is full: tensors hold {format_size(live_bytes)} of the "
        f"{format_size(available_bytes)} available."
    )
    if job.missing_bytes:
        if job.needed_bytes > live_bytes:
            needed = format_size(job.needed_bytes)
            message += f" With the request that failed, the job needs {needed}."
        message += " No allocator can make that fit on the card."
    else:
        spare = f"{max_gain:.{0 if max_gain >= 0.01 else 1}%}"
        message += f" Under any allocator, that leaves {spare} at most."
    figures = {"needed_bytes": job.needed_bytes, "available_bytes": available_bytes}
    return Finding.of("card_full", message, remedies, **figures, max_gain=max_gain)


def fragmentation(job: ReplayedTrace) -> Finding | None:
    if job.missing_bytes or not job.predictions:
        return None
    fitting = [one for one in job.predictions if one.fits] or job.predictions
    quick = [one for one in fitting if (one.predicted_slowdown or 0) <= _TOLERABLE_SLOWDOWN]
    best = min(quick or fitting, key=lambda prediction: prediction.peak_reserved_bytes)
    trace, reserved_bytes = job.trace, job.reserved_bytes
    saving_bytes = max(reserved_bytes - best.peak_reserved_bytes, 0) if best.fits else 0
    least_bytes = max(_LEAST_FRAGMENTED_SHARE * reserved_bytes, _LEAST_FRAGMENTED_BYTES)
    if best.fits and saving_bytes < least_bytes and not (_failed_in_vain(trace) or job.is_rescued):
        return None
    message = (
        f"{format_size(job.unused_bytes)} of the "
        f"{format_size(reserved_bytes)} reserved holds no tensor even at the peak."
    )
    if saving_bytes:
        message += (
            f" `{best.config}` is predicted to save {format_size(saving_bytes)} "
            f"({saving_bytes / reserved_bytes:.0%}){', and to fit' if job.is_rescued else ''}."
        )
    next_step = "`autotune search` finds the smallest setting that keeps the job's speed."
    if not best.fits:
        message += " None of the usual settings is predicted to fit."
        next_step = "`autotune search` tries finer settings, and says how much `spill` would do."
    for one in fitting if job.is_rescued and not quick else quick:
        own_bytes = reserved_bytes - one.peak_reserved_bytes
        is_enough = job.is_rescued or 0 < saving_bytes <= 2 * own_bytes
        if _EXPANDABLE in one.config and is_enough:
            next_step = (
                f"Try `PYTORCH_CUDA_ALLOC_CONF={_EXPANDABLE}` first: it is free, and predicted to "
                f"save {format_size(own_bytes)}. {next_step}"
            )
    figures = {"config": best.config, "predicted_saving_bytes": saving_bytes}
    return Finding("fragmentation", message + _about_the_holes(job), next_step, figures)


def _failed_in_vain(trace: Trace) -> bool:
    return 0 < trace.needed_at_failure_bytes <= (trace.card_bytes or 0)


def _about_the_holes(job: ReplayedTrace) -> str:
    if _failed_in_vain(job.trace):
        return " The request that failed would have fitted, had the free memory been one piece."
    if job.trace.gap_after_step:
        return " The history has a pause, so some of that may be left from a peak within it."
    if job.lifetimes.inherited:
        return " The history starts mid-run, so some of that may be left from an earlier peak."
    return ""


def flushes(job: ReplayedTrace) -> Finding | None:
    """Finds memory that goes back to the driver, only to be asked for again."""
    trace, slowdown = job.trace, job.recorded.predicted_slowdown
    calls = int(np.count_nonzero(np.asarray(trace.column("ops")) == ord("e")))
    count = calls or job.recorded.retries or trace.stated_number("releases") or 0
    is_priced = bool(calls or job.recorded.retries) and slowdown is not None
    is_costly = is_priced and (slowdown or 0) >= _TOLERABLE_SLOWDOWN
    if min(count, trace.steps) < _LEAST_FLUSHES or not (is_costly or 2 * count >= trace.steps):
        return None
    often = f"{count:,} times in {trace.steps:,} steps"
    if calls:
        message = f"The job calls `empty_cache()` {often}, and then asks for that memory again."
        next_step = "Take the call out of the loop: the allocator flushes by itself if it has to."
    elif job.recorded.retries:
        message = f"To fit this card, the allocator is predicted to flush its cache {often}."
        next_step = "`autotune search` finds a setting that fits with fewer flushes, if one does."
    else:
        released = format_size(trace.stated_number("released_bytes") or 0)
        message = f"The allocator gave memory back to the driver {often}, {released} in all."
        next_step = (
            "A snapshot does not say whether `empty_cache()` or a full card did that, or what it "
            "cost. A trace from `autotune record` does."
        )
    if is_priced:
        message += f" Driver calls are predicted to take {slowdown:.1%} of step time."
    message += " Each flush also waits for the GPU to finish its work."
    figures = {"flushes": count, "predicted_slowdown": slowdown if is_priced else None}
    return Finding("flushes", message, next_step, figures)


def pending_frees(job: ReplayedTrace) -> Finding | None:
    trace, lifetimes, pending_bytes = job.trace, job.lifetimes, job.split.pending_bytes
    excess_bytes = trace.peak_requested_bytes - lifetimes.peak_live_bytes
    if excess_bytes <= _LEAST_PENDING_SHARE * trace.peak_requested_bytes:
        return None
    source = lifetimes.grouped(lifetimes.pending_at_peak)[0].source
    return Finding(
        "pending_frees",
        f"At the peak, {format_size(pending_bytes)} has been freed by the "
        "program but waits for work on another stream. Without that wait the peak would be "
        f"{format_size(excess_bytes)} lower." + (f" Most comes from {source}." if source else ""),
        "Keep the CPU from running ahead of that stream, or replace `record_stream` with "
        "`wait_stream` before the tensor is dropped.",
        {"pending_bytes": pending_bytes, "excess_bytes": excess_bytes},
    )


def no_history(job: ReplayedTrace) -> Finding | None:
    if job.has_history:
        return None
    trace, free = job.trace, format_size(job.unused_bytes)
    message = "The snapshot has no history"
    if trace.events:
        message = f"The snapshot's history is too short (allocations and frees: {trace.events:,})"
    if trace.failed_request_bytes:
        message += ", so it shows the failure but not what led to it."
    else:
        message += (
            f", so it shows one moment and not the peak. The {free} that is free in it may be "
            "fragmentation, or cache that the next step needs."
        )
    advice = "Diagnose a snapshot that was recorded in that way, or a trace from `autotune record`."
    return Finding("no_history", f"{message} {HOW_TO_RECORD}", advice)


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
