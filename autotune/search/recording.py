"""Gets the traces that a search replays: by running the job, or from its `trace:`."""

from __future__ import annotations

import shutil
from dataclasses import dataclass

from autotune.configs import DEFAULT, EXPANDABLE, Config
from autotune.errors import BadInput
from autotune.model.candidate import Candidate, Parameters
from autotune.model.journal import Observation
from autotune.model.result import Purpose
from autotune.search import spilling
from autotune.search.propose.orders import Order
from autotune.search.session import Session
from autotune.search.store.folder import TRACES
from autotune.traces import Trace

NO_STEP = (
    "No step was seen: the job made no update with a torch optimizer. Call "
    "`autotune.runtime.mark_step()` at the end of each step."
)

_NO_CUDA = "Does the command use a GPU through torch?"
_INSPECT_STEPS = 12


@dataclass(frozen=True)
class Recorded:
    traces: list[Trace]  # One for each rank, the worst first.
    files: list[str]  # The same, from the run folder.
    torch_version: str | None  # None where nothing says.
    run: Observation | None = None

    @property
    def cut_short(self) -> bool:
        ran_out = any(trace.failed_request_bytes for trace in self.traces)
        return not self.run.ok if self.run else ran_out

    @property
    def needed_bytes(self) -> int:
        """What the job's tensors need at least, with the request that failed."""
        at_failure = (t.live_at_failure_bytes + (t.failed_request_bytes or 0) for t in self.traces)
        return max(self.traces[0].peak_requested_bytes, *(at_failure if self.cut_short else (0,)))


def record(session: Session, parameters: Parameters) -> Recorded:
    """Under torch's default, and while that does not fit, expandable segments and `spill`."""
    runs = session.journal.observations(parameters)
    surveys = (run for run in runs if run.purpose == "survey" and run.ok)
    attempts = sorted(surveys, key=lambda run: run.result.stopped_early)[:1]
    if not attempts:
        attempts = [once(session, "record", Candidate(Config(DEFAULT), parameters))]
        if attempts[0].result.status not in ("ok", "oom"):
            raise session.broken(attempts[0], "The command does not work.")
        frugal = [Config(EXPANDABLE)]
        frugal += [spilling.plainest(session.job.spill)] if session.job.spill else []
        for config in frugal[: session.job.budget.trials - 1]:
            if not any(run.ok for run in attempts):
                attempts.append(once(session, "record", Candidate(config, parameters)))
    for run in reversed(attempts):
        problem = next(filter(None, (rank.trace_problem for rank in run.result.ranks)), None)
        if run.result.status in ("ok", "oom") and not problem and (found := session.traces_of(run)):
            files = [str(trace.path.relative_to(session.folder.path)) for trace in found]
            return Recorded(found, files, found[0].torch_version, run)
    raise session.broken(attempts[-1], f"No trace was recorded. {problem or _NO_CUDA}")


def rehearse(session: Session, has_trace: bool) -> str | None:
    """Runs the command once under the probe, on no GPU. Returns the job's version of torch."""
    run = once(session, "rehearse", Candidate(Config(DEFAULT), session.job.grid.today))
    if not run.ok:
        raise session.broken(run, "The command does not work.")
    steps = max((len(rank.step_seconds) for rank in run.result.ranks), default=0)
    if not (steps or has_trace):
        raise session.broken(run, NO_STEP)
    if not has_trace:
        raise BadInput(
            f"{session.job.path}: the rehearsal passed, with {steps} steps on the CPU. A result "
            "needs memory figures too: remove `gpus: 0` on a machine with a GPU, or add a `trace`."
        )
    if not steps:
        session.warnings.append(NO_STEP)
    return next((rank.torch_version for rank in run.result.ranks), None)


def adopt(session: Session, trace: Trace, torch_version: str | None) -> Recorded:
    kept = session.folder.path / TRACES / trace.path.name
    if not kept.exists():
        kept.parent.mkdir(exist_ok=True)
        shutil.copyfile(trace.path, kept.with_name(".partial")).replace(kept)
    return Recorded([trace], [f"{TRACES}/{kept.name}"], torch_version or trace.stated_torch)


def once(session: Session, purpose: Purpose, candidate: Candidate) -> Observation:
    """The run from the journal, or a new one. One that a neighbour spoilt is made again."""
    steps = min(session.job.steps, _INSPECT_STEPS) if purpose == "inspect" else session.job.steps
    while True:
        for run in session.journal.observations():
            is_spoilt = run.result.failure and run.result.failure.kind == "neighbour"
            if (run.purpose, run.candidate) == (purpose, candidate) and not is_spoilt:
                return run
        session.run_one(Order(purpose, (candidate,), steps))
