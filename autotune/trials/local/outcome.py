"""Says how a trial ended."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass

from autotune import configs
from autotune.errors import BadInput
from autotune.model.runs import Status, TrialSpec
from autotune.trials.local.reports import Report

_LOG_CHARACTERS = 20_000
_OUT_OF_MEMORY = re.compile(
    r"CUDA out of memory|OutOfMemoryError|CUDA (driver )?error: out of memory"
    r"|Allocation on device|would exceed allowed memory|CU(BLAS|DNN|SOLVER)_STATUS_ALLOC_FAILED"
    r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|Cuda failure.{0,6}'out of memory'"
)
_UNSUPPORTED = re.compile(
    r"not supported by the autotune allocator|no virtual memory here"
    r"|cannot build the autotune adapter"
    r"|(cudaMallocAsync|PluggableAllocator|autotune) does not (yet )?support"
    r"|expandable_segments:True cannot be shared|pidfd_(open|getfd)"
)
# Torch's expandable segments have no words of their own for a driver without virtual memory.
_DRIVER_REFUSES = re.compile(r"CUDA driver error: (operation not|invalid|unknown|device not ready)")
_EXCEPTION = re.compile(r"^(\[rank\d+\]: *)?[\w.]*(Error|Exception): ")


@dataclass(frozen=True)
class Ending:
    exit_code: int | None  # None if we ended it.
    timed_out: bool
    log: str
    reports: list[Report]  # From every process that imported torch.
    ranks: list[Report]


def classify(spec: TrialSpec, ending: Ending) -> tuple[Status, str]:
    if reason := _override(spec, ending.ranks):
        return "overridden", reason
    errors = [rank.error for rank in ending.ranks if rank.error]
    failed_early = not ending.ranks and any(report.error for report in ending.reports)
    if ending.exit_code or errors or failed_early:  # A pipe or a shell script can hide the code.
        # An error that the job printed and survived is not the cause, so ask the ranks first.
        evidence = "\n".join(errors) or ending.log[-_LOG_CHARACTERS:]
        return failure(spec.config, evidence) or ("crashed", _crash(ending.exit_code, evidence))
    if ending.timed_out:
        return "timeout", (
            f"The job did not finish {spec.steps} steps in {spec.timeout_seconds:.0f} s."
        )
    return _clean_exit(spec, ending)


def failure(config: str, text: str) -> tuple[Status, str] | None:
    """Recognises the failures that are the allocator's doing."""
    patterns: list[tuple[Status, re.Pattern[str]]] = [
        ("unsupported", _UNSUPPORTED),
        ("oom", _OUT_OF_MEMORY),
    ]
    for status, pattern in patterns:
        if lines := [line for line in text.splitlines() if pattern.search(line)]:
            return status, lines[-1].strip()
    if "expandable_segments:True" in config and (match := _DRIVER_REFUSES.search(text)):
        line = text[match.start() :].splitlines()[0]
        return "unsupported", f"There seems to be no virtual memory here: {line}"
    return None


def _clean_exit(spec: TrialSpec, ending: Ending) -> tuple[Status, str]:
    if not ending.reports:
        return "crashed", (
            "The probe reached no process that imports torch. If the command sets PYTHONPATH, move "
            "that to `env:` or keep `$PYTHONPATH` in it. The probe cannot pass `python -I` either, "
            "nor follow a command into a container or to another machine."
        )
    if spec.gpus and not any(rank.device_name for rank in ending.ranks):
        return "crashed", "The job allocated no GPU memory."
    if any(rank.ooms and not rank.step_seconds for rank in ending.ranks):
        last_words = ending.log.strip().rpartition("\n")[2]
        return failure(spec.config, last_words) or ("ok", "")
    return "ok", ""


def _override(spec: TrialSpec, ranks: list[Report]) -> str:
    for rank in ranks:
        if rank.served_by and _canonical(rank.served_by) != _canonical(spec.config):
            return (
                f"The setting was overridden by the job: rank {rank.rank} ran under "
                f"`{rank.served_by}`, not `{spec.config}`. Remove the line that sets "
                "PYTORCH_CUDA_ALLOC_CONF, or make it a `setdefault`."
            )
    return ""


def _canonical(config: str) -> str:
    try:
        return configs.parse(config).text
    except BadInput:
        return config


def _crash(exit_code: int | None, evidence: str) -> str:
    if exit_code is not None and exit_code < 0:
        return f"The command was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})."
    lines = [line.strip() for line in evidence.splitlines() if line.strip()]
    raised = [line for line in lines if _EXCEPTION.match(line) and "ChildFailed" not in line]
    what = f"exited with code {exit_code}" if exit_code else "failed"
    return f"The command {what}: {(raised or lines or ['it printed nothing'])[-1]}"
