"""The Optuna studies of the runs. A trial is one point, or one setting, in one run.

Replay narrows the space to the settings that could still win, and TPE chooses among those. The
repeats that noise calls for, which no sampler would choose, are added as they end.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import optuna

from autotune.model.candidate import Candidate
from autotune.model.result import BROKEN
from autotune.search.evidence import step_time
from autotune.search.evidence.faults import CAPPED
from autotune.search.evidence.plan import Plan
from autotune.search.evidence.tried_points import Points
from autotune.search.evidence.tried_settings import Settings
from autotune.search.session import Session
from autotune.search.store.studies import Objectives, tell_unusable

_UNSET = "default"
_DRAWS = 24
_OF_SETTINGS: Objectives = {"peak_reserved_bytes": "minimize", "steps_per_second": "maximize"}
_OF_POINTS: Objectives = {"samples_per_second": "maximize", "needed_bytes": "minimize"}


class Studies:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._settings: list[SettingStudy] = []
        self._points: optuna.Study | None = None

    def of_settings(self, settings: Settings) -> SettingStudy:
        """The study of these settings, brought up to date."""
        if not self._settings or self._settings[-1].plan is not settings.plan:
            self._settings.append(SettingStudy(self._session, settings.plan))
        self._settings[-1].note(settings)
        return self._settings[-1]

    def note_points(self, points: Points) -> None:
        study = self._points = self._points or self._session.studies.create("points", _OF_POINTS)
        choices, known = points.job.grid.choices, {t.user_attrs["run"] for t in study.trials}
        for one in points.tried.values():
            for run in (run for run in one.surveys if run.name not in known):
                study.enqueue_trial(dict(one.point), {"run": run.name, "ending": one.ending})
                trial = study.ask()
                for name, values in choices.items():
                    trial.suggest_categorical(name, values)
                if run.ok and one.speed:
                    size = one.need.needed_bytes
                    trial.set_constraint("over_limit", size - (points.limit_bytes or size))
                    study.tell(trial, [one.speed.samples / step_time.timed(run).step_seconds, size])
                else:
                    study.tell(trial, state=optuna.trial.TrialState.FAIL)


class _AmongOptions(optuna.samplers.TPESampler):
    """Draws one knob after another, and only values that still lead to one of `options`."""

    options: list[dict[str, str]]

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Any, trial: Any, param_name: str, param_distribution: Any
    ) -> Any:
        values = {option[param_name]: None for option in self.options}
        draw, draws = super().sample_independent, _DRAWS if len(values) > 1 else 0
        drawn = (draw(study, trial, param_name, param_distribution) for _ in range(draws))
        value = next((each for each in drawn if each in values), next(iter(values)))
        self.options = [option for option in self.options if option[param_name] == value]
        return value


class SettingStudy:
    def __init__(self, session: Session, plan: Plan) -> None:
        self.plan, ran = plan, [one for run in session.runs() for one in run.candidates]
        self._choices: dict[str, list[str]] = {"backend": []}
        for one in dict.fromkeys((*plan.baselines, *plan.screened, *plan.unscreened, *ran)):
            for name, value in _knobs(one).items():
                if value not in (choices := self._choices.setdefault(name, [_UNSET])):
                    choices.append(value)
        self._sampler = _AmongOptions(seed=len(ran), n_startup_trials=len(plan.baselines) + 1)
        self._study = session.studies.create("confirm", _OF_SETTINGS, self._sampler)
        self._chosen: dict[Candidate, optuna.Trial] = {}
        self._noted: set[str] = set()

    def choose(self, options: Sequence[Candidate]) -> Candidate:
        chosen, self._chosen[chosen] = self._ask(options, "sampler")
        return chosen

    def note(self, settings: Settings) -> None:
        for run in (r for r in settings.runs if r.purpose in CAPPED and r.name not in self._noted):
            self._noted.add(run.name)
            for one in run.candidates:
                trial, judged = (
                    self._chosen.pop(one, None) or self._ask([one], "rule")[1],
                    settings.judged[one],
                )
                trial.set_user_attr("run", run.name)
                trial.set_user_attr("status", run.result.status)
                if judged.outcome in BROKEN:
                    tell_unusable(self._study, trial)
                elif run.ok and judged.peak_reserved_bytes:
                    excess = (settings.slowdown(one) or 0) - self.plan.max_slowdown
                    trial.set_constraint("slowdown", excess)
                    size_bytes = judged.peak_reserved_bytes + (judged.peak_spilled_bytes or 0)
                    seconds = judged.step_seconds or step_time.timed(run).step_seconds
                    self._study.tell(trial, [size_bytes, 1 / seconds])
                else:
                    self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
        while self._chosen:  # Their runs were called off.
            self._study.tell(self._chosen.popitem()[1], state=optuna.trial.TrialState.PRUNED)

    def _ask(self, options: Sequence[Candidate], by: str) -> tuple[Candidate, optuna.Trial]:
        listed = [dict.fromkeys(self._choices, _UNSET) | _knobs(one) for one in options]
        self._sampler.options = listed
        trial = self._study.ask()
        backend = trial.suggest_categorical("backend", self._choices["backend"])
        for name in (name for name in self._choices if name.startswith(f"{backend}.")):
            trial.suggest_categorical(name, self._choices[name])
        chosen = options[listed.index(self._sampler.options[0])]
        trial.set_user_attr("config", chosen.text)
        trial.set_user_attr("proposed_by", by)
        return chosen, trial


def _knobs(one: Candidate) -> dict[str, str]:
    backend = one.config.backend
    return {"backend": backend} | {f"{backend}.{k}": v for k, v in one.config.options.items()}
