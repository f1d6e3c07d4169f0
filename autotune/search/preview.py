"""What a search would do, and what that would cost. It starts nothing and writes nothing."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel

from autotune import configs, replay, traces
from autotune.jobfile import Job
from autotune.model import points
from autotune.outputs import mlflow as tracking
from autotune.search import loop
from autotune.search.store import resuming
from autotune.trials import machine
from autotune.trials.secrets import shown


class Preview(BaseModel):
    mode: loop.Mode
    evidence: str
    command: str | None
    steps: int
    max_steps: int
    gpus: int
    space_size: int
    backends: list[str]
    max_replays: int
    max_runs: int
    max_seconds: float
    screening_seconds: float | None  # Estimates, where the job has a trace to make them from.
    stepping_seconds: float | None
    run_folder: str
    tracking_uri: str
    points: list[dict[str, str | int | float]] = []  # Today's first. Empty without `parameters`.
    samples_per_step: list[float] = []  # At each of them.
    points_skipped: int = 0
    files: dict[str, list[str]] = {}  # The keys that are set in each settings file.
    lacks_gpu: bool = False  # The plan needs one, and neither this machine nor a cluster offers it.

    def lines(self) -> Iterator[str]:
        yield f"Command:  {self.command or 'none'}"
        for name, keys in self.files.items():
            yield f"File:     {name}: {', '.join(keys)}"
        if self.max_replays:
            screening = f", about {self.screening_seconds:.0f} s" if self.screening_seconds else ""
            yield f"Space:    {self.space_size} combinations of {', '.join(self.backends)}"
            yield f"Replays:  at most {self.max_replays}{screening}"
        yield f"Runs:     {self._runs()}"
        if self.lacks_gpu:
            yield "GPU:      none here, so search elsewhere or use --ray-address"
        timed = "replay" if self.mode == "predict" else "confirming run"
        yield f"Time:     no {timed} starts after {self.max_seconds / 60:g} min"
        yield f"Result:   {self.evidence}, in {self.run_folder}"
        yield f"MLflow:   {self.tracking_uri}"
        if self.points:
            skipped = f", and {self.points_skipped} skipped for a remainder or a zero"
            skipped = skipped if self.points_skipped else ""
            yield f"Points:   {len(self.points)}, today's first{skipped}"
        for point, samples in zip(self.points, self.samples_per_step, strict=True):
            label = points.label(tuple((name, str(value)) for name, value in point.items()))
            change = ", which changes the training" if samples != self.samples_per_step[0] else ""
            yield f"  {label}: {samples:,.15g} samples a step{change}"

    def _runs(self) -> str:
        if self.mode == "predict":
            return "none: memory is predicted from the trace"
        if self.points:
            where = f"{self.gpus} GPU(s) each" if self.gpus else "the CPU"
            then = ", then allocators for the best" if self.gpus else ""
            return (
                f"at most {self.max_runs}, of {self.steps} steps on {where}: today's point, then "
                f"the most promising{then}. Checks may last two epochs, if those are short"
            )
        if self.mode == "rehearse":
            return f"one rehearsal of {self.steps} steps, on no GPU"
        minutes = (self.stepping_seconds or 0) / 60
        stepping = f", at most {minutes:.1f} min plus start-ups" if minutes else ""
        return (
            f"at most {self.max_runs} and often 5, of {self.steps} to {self.max_steps} steps on "
            f"{self.gpus} GPU(s) each{stepping}: record, confirm, final"
        )


def preview(job: Job, out: Path | None, ray_address: str | None, uri: str | None) -> Preview:
    """Plans a search. A job without a trace is planned for a GPU, even if there is none here."""
    loop.check_command(job)
    mode = loop.mode_of(job, bool(ray_address) or job.trace is None)
    trace = loop.check(job, mode) or (traces.load(job.trace) if job.trace else None)
    folder = resuming.folder_of(job, out).path
    grid = job.grid.samples if job.parameters else {}
    is_measured = mode == "measure" or (mode == "rehearse" and bool(grid))
    runs = job.budget.trials if is_measured else {"rehearse": 1, "predict": 0}[mode]
    replays = min(job.budget.replays, job.space.size + 2) if job.gpus or not grid else 0
    screening_seconds = stepping_seconds = None
    if trace:
        each = replay.replay(trace, configs.parse("backend:vmm")).replay_seconds
        screening_seconds = math.ceil(each * replays / len(os.sched_getaffinity(0)))
    if trace and trace.steps and mode == "measure":
        steps = job.steps + job.step_limit * (runs - 1)
        later = trace.step_seconds[trace.steps // 2 :]
        stepping_seconds = steps * sum(later) / len(later)
    return Preview(
        mode=mode,
        evidence="measured" if is_measured else "predicted",
        command=shown(job.command_line, job.env),
        steps=job.steps,
        max_steps=job.step_limit,
        gpus=job.gpus,
        space_size=job.space.size,
        backends=list(dict.fromkeys(branch.backend for branch in job.space.branches)),
        max_replays=replays,
        max_runs=runs,
        max_seconds=job.budget.time,
        screening_seconds=screening_seconds,
        stepping_seconds=stepping_seconds,
        run_folder=str(folder),
        tracking_uri=tracking.without_password(loop.tracking_uri_of(out, uri)),
        points=[points.typed(point) for point in grid],
        samples_per_step=list(grid.values()),
        points_skipped=job.grid.skipped,
        files={name: list(entries) for name, entries in job.files.items()},
        lacks_gpu=mode == "measure" and not (ray_address or machine.local_gpus()),
    )
