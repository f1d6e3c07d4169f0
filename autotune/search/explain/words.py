"""Settings and runs, as the user hears of them."""

from collections.abc import Sequence

from autotune.model.candidate import Candidate
from autotune.model.result import Judged, Purpose
from autotune.outputs.settings import ALLOCATORS

NO_STEP = (
    "No step was seen: the job made no update with a torch optimizer. Call "
    "`autotune.runtime.mark_step()` at the end of each step. If the job only found its earlier "
    "run finished, give it `{trial_dir}` as its output folder."
)

_PURPOSES: dict[Purpose, str] = {
    "record": "Recording the job's memory under {}",
    "rehearse": "Trying the command on the CPU",
    "confirm": "Timing {}",
    "inspect": "Looking for leaks and slow copies",
    "final": "Checking the exported file, which selects {}",
}


def name(config: str) -> str:
    return ALLOCATORS.get(config, f"`{config}`")


def purpose(kind: Purpose, candidates: Sequence[Candidate]) -> str:
    *others, last = (name(candidate.text) for candidate in candidates)
    return _PURPOSES[kind].format(f"{', '.join(others)} and {last} in turn" if others else last)


def speed(judged: Judged) -> str:
    """Words a setting's step time. Empty where it was not timed."""
    if not judged.step_seconds:
        return ""
    text, ratio = f"{judged.step_seconds * 1000:.4g} ms a step", judged.time_ratio
    if ratio and ratio.low < ratio.high:
        spread = (ratio.high - ratio.low) / 2
        text += f", {ratio.estimate - 1:+z.1%} ±{spread:.1%} against the fastest baseline"
    return text
