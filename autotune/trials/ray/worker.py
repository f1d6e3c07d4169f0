"""The code that runs on Ray's nodes."""

from __future__ import annotations

import os
import threading

import autotune
from autotune.model.runs import TrialSpec
from autotune.trials import machine
from autotune.trials.local import environment, runner


def describe_node() -> tuple[str, str]:
    """Our version here, and the model of the GPUs."""
    names = sorted({gpu.name for gpu in machine.installed_gpus()})
    return autotune.__version__, " + ".join(names)


class Worker:
    """An actor that holds its GPUs from one trial to the next. `stop` needs a second thread."""

    def __init__(self, driver_env: dict[str, str] | None) -> None:
        """An embedded Ray passes the environment as the user had it. It never leaves the host."""
        self._driver_env = driver_env
        self._cancel = threading.Event()
        self._busy = threading.Lock()

    def run(self, spec: TrialSpec) -> runner.Finished:
        env = environment.without_ray() if self._driver_env is None else dict(self._driver_env)
        if spec.gpus and environment.VISIBLE_DEVICES in os.environ:
            env[environment.VISIBLE_DEVICES] = os.environ[environment.VISIBLE_DEVICES]
        with self._busy:
            return runner.execute(spec, env, self._cancel)

    def stop(self) -> None:
        """Returns when the running trial's processes are gone."""
        self._cancel.set()
        with self._busy:
            pass
