"""Runs one trial on this machine."""

from __future__ import annotations

import contextlib
import lzma
import os
import shutil
import socket
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from autotune.files import write_atomic
from autotune.model.runs import RankResult, TrialResult, TrialSpec
from autotune.trials import secrets
from autotune.trials.local import environment, outcome
from autotune.trials.local.process import Supervised
from autotune.trials.local.reports import Reports

_POLL_SECONDS = 0.05
_UNHOOKED_POLL_SECONDS = 0.25
_TAIL_LINES = 30
_TAIL_CHARACTERS = 4000
_REASON_CHARACTERS = 500


@dataclass
class Finished:
    """A result with its files, by value: the worker and the driver may share no disk."""

    result: TrialResult
    files: dict[str, bytes] = field(default_factory=dict)

    def store(self, folder: Path) -> TrialResult:
        own = folder / self.result.name
        own.mkdir(parents=True, exist_ok=True)
        for stale in own.glob("trace-*.csv.xz"):
            stale.unlink()
        for name, content in self.files.items():
            write_atomic(own / name, content)
        return self.result


def run_trial(spec: TrialSpec, folder: Path) -> TrialResult:
    """Runs it without Ray, and leaves `log.txt` and any traces in `folder / spec.name`."""
    return execute(spec, os.environ).store(folder)


def execute(
    spec: TrialSpec, base_env: Mapping[str, str], cancel: threading.Event | None = None
) -> Finished:
    """`cancel` is given by Ray workers. No process of the trial is left when this returns."""
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        scratch = environment.make_scratch()
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        argv = environment.command_line(spec, scratch)
        env = environment.for_trial(spec, scratch, base_env)
        job = Supervised(argv, spec.cwd, env, scratch, in_worker=cancel is not None)
        stack.callback(job.close)
        reports = Reports(scratch / "probe")
        timed_out = _wait(job, reports, start + spec.timeout_seconds, cancel or threading.Event())
        exit_code = job.exit_code
        job.kill()
        ranks = reports.ranks()
        ending = outcome.Ending(exit_code, timed_out, job.output.text(), reports.all(), ranks)
        finished = _summarise(spec, ending, base_env)
        for rank in ranks:
            if (path := reports.trace_path(rank)).exists():
                trace = lzma.compress(path.read_bytes(), preset=1)
                finished.files[f"trace-{rank.rank}.csv.xz"] = trace
    finished.result.wall_seconds = time.monotonic() - start
    return finished


def _wait(job: Supervised, reports: Reports, deadline: float, cancel: threading.Event) -> bool:
    """Returns whether time ran out."""
    while job.exit_code is None and not reports.complete():
        if time.monotonic() > deadline or cancel.is_set():
            return True
        hooked = reports.hooked()
        if not hooked and job.has_loaded_torch() and not reports.hooked():
            break  # Nothing would stop this job before it saves.
        next_look = time.monotonic() + (_POLL_SECONDS if hooked else _UNHOOKED_POLL_SECONDS)
        while job.exit_code is None and (left := next_look - time.monotonic()) > 0:
            job.poll(left)
    return False


def _summarise(spec: TrialSpec, ending: outcome.Ending, base_env: Mapping[str, str]) -> Finished:
    known = secrets.named_secrets(base_env) | secrets.option_secrets(spec.command)
    hidden = {f"SECRET_{n}": value for n, value in enumerate(known)} | spec.job_env
    status, reason = outcome.classify(spec, ending)
    log = secrets.redact(ending.log, hidden)
    ranks = ending.ranks or (ending.reports[:1] if status == "ok" else [])
    fields = set(RankResult.model_fields)
    result = TrialResult(
        name=spec.name,
        config=spec.config,
        status=status,
        reason=secrets.redact(reason, hidden)[:_REASON_CHARACTERS],
        ranks=[RankResult(**rank.model_dump(include=fields)) for rank in ranks],
        node=socket.gethostname(),
        log_tail="\n".join(log[-_TAIL_CHARACTERS:].splitlines()[-_TAIL_LINES:]),
    )
    return Finished(result, {"log.txt": log.encode()})
