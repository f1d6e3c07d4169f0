"""The second Optuna study: runs of the job, one round after another, until the answer is in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

import optuna

from autotune.model.runs import TrialResult
from autotune.search import schedule, studies
from autotune.search.standing import Plan, Standing, peak_bytes
from autotune.search.timing import timed_steps

Runner = Callable[[list[list[str]]], Iterable[TrialResult]]


class Confirming:
    def __init__(self, plan: Plan, earlier: Sequence[TrialResult] = ()) -> None:
        self._plan = plan
        self._timed: list[TrialResult] = []
        self.others: list[TrialResult] = []
        on_fronts = (entry.config for front in plan.fronts for entry in front)
        planned = (*plan.baselines, *on_fronts, *plan.unscreened, *plan.variants)
        self._choices = list(dict.fromkeys((*planned, *(result.config for result in earlier))))
        # Noise calls for repeats that no sampler would choose, so the schedule queues every trial.
        sampler = optuna.samplers.RandomSampler(seed=0)
        self.study = studies.create("confirm", ["peak_reserved_bytes", "step_seconds"], sampler)
        for result in earlier:
            self._tell(self._ask(result.config), result)

    def standing(self) -> Standing:
        return Standing(self._plan, self._timed, self.others)

    def run(
        self, runner: Runner, runs_left: Callable[[], int], slots: Callable[[], int]
    ) -> Standing:
        """`slots` is asked only once there is something to run, since it may start a cluster."""
        while schedule.next_batches(standing := self.standing(), left := runs_left()):
            batches = schedule.next_batches(standing, left, slots())
            asked = [self._ask(config) for batch in batches for config in batch]
            for result in runner(batches):
                trial = next(t for t in asked if t.params["config"] == result.config)
                asked.remove(trial)
                self._tell(trial, result)
        return standing

    def _ask(self, config: str) -> optuna.Trial:
        self.study.enqueue_trial({"config": config})
        trial = self.study.ask()
        trial.suggest_categorical("config", self._choices)
        return trial

    def _tell(self, trial: optuna.Trial, result: TrialResult) -> None:
        self._timed.append(result)
        trial.set_user_attr("run", result.name)
        trial.set_user_attr("status", result.status)
        if result.status == "ok":
            self.study.tell(trial, [peak_bytes(result)[1], fmean(timed_steps(result))])
        else:
            self.study.tell(trial, state=optuna.trial.TrialState.FAIL)
