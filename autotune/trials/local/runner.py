"""Runs one trial on this machine."""

import contextlib
import lzma
import os
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from autotune import commands
from autotune.errors import BadInput
from autotune.files import read_text
from autotune.model.runs import TrialResult, TrialSpec
from autotune.runtime.activate.hook import HOOKED_FILE
from autotune.runtime.probe import source_files
from autotune.trials import machine, secrets
from autotune.trials.local import environment, outcome, trial_output
from autotune.trials.local.control import Control, Rendezvous, stop_step
from autotune.trials.local.neighbours import CardMonitor
from autotune.trials.local.reports import Reports
from autotune.trials.local.supervised import Supervised
from autotune.trials.local.trial_output import TrialOutput
from autotune.trials.protection import methods, refusals
from autotune.trials.protection.plan import remove_scratch
from autotune.trials.protection.protected_command import ProtectedCommand, permissions_of

_POLL_SECONDS = 0.05
_UNHOOKED_POLL_SECONDS = 0.25
_STOP_DELAY_SECONDS = 0.5
_SETTINGS_BYTES = 256 << 10


def run_trial(spec: TrialSpec, folder: Path) -> TrialResult:
    """Runs a trial without Ray, and leaves `log.txt` and any traces in `folder / spec.name`."""
    while (done := execute(spec, os.environ)).to_precopy:
        spec = spec.model_copy(update={"precopied": [*spec.precopied, *done.to_precopy]})
    return done.store(folder)


def execute(
    spec: TrialSpec,
    base_env: Mapping[str, str],
    control: Control | None = None,
    meeting: Rendezvous | None = None,
) -> TrialOutput:
    """Starts the trial once, and returns when none of its processes is left."""
    start, started_at = time.monotonic(), time.time()
    scratch = methods.make_scratch()
    try:
        with machine.nvml_kept_open():
            done = _run(spec, base_env, scratch, control or Control(), meeting)
    finally:
        remove_scratch(scratch)
    result = done.result
    result.node, result.wall_seconds = socket.gethostname(), time.monotonic() - start
    result.processor = machine.processor()
    result.started_at, result.ended_at = started_at, time.time()
    return done


def _run(
    spec: TrialSpec,
    base_env: Mapping[str, str],
    scratch: Path,
    control: Control,
    meeting: Rendezvous | None,
) -> TrialOutput:
    gpus = machine.visible_gpus(base_env) if spec.gpus else []
    monitor = CardMonitor(gpus)
    if busy := monitor.wait(control.end):
        return trial_output.failed(spec, busy)
    argv = environment.command_line(spec, scratch)
    env = environment.for_trial(spec, scratch, base_env, gpus, meeting)
    permissions, since = permissions_of(spec, meeting.peers if meeting else ()), time.time()
    protected = ProtectedCommand(permissions, argv, env, scratch)
    redact = secrets.log_redactor(spec.command, spec.job_env, base_env, _settings(spec))
    reports = Reports(scratch / "probe")
    with contextlib.closing(Supervised(protected.argv, protected.env, scratch)) as job:
        timed_out = _follow(spec, job, protected, reports, monitor, control, redact)
        exit_code = job.exit_code
        if exit_code is None and reports.state().is_done:
            monitor.look_at_standstill(job.pids)
        job.kill()
        protected.keep()
        reports.state()
        everyone, ranks = reports.all(), reports.ranks()
        neighbour = monitor.finish(reports.released_bytes())
        own = {gpu.uuid for gpu in gpus}
        ending = outcome.Ending(
            exit_code,
            timed_out,
            job.output.text(),
            everyone,
            ranks,
            reports.adapter_problem(),
            refusals=protected.refusals(since=reports.last_step_at()),
            others_gpus=[gpu for gpu in machine.installed_gpus() if own and gpu.uuid not in own],
            occupant=monitor.occupant(),
            neighbour=neighbour,
        )
        done = trial_output.summarise(spec, ending, redact)
        done.result.gpu_busy_share = monitor.busy_share(*reports.later_steps())
        done.to_precopy = protected.paths_to_precopy()
        done.result.warnings = list(map(redact, refusals.large_copies(protected.notes)))
        modules = (protected.real_path(name) for report in everyone for name in report.modules)
        cwd = Path(spec.cwd).resolve()
        sources = [path for path in modules if not path.is_relative_to(scratch)]
        sources += commands.shell_scripts(spec.command, cwd)
        done.result.sources = trial_output.digests(
            sources, cwd, since, permissions.writable_paths()
        )
        for rank in ranks:
            if (path := reports.trace_path(rank)).exists():
                done.files[f"trace-{rank.rank}.csv.xz"] = lzma.compress(path.read_bytes(), preset=1)
    return done


def _settings(spec: TrialSpec) -> str:
    """The text of the job's settings files, shell scripts and env files, which may hold secrets."""
    cwd = Path(spec.cwd)
    texts = [*spec.files.values(), *commands.shell_scripts(spec.command, cwd).values()]
    envs = (*cwd.glob("*.env"), *cwd.glob(".env.*"), *(one / ".env" for one in cwd.parents))
    named = commands.settings_files(spec.command, cwd, source_files.SUFFIXES)
    started = commands.in_folders(spec.command, cwd)
    arguments = [at / word[1:] for at, words in started for word in words if word[:1] == "@"]
    for path in filter(os.path.isfile, (*named, *envs, *arguments)):
        with contextlib.suppress(BadInput):
            text = read_text(path, _SETTINGS_BYTES)
            texts.append(text.replace("\n", " ") if path in arguments else text)  # A word a line.
    return "\n".join(texts)


def _follow(
    spec: TrialSpec,
    job: Supervised,
    protected: ProtectedCommand,
    reports: Reports,
    monitor: CardMonitor,
    control: Control,
    redact: Callable[[str], str],
) -> bool:
    """Waits until the job ends or should be ended. Returns whether it was cut short."""
    while job.exit_code is None:
        state = control.state = reports.state()
        monitor.look(job.pids if state.slowest_step else None)
        if lines := job.output.new_lines():
            control.log.append(redact(lines))
        if state.is_done and (spec.nodes == 1 or control.end.is_set()):
            break
        if control.end.is_set() or state.seconds > spec.timeout_seconds:
            return not state.is_done
        if protected.is_stuck(has_stepped=bool(state.fastest_step)):
            return True
        if state.has_seen_enough and spec.nodes == 1:
            reports.ask_to_stop(stop_step([state], _STOP_DELAY_SECONDS))
        if control.stop_step:
            reports.ask_to_stop(control.stop_step)
        if protected.evades_hook(reports.folder):
            break  # Nothing would stop this job before it saves.
        hooked = (reports.folder / HOOKED_FILE).exists()
        next_look = time.monotonic() + (_POLL_SECONDS if hooked else _UNHOOKED_POLL_SECONDS)
        while job.exit_code is None and (left := next_look - time.monotonic()) > 0:
            job.poll(left)
    return False
