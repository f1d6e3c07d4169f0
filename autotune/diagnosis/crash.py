"""Says what an out-of-memory error in a log supports, and what it cannot tell."""

import re

from autotune.diagnosis.failure import finding
from autotune.diagnosis.logs import Crash
from autotune.diagnosis.peaks import REMEDIES
from autotune.diagnosis.records import Brief, Finding
from autotune.runtime.frames import DURING, Frame, phase_of, place
from autotune.runtime.watch import cause
from autotune.units import format_size

_WATCH = "Run the job with `AUTOTUNE_WATCH=DIR`, and then `autotune diagnose DIR`."
_UNKNOWN = (
    "A message shows one moment. It cannot tell which tensors hold the memory, whether they pile "
    f"up from step to step, or how much more the job would have asked for. {_WATCH}"
)
# Errors without figures, as patterns for squeezed text, each with its reason and next step.
_WITHOUT_FIGURES = {
    "morethan1eb": (
        "The request was for more than an exabyte, which is a wrong size and no lack of memory.",
        "Check the shapes at the line that failed.",
    ),
    "defaultcpuallocator|oom[-_]kill|outofmemory:killed": (
        "It was the host's memory that ran out, not the GPU's, and no GPU allocator can help.",
        "Ask for more host memory, or use fewer DataLoader workers.",
    ),
    "allocationondevice": (
        "This is cudaMallocAsync's error, and it came without figures.",
        "Run under `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, whose error has them.",
    ),
    r"cudaerror:outofmemory|error\(2\):outofmemory|alloc_failed|failure2?'outofmemory": (
        "The driver or a library, such as cuBLAS or NCCL, ran out of memory outside torch's "
        "allocator, and gives no figures. At a job's start, that is mostly another process.",
        f"See what else `nvidia-smi` lists on that GPU. If there is nothing: {_WATCH}",
    ),
    "": (
        "The text says that memory ran out, but not how full the card was.",
        f"Give the whole error, which goes on with the GPU's capacity. Or: {_WATCH}",
    ),
}


def explain(crash: Crash, capacity_bytes: int | None) -> Brief:
    """Nothing of the log is repeated but numbers, and the names of source files and functions."""
    stack = [Frame(_shown_path(frame), *frame[1:]) for frame in crash.stack]
    where = f" It failed at {place(stack)}." if stack else ""
    message = crash.message
    if message is None or message.figures is None:
        findings = [_cannot_tell(crash), *_outside_steps(stack)]
        return Brief(f"Memory ran out.{where}", findings, None, None, 0, {}, _UNKNOWN)

    at = message.figures
    summary = cause.describe(at)
    if crash.rank is not None:
        summary = f"Rank {crash.rank}: {summary}"
    if message.private_bytes:
        summary += f" CUDA graphs hold {format_size(message.private_bytes)} of that memory."
    available_bytes, missing_bytes = at.available_bytes, at.missing_bytes
    if capacity_bytes:
        available_bytes, missing_bytes = capacity_bytes, max(at.needed_bytes - capacity_bytes, 0)
        fate = f"miss by {format_size(missing_bytes)}" if missing_bytes else "get past this request"
        summary += f" With {format_size(capacity_bytes)} and no holes, it would {fate}."
    causes = cause.causes(at)
    is_unsure = causes[0].kind == "cannot_tell" and not capacity_bytes
    return Brief(
        summary=summary + where,
        findings=[*map(finding, causes), *_outside_steps(stack)],
        available_bytes=None if is_unsure else available_bytes,
        missing_bytes=None if is_unsure else missing_bytes,
        winnable_bytes=0 if is_unsure else causes[0].winnable_bytes,
        figures={**at._asdict(), "rank": crash.rank, "gpu": message.gpu},
        unknown=_UNKNOWN,
    )


def _cannot_tell(crash: Crash) -> Finding:
    pattern = next(pattern for pattern in _WITHOUT_FIGURES if re.search(pattern, crash.text))
    reason, next_step = _WITHOUT_FIGURES[pattern]
    if crash.message and not pattern:
        reason = f"The message is cut short: it lacks the {', '.join(crash.message.lacks)}."
    return Finding("cannot_tell", reason, next_step)


def _outside_steps(stack: list[Frame]) -> list[Finding]:
    phase = phase_of(stack)
    if not phase:
        return []
    message = f"Going by the traceback, it failed {DURING[phase]} and not in a training step."
    return [Finding("peak_outside_steps", message, REMEDIES[phase], {"phase": phase})]


def _shown_path(frame: Frame) -> str:
    """A job's folders may be named after anything, so only those of libraries are shown."""
    path = frame.path.rpartition("/")[2] if frame.in_job else frame.path
    return re.sub(r"[^\w./-]", "?", path)
