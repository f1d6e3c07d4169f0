"""Finds memory that grows with every step, and tells a leak from late collection."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from autotune.diagnosis.answers import Finding
from autotune.diagnosis.lifetimes import Lifetimes
from autotune.diagnosis.replayed_trace import ReplayedTrace
from autotune.units import format_size

LEAST_STEPS = 5  # Two of warm-up, then three rises.

_LEAST_RISES = 3
_LEAST_RISES_OF_A_FLOOR = 6


def growth(job: ReplayedTrace, inspection: Mapping[str, Any]) -> list[Finding]:
    trace, lifetimes = job.trace, job.lifetimes
    # A list of loss values is no finding, even in a tiny job.
    least_bytes = min(max(lifetimes.peak_live_bytes // 1000, 4 << 10), 1 << 20)
    collected_bytes = int(np.median(inspection.get("collected_bytes_per_step", [])[1:] or [0]))
    after_collection = np.array(inspection.get("live_bytes_per_step", [])[1:], np.int64)
    if trace.gap_after_step:  # The watcher has seen the steps that the trace leaves out.
        rate_bytes = trace.stated_number("growth_bytes_per_step") or 0
    else:
        rate_bytes = _piling_up(lifetimes) or _rising_floor(lifetimes)

    found = []
    if rate_bytes >= least_bytes:
        cause = _cause(rate_bytes, collected_bytes, after_collection)
        found.append(_growth(lifetimes, rate_bytes, cause, job.available_bytes))
    if collected_bytes >= least_bytes:
        found.append(_late_collection(collected_bytes, inspection.get("collect_seconds", 0.0)))
    return found


def _piling_up(lifetimes: Lifetimes) -> int:
    """The growth per step from blocks that are never freed; 0 if there is none."""
    steps = len(lifetimes.step_end_rows)
    early_steps = max(steps // 3, 1)
    early = (lifetimes.born_step >= 1) & (lifetimes.born_step <= early_steps)
    kept_bytes = lifetimes.size_bytes[early & (lifetimes.freed_step == steps)].sum()
    rate_bytes = _steady_rise(_aged_bytes(lifetimes))
    # A window of recent outputs also rises while it fills, but lets go of the early ones.
    return rate_bytes if kept_bytes >= early_steps * rate_bytes / 10 else 0


def _aged_bytes(lifetimes: Lifetimes) -> np.ndarray:
    """At each step's end, the bytes in blocks from earlier steps.

    Batches and outputs vary in size but soon die, so that variable lengths leave this flat.
    """
    steps = len(lifetimes.step_end_rows)
    age = 2 if steps >= 8 else 1
    aged = lifetimes.freed_step > lifetimes.born_step + age
    changes = np.zeros(steps + 1, np.int64)
    np.add.at(changes, lifetimes.born_step[aged] + age, lifetimes.size_bytes[aged])
    np.subtract.at(changes, lifetimes.freed_step[aged], lifetimes.size_bytes[aged])
    return np.cumsum(changes)[age:steps]


def _steady_rise(series: np.ndarray) -> int:
    """The rise per step, if the series rises from start to end and does not level off; else 0."""
    rises = np.diff(series)
    if len(rises) < _LEAST_RISES:
        return 0
    first, middle, last = (float(third.mean()) for third in np.array_split(rises, 3))
    rate = (middle + last) / 2
    steady = first > 0 and middle > 0 and last >= middle / 3 and rises.min() >= -rate
    return round(rate) if steady else 0


def _rising_floor(lifetimes: Lifetimes) -> int:
    """Catches one tensor that each step replaces with a longer one, as `torch.cat` does."""
    ends = lifetimes.step_end_rows
    if len(ends) < _LEAST_RISES_OF_A_FLOOR + 3:
        return 0
    floors = np.minimum.reduceat(lifetimes.live_bytes, ends)[1:-1]
    allocated = np.bincount(lifetimes.born_step, lifetimes.size_bytes, len(ends))[2 : len(ends)]
    # Where batches come in order of length, all that a step allocates grows, and far faster.
    alone = allocated[-1] - allocated[0] < 1.5 * (floors[-1] - floors[0])
    return _steady_rise(floors) if alone and np.diff(floors).min() > 0 else 0


def _cause(rate_bytes: int, collected_bytes: int, after_collection: np.ndarray) -> str:
    if len(after_collection) < 2:
        return "unknown"
    leaked_bytes = np.median(np.diff(after_collection))
    return "late_collection" if collected_bytes > max(rate_bytes / 2, leaked_bytes) else "leak"


_CAUSES = {
    "unknown": (
        "",
        "Look for tensors that each step appends to a list or leaves in a reference cycle. "
        "`autotune search` with the job's command tells the two apart. No allocator stops it.",
    ),
    "leak": (
        " It is a leak: running Python's collector does not free them.",
        "Stop keeping them, or keep `.item()` or `.detach().cpu()`. No allocator stops it.",
    ),
    "late_collection": (
        " It is late collection, not a leak: running Python's collector frees them.",
        "Break the reference cycle, or call `gc.collect()` every few steps.",
    ),
}


def _growth(
    lifetimes: Lifetimes, rate_bytes: int, cause: str, available_bytes: int | None
) -> Finding:
    message = f"Live memory grows by {format_size(rate_bytes)} per step"
    steps_left = None
    if lifetimes.trace.failed_request_bytes and available_bytes == lifetimes.trace.available_bytes:
        steps_left, message = 0, f"{message}, and the job has run out."
    elif available_bytes:
        steps_left = max(available_bytes - lifetimes.peak_live_bytes, 0) // rate_bytes
        message += f", which fills the card in about {steps_left:,} more steps."
    else:
        message += ". With the card's size (`--capacity`), this says when it will be full."
    steps = len(lifetimes.step_end_rows)
    late = (lifetimes.born_step >= max(steps // 3, 1)) & (lifetimes.born_step < steps - 2)
    kept = lifetimes.grouped(late & (lifetimes.freed_step == steps))
    if kept and kept[0].source:
        message += f" Most of the tensors come from {kept[0].source}."
    explanation, next_step = _CAUSES[cause]
    figures = {"bytes_per_step": rate_bytes, "steps_until_full": steps_left, "cause": cause}
    return Finding("growth", message + explanation, next_step, figures)


def _late_collection(collected_bytes: int, collect_seconds: float) -> Finding:
    return Finding(
        "late_collection",
        f"Each step leaves {format_size(collected_bytes)} in reference cycles, which stay on the "
        f"card until Python's collector runs. One collection takes {collect_seconds * 1e3:.0f} ms.",
        "Break the cycles, or call `gc.collect()` as often as that cost allows.",
        {"bytes_per_step": collected_bytes, "collect_seconds": collect_seconds},
    )
