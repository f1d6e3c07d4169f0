"""Which points to run next: the sampler explores, and the decision asks for repeats."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import optuna

from autotune.model.candidate import Parameters
from autotune.search.points import decision
from autotune.search.points.evidence import Evidence, Sighting
from autotune.search.points.sampler import PointSampler

OBJECTIVES: dict[str, Literal["minimize", "maximize"]] = {
    "samples_per_second": "maximize",
    "needed_bytes": "minimize",
}

_HOPELESS = 1.5  # A point whose best step takes this many times the leader's is not run to its end.


class Proposer:
    """Its proposals depend on the evidence alone. The study is their record."""

    def __init__(self, sampler: PointSampler, study: optuna.Study) -> None:
        self._sampler, self._study = sampler, study
        self._asked: dict[Parameters, optuna.Trial] = {}
        self._told = 0

    def propose(
        self, evidence: Evidence, slots: Callable[[], int], runs_left: int
    ) -> list[Parameters]:
        """Points to run at the same time, or none when the answer is in.

        `slots` may start a cluster, so it is asked only when there is something to run.
        """
        self.tell(evidence)
        self._sampler.evidence = evidence
        today = evidence.tried.get(evidence.grid.today)
        chosen = decision.pick(evidence)
        if today is None or (today.may_pass and runs_left > 0):  # A broken command costs one run.
            self._ask(evidence.grid.today)
        elif chosen and not chosen.is_whole and runs_left > 0:
            self._ask(chosen.point)
        while today and not today.may_pass and len(self._asked) < runs_left:
            waiting = [point for point in decision.repeats(evidence) if point not in self._asked]
            explores = self._sampler.promising(self._study)
            if not (explores or waiting) or len(self._asked) >= slots():
                break
            self._ask(None if explores else waiting[0])
        return list(self._asked)

    def _ask(self, point: Parameters | None) -> None:
        if point:
            self._study.enqueue_trial(self._sampler.params(point))
        trial = self._study.ask(self._sampler.space)
        self._asked[self._sampler.point_of(trial.params)] = trial

    def tell(self, evidence: Evidence) -> None:
        """Gives the study the runs that it lacks, those from before a resume too."""
        for run in evidence.sightings[self._told :]:
            if run.point not in self._asked:
                self._ask(run.point)
            self._tell(self._asked.pop(run.point), run, evidence)
        self._told = len(evidence.sightings)
        while self._asked:
            self._study.tell(self._asked.popitem()[1], state=optuna.trial.TrialState.FAIL)

    def _tell(self, trial: optuna.Trial, run: Sighting, evidence: Evidence) -> None:
        trial.set_user_attr("ending", run.ending)
        if run.ending != "ok" or not run.step_seconds:
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
            return
        needed_bytes = (run.peak_bytes or 0) + run.headroom_bytes
        trial.set_constraint("over_limit", needed_bytes - (evidence.limit_bytes or needed_bytes))
        self._study.tell(trial, [evidence.grid.samples[run.point] / run.step_seconds, needed_bytes])


def give_up_step_seconds(evidence: Evidence, point: Parameters) -> float | None:
    """Today's point and repeats run to their end, since their speed is reported."""
    if not evidence.fitting or point in evidence.tried or point == evidence.grid.today:
        return None
    return _HOPELESS * evidence.grid.samples[point] / evidence.fitting[0].rate
