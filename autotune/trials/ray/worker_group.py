"""Drives the Ray workers that run one trial together, one on each of its nodes."""

import contextlib
from pathlib import Path
from typing import Any

import ray

from autotune.errors import JobBroken
from autotune.model.runs import Progress, TrialSpec
from autotune.trials.local.control import State, stop_step
from autotune.trials.local.trial_output import TrialOutput, merged
from autotune.trials.ray.worker import Worker
from autotune.trials.secrets import redact

_STOP_SECONDS = 10.0
_STOP_DELAY_SECONDS = 2.0  # From a look at the ranks until they hear of a stop.
_LOOK_SECONDS = 0.2


class WorkerDied(Exception):
    """A worker or its node is gone, so the trial must start again elsewhere."""


class WorkerGroup:
    def __init__(self, nodes: int, gpus: int, selector: dict[str, str], *for_worker: Any) -> None:
        options: list[dict[str, Any]] = [{"label_selector": selector}]
        self._placement = None
        if nodes > 1:  # All at once or none, or two searches could each hold half.
            bundles = [{"CPU": 1, "GPU": gpus} if gpus else {"CPU": 1}] * nodes
            self._placement = ray.util.placement_group(
                bundles, "STRICT_SPREAD", bundle_label_selector=[selector] * nodes
            )
            place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
            options = [{"scheduling_strategy": place(self._placement, n)} for n in range(nodes)]
        actor = ray.remote(num_cpus=1, num_gpus=gpus, max_concurrency=3)(Worker)
        self._workers = [actor.options(**each).remote(*for_worker) for each in options]
        self._attempt = 0
        self.awaited: list[Any] = []

    def start(self, spec: TrialSpec, log: Path) -> None:
        self.spec, self._log = spec, log
        self._attempt += 1
        self._states = [State()] * len(self._workers)
        self._looks: dict[int, Any] = {}
        self._parts: dict[int, TrialOutput] = {}
        self._stop_step: int | None = None
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_bytes(b"")
        points = [worker.meeting_point.remote() for worker in self._workers if self._placement]
        self._answers = [
            worker.run.remote(self._attempt, spec, number, *points)
            for number, worker in enumerate(self._workers)
        ]
        self.awaited = list(self._answers)

    def collect(self, ready: list[Any]) -> TrialOutput | None:
        """The trial's end, once every node has answered. Raises WorkerDied."""
        for number, answer in enumerate(self._answers):
            if answer in ready:
                self._parts[number] = self._get(answer)
                self.awaited.remove(answer)
        if self.awaited:
            return None
        return merged(self.spec, [part for _, part in sorted(self._parts.items())])

    def follow(self) -> Progress:
        """Brings the log up to date, and keeps the nodes in step. Raises WorkerDied."""
        running = [number for number in range(len(self._workers)) if number not in self._parts]
        states = [self._states[number] for number in running]
        if not self._stop_step and any(state.has_seen_enough for state in states):
            self._stop_step = stop_step(self._states, _STOP_DELAY_SECONDS)
        has_failed = any(part.result.failure for part in self._parts.values())
        wishes = self._attempt, self._stop_step, has_failed or all(s.is_done for s in states)
        for number in set(running) - self._looks.keys():
            self._looks[number] = self._workers[number].look.remote(*wishes)
        looks = list(self._looks.values())
        ready, _ = ray.wait(looks, num_returns=len(looks), timeout=_LOOK_SECONDS)
        for number in [number for number, look in self._looks.items() if look in ready]:
            self._states[number], lines = self._get(self._looks.pop(number))
            with self._log.open("a", encoding="utf-8", errors="replace") as file:
                file.write(lines)
        slowest = min(self._states, key=lambda state: state.slowest_step)
        return Progress(
            name=self.spec.name,
            step=min(slowest.slowest_step, self.spec.steps),
            steps=self.spec.steps,
            seconds=slowest.seconds,
            step_seconds=slowest.mean_step_seconds,
            log=self._log,
        )

    @property
    def has_started(self) -> bool:
        return any(state.seconds for state in self._states)

    def shut_down(self, wait: bool) -> None:
        """With `wait`, returns when the processes of its trial are gone."""
        with contextlib.suppress(ray.exceptions.RayError, ConnectionError):
            if wait:
                stops = [worker.stop.remote() for worker in self._workers]
                ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
            for worker in self._workers:
                ray.kill(worker)
            if self._placement:
                ray.util.remove_placement_group(self._placement)

    def _get(self, answer: Any) -> Any:
        try:
            return ray.get(answer)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, ray.exceptions.RayError):  # A peer's death, handed on.
                raise WorkerDied from error
            cause = redact(str(error.cause), self.spec.job_env)
            raise JobBroken(f"a worker could not run trial {self.spec.name}: {cause}") from error
        except ray.exceptions.RayError as error:
            raise WorkerDied from error
