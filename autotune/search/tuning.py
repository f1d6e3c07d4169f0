"""Finds the allocator setting for one point of the job: screen, confirm, check the export."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from autotune.configs import Config
from autotune.diagnosis import Diagnosis, diagnose
from autotune.model.candidate import Parameters
from autotune.model.journal import Observation
from autotune.outputs import export
from autotune.search import planning, recording
from autotune.search.explain.applying import exported_variables
from autotune.search.judge import prediction
from autotune.search.judge.plan import Plan
from autotune.search.judge.rule import OPEN, Decision
from autotune.search.judge.standing import Standing
from autotune.search.propose import finalists
from autotune.search.propose.orders import Batches, Order
from autotune.search.propose.sampler import GpuStudy
from autotune.search.propose.schedule import Schedule
from autotune.search.recording import Recorded
from autotune.search.session import Session

FEWEST_TRIALS = 5  # A recording, a round of three runs, and the final run.
FINAL_STEPS_FACTOR = 1.5

_URGENT = ("card_full", "growth", "pending_frees")


@dataclass
class Finding:
    recorded: Recorded
    screen: planning.Screen
    diagnosis: Diagnosis
    decision: Decision
    standing: Standing | None = None  # None where replay alone decided.
    warnings: list[str] = field(default_factory=list)


def predict(
    session: Session,
    recorded: Recorded,
    parameters: Parameters = (),
    incumbent: Config | None = None,
) -> Finding:
    diagnosis = diagnose(recorded.traces[0], None, session.job.memory_limit)
    for finding in diagnosis.findings:
        if finding.kind in _URGENT:
            session.say(finding.message)
    screen = planning.screen(session, recorded, parameters, incumbent or session.present.config)
    runs = session.journal.observations(parameters)
    failed = [run.candidate for run in runs if run.ran_out and not run.in_turn]
    return Finding(recorded, screen, diagnosis, prediction.decide(screen.plan, failed))


def tune(session: Session, parameters: Parameters = (), incumbent: Config | None = None) -> Finding:
    """On the GPU. It sees only the runs of this point, and takes up those that the journal has.

    `incumbent` needs no proof of its speed. By default that is the user's present setting.
    """
    recorded = recording.record(session, parameters)
    found = predict(session, recorded, parameters, incumbent)
    plan = found.screen.plan
    if session.job.budget.trials < FEWEST_TRIALS:
        found.warnings.append(f"Confirming on the GPU needs `budget.trials` of {FEWEST_TRIALS}.")
        return found
    _inspect(session, found, parameters)
    standing = _confirm(session, plan, parameters)
    if plan.spill_bytes and standing.catches_ooms:  # Only now seen, so start over without `spill`.
        return tune(session, parameters, incumbent)
    if standing.references and not standing.sizes_itself:
        waiting = finalists.replayed(standing, standing.sizes(*OPEN), ())
        standing = Standing(plan, standing.runs, waiting[:1])
    decision = standing.decide()
    has_run = any(run.purpose in ("confirm", "final") for run in standing.runs)
    if not has_run and found.decision.winner and session.runs_left() <= 1:
        found.warnings.append("The budget ran out before any timed run. Run again to go on.")
        return found
    if decision.winner is None:
        _check_cause(session, standing)
    elif not _final_run(session, standing, decision):
        if any(run.purpose == "final" and run.ran_out for run in standing.runs):
            decision = replace(decision, winner=None)  # What is left needs still more memory.
        found.warnings.append(
            "The budget left no run for a check of the exported file. Raise `budget.trials` and "
            "run again."
        )
    return replace(found, decision=decision, standing=standing)


def _confirm(session: Session, plan: Plan, parameters: Parameters) -> Standing:
    """Runs until a winner has also passed its final run, or the budget is spent."""

    def now() -> Standing:
        return Standing(plan, session.journal.observations(parameters))

    def heard(run: Observation) -> None:
        study.tell(run, now())

    study = GpuStudy(session.studies, plan, session.journal.observations(parameters))
    while True:
        standing = now()
        if plan.spill_bytes and standing.catches_ooms:
            return standing
        left = session.runs_left() - 1  # One is held back for the final run.
        batches = Schedule(standing, left, study.propose, lambda: session.slots).next_batches()
        if not (batches := batches or _checks(session, standing)):
            return standing
        study.start(batches)
        try:
            session.run(batches, heard=heard)
        finally:
            study.abandon()


def _checks(session: Session, standing: Standing) -> Batches:
    """The winner's final run, even if time is up. Then a baseline, if its loss is in doubt."""
    job, decision = session.job, standing.decide()
    if decision.winner is None or len(session.journal.observations()) >= job.budget.trials:
        return []
    if not _final_run(session, standing, decision):
        if not (standing.timed or session.runs_left()):
            return []
        steps = min(math.ceil(job.steps * FINAL_STEPS_FACTOR), job.step_limit)
        return [
            [Order("final", (decision.winner,), steps, exported_script=_script(session, decision))]
        ]
    if decision.winner in standing.faults.suspects:
        for baseline in standing.references[:1]:
            if not any(run.candidates == (baseline,) for run in standing.timed):
                why = "Running a baseline again, to see how much the job's own loss varies"
                return [[Order("confirm", (baseline,), job.steps, why)]]
    return []


def _script(session: Session, decision: Decision) -> str:
    assert decision.winner is not None
    variables = exported_variables(session.present, decision)
    return export.render(variables, "shell", dict(decision.winner.parameters))


def _final_run(session: Session, standing: Standing, decision: Decision) -> bool:
    """Comments and the order of lines change nothing, so an earlier release's run counts too."""
    wanted = _statements(_script(session, decision))
    scripts = (run.exported_script for run in standing.runs if run.ok)
    return any(script and _statements(script) == wanted for script in scripts)


def _statements(script: str) -> set[str]:
    return {line for line in script.splitlines() if line and not line.startswith("#")}


def _check_cause(session: Session, standing: Standing) -> None:
    """Nothing fits, unless the cause is something other than memory."""
    if any(judged.outcome == "oom" for judged in standing.judged.values()):
        return
    failed = [run for run in standing.runs if not run.ok]
    last = (failed or standing.runs)[-1]
    reason = "" if failed else f" {standing.judged[last.candidate].reason}"
    raise session.broken(last, f"The job failed under every setting.{reason}")


def _inspect(session: Session, found: Finding, parameters: Parameters) -> None:
    """One short run looks for leaks and pageable copies, where there is a sign of either.

    One that the journal has already is always used.
    """
    run, plan = found.recorded.run, found.screen.plan
    grows = any(finding.kind == "growth" for finding in found.diagnosis.findings)
    copies = plan.variants or found.recorded.traces[0].streams > 1
    is_done = any(run.purpose == "inspect" for run in session.journal.observations(parameters))
    has_room = session.runs_left() >= FEWEST_TRIALS and found.decision.winner
    if not (run and run.ok and (is_done or ((grows or copies) and has_room))):
        return
    inspected = recording.once(session, "inspect", run.candidate)
    worst = max(inspected.result.ranks, key=lambda rank: rank.peak_requested_bytes, default=None)
    if not inspected.ok:
        found.warnings.append(f"The look for leaks and copies failed. {inspected.result.reason}")
    elif worst and worst.inspection:
        seen = worst.inspection.model_dump()
        found.diagnosis = diagnose(found.recorded.traces[0], seen, session.job.memory_limit)
        found.warnings += filter(None, [worst.inspection.unseen])
