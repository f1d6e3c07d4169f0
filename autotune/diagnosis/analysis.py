"""Puts a diagnosis together from a trace, a few replays and what the live probes saw."""

from collections.abc import Mapping
from typing import Any

from autotune import configs
from autotune.diagnosis import causes, growth
from autotune.diagnosis.lifetimes import Lifetimes
from autotune.diagnosis.records import Diagnosis, Prediction, Split
from autotune.errors import BadInput
from autotune.replay import USUAL_CONFIGS, replay
from autotune.traces import Trace
from autotune.units import format_size

# The CUDA context and libraries took this much of an H200, outside every allocator.
_CONTEXT_BYTES = 768 << 20


def diagnose(
    trace: Trace, inspection: Mapping[str, Any] | None = None, capacity_bytes: int | None = None
) -> Diagnosis:
    """`inspection` is a dumped `trials.records.Inspection`. `capacity_bytes` replaces the card."""
    lifetimes = Lifetimes(trace)
    available_bytes = capacity_bytes or _available_bytes(trace)
    recorded = _recorded_config(trace)
    compared = [configs.parse(text) for text in USUAL_CONFIGS if trace.events]
    replays = {config: replay(trace, config) for config in dict.fromkeys([recorded, *compared])}
    predictions = [
        Prediction(
            config.text, replays[config].peak_reserved_bytes, replays[config].predicted_slowdown
        )
        for config in compared
    ]

    requested_bytes = trace.peak_requested_bytes
    measured = (trace.recorded_reserved_bytes or -1) >= requested_bytes
    reserved_bytes = replays[recorded].peak_reserved_bytes
    reserved_bytes = max(
        (measured and trace.recorded_reserved_bytes) or reserved_bytes, requested_bytes
    )
    gain_bytes = reserved_bytes - requested_bytes
    pending_bytes = lifetimes.pending_at_peak_bytes
    rounding_bytes = min(replays[recorded].rounding_bytes, gain_bytes)
    split = Split(
        requested_bytes - pending_bytes, pending_bytes, rounding_bytes, gain_bytes - rounding_bytes
    )

    findings = [
        *growth.findings(lifetimes, inspection or {}, available_bytes),
        causes.card_full(trace, lifetimes, available_bytes),
        causes.pending_frees(trace, lifetimes),
        causes.fragmentation(trace, lifetimes, reserved_bytes, predictions)
        if trace.events
        else causes.no_history(split),
        causes.out_of_memory(trace),
        causes.pageable_transfers(trace, inspection or {}),
    ]
    max_gain = gain_bytes / max(reserved_bytes, 1)
    return Diagnosis(
        summary=_summary(trace, reserved_bytes, max_gain),
        findings=[finding for finding in findings if finding],
        config=recorded.text,
        device=trace.device_name,
        evidence="measured" if measured else "predicted",
        peak_requested_bytes=requested_bytes,
        peak_reserved_bytes=reserved_bytes,
        available_bytes=available_bytes,
        split=split,
        max_gain_bytes=gain_bytes,
        max_gain=max_gain,
        predictions=predictions,
        largest_at_peak=lifetimes.at_peak(),
        temporaries=lifetimes.temporaries(),
        steps=trace.steps,
        inspection=dict(inspection) if inspection else None,
    )


def _summary(trace: Trace, reserved_bytes: int, max_gain: float) -> str:
    held = f"Tensors hold {format_size(trace.peak_requested_bytes)}"
    if not trace.events:
        return f"{held} of the {format_size(reserved_bytes)} reserved at this moment."
    summary = (
        f"{held} at their peak, and the allocator reserves {format_size(reserved_bytes)}. "
        f"No allocator can win more than {format_size(reserved_bytes - trace.peak_requested_bytes)}"
        f" ({max_gain:.1%})."
    )
    if trace.steps < growth.LEAST_STEPS:
        summary += (
            f" Growth was not checked: that takes {growth.LEAST_STEPS} optimizer steps, "
            f"and the trace has {trace.steps}."
        )
    return summary


def _available_bytes(trace: Trace) -> int | None:
    """A snapshot that ran out of memory already gives the allocator's share, not the card."""
    if not trace.card_bytes or trace.failed_request_bytes or trace.card_bytes <= _CONTEXT_BYTES:
        return trace.card_bytes
    return trace.card_bytes - _CONTEXT_BYTES


def _recorded_config(trace: Trace) -> configs.Config:
    """The setting of the recorded run, or torch's default where that cannot be replayed."""
    try:
        config = configs.parse(trace.metadata.get("config", ""))
    except BadInput:  # A newer torch may have options that we don't know.
        return configs.parse(configs.DEFAULT)
    return config if config.replayable else configs.parse(configs.DEFAULT)
