"""The Optuna studies. They live in memory, and are saved in the run folder for people to open."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from autotune.files import write_atomic

_PENALTY = 1e18


def create(name: str, metrics: list[str], sampler: optuna.samplers.BaseSampler) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        study_name=name, directions=["minimize"] * len(metrics), sampler=sampler
    )
    study.set_user_attr("objectives", metrics)
    return study


def tell_unusable(study: optuna.Study, trial: optuna.Trial) -> None:
    """A penalty steers TPE away. It would keep coming back to a trial told as failed."""
    trial.set_constraint("usable", _PENALTY)
    study.tell(trial, [_PENALTY] * len(study.directions))


def save(studies: Iterable[optuna.Study], path: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        journal = Path(scratch, path.name)
        storage = JournalStorage(JournalFileBackend(str(journal)))
        for study in studies:
            copy = optuna.create_study(
                storage=storage, study_name=study.study_name, directions=study.directions
            )
            copy.set_user_attr("objectives", study.user_attrs["objectives"])
            copy.add_trials(study.get_trials(deepcopy=False))
        write_atomic(path, journal.read_bytes())
