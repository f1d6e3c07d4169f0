"""Says which runs to make next: the first, those of the points, and those of the pick's setting."""

import math

from autotune.configs import DEFAULT, EXPANDABLE, Config
from autotune.errors import BadInput
from autotune.model.candidate import Candidate
from autotune.outputs import export
from autotune.search import spilling
from autotune.search.decide.best_point import pick
from autotune.search.evidence.tried_points import Points
from autotune.search.evidence.tried_settings import Settings
from autotune.search.explain.applying import exported_variables
from autotune.search.explain.words import NO_STEP
from autotune.search.findings import FEWEST_TRIALS, Finding, Findings
from autotune.search.propose.orders import Batches, Order
from autotune.search.propose.point_runs import PointRuns
from autotune.search.propose.setting_runs import SettingRuns
from autotune.search.propose.study import Studies

_FINAL_STEPS_FACTOR = 1.5
_INSPECT_STEPS = 12


class NextRuns:
    """Each call gives the batches of runs to make at once, or none when the answer is in."""

    def __init__(self, findings: Findings, rehearses: bool) -> None:
        self._findings, self._session, self._job = findings, findings.session, findings.job
        self._rehearses = rehearses
        self._studies = Studies(self._session)
        self._point_runs = PointRuns(self._job, lambda: self._session.slots)

    def __call__(self) -> Batches:
        findings, today = self._findings, self._job.grid.today
        if findings.has_points:
            return self._of_points()
        if self._rehearses or findings.trace:
            return self._rehearsal() if self._rehearses else []
        return self._recording() or self._of_settings(findings.at(today), 0)

    def _of_points(self) -> Batches:
        findings, session = self._findings, self._session
        points = findings.points()
        self._studies.note_points(points)
        self._refuse_a_broken_job(points)
        if batches := self._point_runs.choosing(points, session.runs_left()):
            return batches
        if not (chosen := pick(points)):
            if not any(tried.ending in ("ok", "oom") for tried in points.tried.values()):
                what = "No point works: each one failed, or gave a loss that is not finite."
                raise session.broken(points.today.surveys[0], what)
            return []
        checks = self._point_runs.checking(points, chosen, session.runs_left())
        if self._job.gpus:
            finding = findings.of(chosen)
            if chosen.on_demand and finding.settings:
                return self._final(finding, finding.settings) or checks
            if batches := self._of_settings(finding, len(checks)):
                return batches
            if findings.gives_up(chosen, finding):
                return self._of_points()
        return checks

    def _refuse_a_broken_job(self, points: Points) -> None:
        """Raises if a parameter did not take effect, or if today's first run failed."""
        session = self._session
        if wrong := points.contradiction():
            session.withdraw(session.runs())  # They would contradict a repaired job too.
            raise BadInput(f"{self._job.path}: {wrong}")
        if self._job.grid.today not in points.tried:
            return
        run = points.today.surveys[0]
        if not (run.ok or run.ran_out):
            raise session.broken(run, "The command does not work with today's values.")
        if run.ok and points.today.ending == "failed":
            raise session.broken(run, points.today.reason if run.steps_done else NO_STEP)

    def _rehearsal(self) -> Batches:
        """Orders one run of the command on no GPU, and raises if it shows a fault."""
        session, job = self._session, self._job
        if not session.runs():
            return [[Order("rehearse", (Candidate(Config(DEFAULT), job.grid.today),), job.steps)]]
        if not (run := session.runs()[0]).ok:
            raise session.broken(run, "The command does not work.")
        if not (run.steps_done or job.trace):
            raise session.broken(run, NO_STEP)
        if not job.trace:
            raise BadInput(
                f"{job.path}: the rehearsal passed, with {run.steps_done} steps on the CPU. A "
                "result needs memory figures too: remove `gpus: 0` on a machine with a GPU, or add "
                "a `trace`."
            )
        if not run.steps_done:
            session.warnings.append(f"{NO_STEP} Or it failed behind a pipe: see {run.log}.")
        return []

    def _recording(self) -> Batches:
        """Orders a recording: under torch's default, then expandable segments, then `spill`."""
        job, made = self._job, [run for run in self._session.runs() if run.purpose == "record"]
        if made and not (made[0].ok or made[0].ran_out):
            raise self._session.broken(made[0], "The command does not work.")
        configs = [Config(DEFAULT), Config(EXPANDABLE)]
        if job.spill:
            configs.append(spilling.plainest(job.spill))
        left = [] if any(run.ok for run in made) else configs[len(made) : job.budget.trials]
        return [[Order("record", (Candidate(config),), job.steps)] for config in left[:1]]

    def _of_settings(self, finding: Finding, held_back: int) -> Batches:
        """Orders runs of allocator settings, and holds one back for the winner's final run."""
        settings, winner = finding.settings, finding.decision.winner
        if not settings or (settings.plan.is_new_point and not winner):
            return []
        study, session = self._studies.of_settings(settings), self._session
        left = session.runs_left() - 1 - held_back
        known = settings if settings.plan.is_new_point else Settings(settings.plan, settings.runs)
        batches = (
            self._inspection(finding, settings)
            or SettingRuns(known, left, study.choose, lambda: session.slots).next_batches()
            or self._final(finding, settings)
        )
        outcomes = {judged.outcome for judged in settings.judged.values()}
        if not (batches or winner or "oom" in outcomes):
            last = ([run for run in settings.runs if not run.ok] or settings.runs)[-1]
            reason = f" {settings.judged[last.candidate].reason}" if last.ok else ""
            raise session.broken(last, f"The job failed under every setting.{reason}")
        return batches

    def _inspection(self, finding: Finding, settings: Settings) -> Batches:
        """Orders a short run that looks for leaks and pageable copies, on a sign of either."""
        run, recorded = finding.recorded.run, finding.recorded.traces[0]
        grows = any(found.kind == "growth" for found in finding.diagnosis.findings)
        has_sign = grows or settings.plan.variants or recorded.streams > 1
        is_next = all(one.purpose in ("record", "survey", "repeat") for one in settings.runs)
        has_room = self._session.runs_left() >= FEWEST_TRIALS and finding.decision.winner
        if not (run and run.ok and has_sign and is_next and has_room):
            return []
        return [[Order("inspect", (run.candidate,), min(self._job.steps, _INSPECT_STEPS))]]

    def _final(self, finding: Finding, settings: Settings) -> Batches:
        """Orders the winner's final run, and then a baseline's if the loss is in doubt."""
        job, session, winner = self._job, self._session, finding.decision.winner
        if winner is None or len(session.journal.observations()) >= job.budget.trials:
            return []
        variables = exported_variables(session.todays_setting, finding.decision)
        script = export.render(variables, "shell", dict(winner.parameters))
        if not any(run.ok and run.exported_script == script for run in settings.runs):
            steps = min(math.ceil(job.steps * _FINAL_STEPS_FACTOR), job.step_limit)
            if self._findings.has_points:
                steps = max(steps, self._findings.points().steps_of_a_check(winner.parameters))
            return [[Order("final", (winner,), steps, exported_script=script)]]
        if winner not in settings.faults.suspects or not settings.references:
            return []
        alone = (settings.references[0],)
        if any(run.candidates == alone for run in settings.timed):
            return []
        why = "Running a baseline again, to see how much the job's own loss varies"
        return [[Order("confirm", alone, job.steps, why)]]
