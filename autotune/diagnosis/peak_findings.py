"""A trace's findings on rare peaks, and how much of the job the trace covers."""

import numpy as np

from autotune.diagnosis.answers import Finding, Seen
from autotune.diagnosis.replayed_trace import ReplayedTrace
from autotune.diagnosis.steps import Steps
from autotune.runtime.frames import DURING, EVALUATION, SAVE
from autotune.traces import Trace
from autotune.units import format_size

_LEAST_EXCESS_SHARE = 0.05
_LEAST_EXCESS_BYTES = 32 << 20
_LEAST_STEPS = 4  # After the first, whose peak lacks the optimizer's state.
_TIMES_FOR_A_CEILING = 3
_FAR = 1.25


def outside_steps(job: ReplayedTrace) -> Finding | None:
    """Finds a peak outside training. It lacks its next step, which depends on the culprit."""
    trace, steps = job.trace, job.steps
    if not steps.is_unusual.any():
        return None
    step = steps.highest_unusual
    peak_bytes, usual_bytes = int(steps.peaks[step]), int(steps.peaks[steps.usual].max(initial=0))
    if trace.needed_at_failure_bytes > peak_bytes:  # That work fitted, and a training step did not.
        return None
    phase = steps.phases.get(step, "")
    has_failed = step == steps.count and bool(trace.failed_request_bytes)
    excess_bytes = peak_bytes - usual_bytes
    if not (usual_bytes or has_failed) or not _is_notable(excess_bytes, peak_bytes):
        return None
    if not steps.peaks_outside_training(step, excess_bytes):
        return None

    largest = job.lifetimes.grouped(steps.made_for_peak(step))
    source = (has_failed and trace.metadata.get("failed_at")) or "".join(
        group.source for group in largest[:1]
    )
    done = trace.steps_done(step)
    when = f"after step {done:,}" if done else "before the first step"
    doing = DURING.get(phase, "in work that most steps do not do, such as an evaluation or a save")
    if has_failed and phase and step not in [*(trace.evaluations or []), *(trace.saves or [])]:
        doing += " (a guess from the names in its stack)"
    message = f"The peak of {format_size(peak_bytes)} comes {when}, {doing}"
    message += f", at {source}." if source else "."
    if usual_bytes:
        message += f" Training itself needs {format_size(usual_bytes)}."
    figures = {"step": done, "phase": phase or None, "source": source, "peak_bytes": peak_bytes}
    figures["step_peak_bytes"] = usual_bytes or None
    return Finding("peak_outside_steps", message, "", figures)


def varying(job: ReplayedTrace) -> Finding | None:
    peaks = _training_peaks(job.steps)
    if len(peaks) < _LEAST_STEPS:
        return None
    lowest, median, highest = (int(one) for one in np.percentile(peaks, [0, 50, 100]))
    # A peak that comes again and again is the job's longest batch, or close to it.
    at_the_top = np.count_nonzero(peaks >= highest - (highest - median) / 100)
    if not _is_notable(highest - median, highest) or at_the_top >= _TIMES_FOR_A_CEILING:
        return None
    message = (
        f"The peak of a step varies from {format_size(lowest)} to {format_size(highest)}, around "
        f"{format_size(median)}. A longer batch than any seen may come: if "
        f"batches are drawn at random, about one in {len(peaks) + 1:,} will need more."
    )
    if job.available_bytes and job.available_bytes > highest:
        message += f" The card has {format_size(job.available_bytes - highest)} to spare for it."
    return Finding(
        "varying_peak",
        message,
        "Cap the length or the tokens of a batch, or run the longest batch first so that the "
        "peak shows at once. `backend:vmm` with `spill` lets a job survive a rare long one.",
        {"lowest_bytes": lowest, "median_bytes": median, "highest_bytes": highest},
    )


def failed_in_an_outlier(job: ReplayedTrace) -> bool:
    """Whether the step that failed needed far more than any of several before it."""
    peaks = _training_peaks(job.steps)
    return len(peaks) >= _LEAST_STEPS and job.trace.needed_at_failure_bytes > _FAR * peaks.max()


def seen(trace: Trace, steps: Steps) -> Seen:
    phases = set(steps.phases.values())
    evaluation = (trace.evaluations is not None or None) and bool(trace.evaluations)
    save = (trace.saves is not None or None) and bool(trace.saves)
    evaluation, save = EVALUATION in phases or evaluation, SAVE in phases or save
    peaks = _training_peaks(steps)
    median_bytes = np.median(peaks) if len(peaks) >= _LEAST_STEPS else 0
    spread = float(peaks.max() / median_bytes - 1) if median_bytes else None

    message = f"Seen: {trace.steps:,} step{'' if trace.steps == 1 else 's'}"
    if trace.steps_before:
        message += f" after the first {trace.steps_before:,}"
    if evaluation is None and save is None:
        message += ". The trace does not say whether the job evaluated or saved in them"
    else:
        message += f", {'an' if evaluation else 'no'} evaluation and {'a' if save else 'no'} save"
    message += "." if evaluation and save else ", so the whole job may need more."
    if trace.gap_after_step:
        message += (
            f" To keep the job fast, the watcher's history paused after step "
            f"{trace.steps_before + trace.gap_after_step:,}. Of the pause, only the tensors that "
            "were live at its end are known."
        )
    if spread is not None:
        message += (
            f" Apart from the first step and any growth, the highest peak of a training step is "
            f"{spread:.0%} above the median."
        )
    return Seen(trace.steps, evaluation, save, spread, bool(evaluation and save), message)


def _training_peaks(steps: Steps) -> np.ndarray:
    """The peaks of the training steps, less any growth, which is another finding."""
    usual = steps.usual[steps.usual > 0]
    floors = np.minimum.accumulate(steps.floors[usual][::-1])[::-1]
    peaks = steps.peaks[usual] - floors + floors[-1:]
    return np.minimum(peaks, steps.peaks[usual].max(initial=0))


def _is_notable(excess_bytes: int, peak_bytes: int) -> bool:
    return excess_bytes >= max(_LEAST_EXCESS_SHARE * peak_bytes, _LEAST_EXCESS_BYTES)
