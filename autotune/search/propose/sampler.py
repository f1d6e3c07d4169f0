"""The Optuna study of the runs on the GPU. A trial is one setting in one run.

Replay narrows the space to the settings that could still win, and TPE chooses among those. The
schedule adds the repeats that noise calls for, which no sampler would choose.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import optuna

from autotune.model.candidate import Candidate
from autotune.model.journal import Observation
from autotune.search.judge import blocks
from autotune.search.judge.faults import CAPPED
from autotune.search.judge.plan import Plan
from autotune.search.judge.rule import BROKEN
from autotune.search.judge.standing import Standing
from autotune.search.propose.orders import Batches
from autotune.search.store.studies import Objectives, Studies, tell_unusable

_UNSET = "default"
_DRAWS = 24
_OBJECTIVES: Objectives = {"peak_reserved_bytes": "minimize", "steps_per_second": "maximize"}


class _AmongOptions(optuna.samplers.TPESampler):
    """Draws one knob after another, and only values that still lead to one of `options`."""

    options: list[dict[str, str]]

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Any, trial: Any, param_name: str, param_distribution: Any
    ) -> Any:
        values = list(dict.fromkeys(option[param_name] for option in self.options))
        value = values[0]
        for _ in range(_DRAWS if len(values) > 1 else 0):
            drawn = super().sample_independent(study, trial, param_name, param_distribution)
            if drawn in values:
                value = drawn
                break
        self.options = [option for option in self.options if option[param_name] == value]
        return value


class GpuStudy:
    def __init__(self, studies: Studies, plan: Plan, earlier: Sequence[Observation]) -> None:
        ran = (one for run in earlier for one in run.candidates)
        self._choices: dict[str, list[str]] = {"backend": []}
        for one in dict.fromkeys((*plan.baselines, *plan.screened, *plan.unscreened, *ran)):
            named = {f"{one.config.backend}.{k}": v for k, v in one.config.options.items()}
            for name, value in {"backend": one.config.backend, **named}.items():
                if value not in (choices := self._choices.setdefault(name, [_UNSET])):
                    choices.append(value)
        self._sampler = _AmongOptions(seed=len(earlier), n_startup_trials=len(plan.baselines) + 1)
        self._study = studies.create("confirm", _OBJECTIVES, self._sampler)
        self._asked: list[tuple[Candidate, optuna.Trial]] = []
        standing = Standing(plan, earlier)
        for run in earlier:
            if run.purpose in CAPPED:
                self._asked = [self._ask([one], "journal") for one in run.candidates]
                self.tell(run, standing)

    def propose(self, options: Sequence[Candidate]) -> Candidate:
        self._asked.append(self._ask(options, "sampler"))
        return self._asked[-1][0]

    def start(self, batches: Batches) -> None:
        """Opens a trial for each setting that the sampler did not propose."""
        wanted = [one for batch in batches for order in batch for one in order.candidates]
        for proposed, _ in self._asked:
            wanted.remove(proposed)
        self._asked += [self._ask([one], "rule") for one in wanted]

    def tell(self, run: Observation, standing: Standing) -> None:
        for candidate in run.candidates:
            asked = next(pair for pair in self._asked if pair[0] == candidate)
            self._asked.remove(asked)
            trial, judged = asked[1], standing.judged[candidate]
            trial.set_user_attr("run", run.name)
            trial.set_user_attr("status", run.result.status)
            seconds = run.ok and (judged.step_seconds or blocks.mean_seconds(run, candidate))
            if judged.outcome in BROKEN:
                tell_unusable(self._study, trial)
            elif seconds and judged.peak_reserved_bytes:
                excess = (standing.slowdown(candidate) or 0) - standing.plan.max_slowdown
                trial.set_constraint("slowdown", excess)
                trial.set_user_attr("memory", judged.evidence)
                size_bytes = judged.peak_reserved_bytes + (judged.peak_spilled_bytes or 0)
                self._study.tell(trial, [size_bytes, 1 / seconds])
            else:
                self._study.tell(trial, state=optuna.trial.TrialState.FAIL)

    def abandon(self) -> None:
        """Ends the trials whose runs were called off."""
        for _, trial in self._asked:
            self._study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        self._asked = []

    def _ask(self, options: Sequence[Candidate], by: str) -> tuple[Candidate, optuna.Trial]:
        points = [self._point(one) for one in options]
        self._sampler.options = points
        trial = self._study.ask()
        backend = trial.suggest_categorical("backend", self._choices["backend"])
        for name, choices in self._choices.items():
            if name.startswith(f"{backend}."):
                trial.suggest_categorical(name, choices)
        chosen = options[points.index(self._sampler.options[0])]
        trial.set_user_attr("config", chosen.text)
        trial.set_user_attr("proposed_by", by)
        return chosen, trial

    def _point(self, candidate: Candidate) -> dict[str, str]:
        backend = candidate.config.backend
        named = {f"{backend}.{knob}": value for knob, value in candidate.config.options.items()}
        return dict.fromkeys(self._choices, _UNSET) | {"backend": backend} | named
