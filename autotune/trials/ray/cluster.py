"""Runs batches of trials on Ray workers."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.errors import JobBroken
from autotune.model.runs import TrialResult, TrialSpec
from autotune.trials import machine
from autotune.trials.local.runner import Finished
from autotune.trials.ray import nodes
from autotune.trials.ray import session as ray_session
from autotune.trials.ray.worker import Worker
from autotune.trials.secrets import redact

_ATTEMPTS = 3
_POLL_SECONDS = 1.0
_STOP_SECONDS = 10.0


@dataclass
class _Batch:
    specs: deque[TrialSpec]
    worker: Any = None
    deaths: int = 0  # Of workers, during the trial at the front.


class Cluster:
    """A private Ray on this machine, or the one at `address`. Use it in a `with` block."""

    def __init__(self, address: str | None, gpus_per_trial: int) -> None:
        self._address = address
        self._gpus_per_trial = gpus_per_trial
        self._stack = contextlib.ExitStack()
        self._driver_env = None if address else dict(os.environ)
        self._nodes: list[nodes.Node] = []
        self._workers: list[Any] = []
        self._idle: list[Any] = []
        self.device_name = ""
        self.slots = 0

    def __enter__(self) -> Cluster:
        with contextlib.ExitStack() as stack:
            self._nodes = self._join(self._address, stack) if self._address else self._embed(stack)
            stack.callback(lambda: self._dismiss(self._workers))
            self._stack = stack.pop_all()
        self.device_name = self._nodes[0].device_name
        self.slots = sum(node.slots for node in self._nodes)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run(
        self, batches: list[list[TrialSpec]], folder: Path
    ) -> Generator[TrialResult, None, None]:
        """Yields each result once its files are in `folder / spec.name`.

        A batch runs in order on one worker's GPUs, and moves only if that worker dies. Its next
        trial starts when the caller asks for the next result. Closing ends all running trials.
        """
        import ray

        waiting = deque(_Batch(deque(specs)) for specs in batches if specs)
        running: dict[Any, _Batch] = {}
        try:
            while waiting or running:
                while waiting and len(running) < self.slots:
                    batch = waiting.popleft()
                    batch.worker = batch.worker or self._hire()
                    running[batch.worker.run.remote(batch.specs[0])] = batch
                ready, _ = ray.wait(list(running), timeout=_POLL_SECONDS)
                if not ready and self._any_node_alive():
                    continue
                answer = (ready or list(running))[0]
                batch = running.pop(answer)
                finished = self._collect(batch, answer if ready else None)
                if batch.specs:
                    waiting.appendleft(batch)
                elif batch.worker:
                    self._release(batch.worker)
                if finished:
                    yield finished.store(folder)
        finally:
            self._dismiss([batch.worker for batch in (*waiting, *running.values())])

    def _collect(self, batch: _Batch, answer: Any) -> Finished | None:
        """The front trial's end, or None if it is to be tried again. No answer: no node is left."""
        import ray

        spec = batch.specs[0]
        try:
            finished = ray.get(answer) if answer else None
        except ray.exceptions.RayTaskError as error:
            cause = redact(str(error.cause), spec.job_env)
            raise JobBroken(f"a worker could not run trial {spec.name}: {cause}") from error
        except ray.exceptions.RayError:
            finished = None
        if finished is None:
            self._dismiss([batch.worker])
            batch.worker = None
            batch.deaths += 1
            if answer and batch.deaths < _ATTEMPTS:
                return None
            reason = f"Its worker died {_ATTEMPTS} times." if answer else "No Ray node is left."
            lost = TrialResult(name=spec.name, config=spec.config, status="lost", reason=reason)
            finished = Finished(lost, {"log.txt": f"{reason}\n".encode()})
        batch.specs.popleft()
        batch.deaths = 0
        return finished

    def _embed(self, stack: contextlib.ExitStack) -> list[nodes.Node]:
        count = self._gpus_per_trial
        gpus = nodes.local_choice(machine.visible_gpus(), count) if count else []
        slots = len(gpus) // count if count else 1
        stack.enter_context(ray_session.embedded(gpus, cpus=slots))
        import ray

        return [nodes.Node(ray.nodes()[0]["NodeID"], gpus[0].name if gpus else "", slots)]

    def _join(self, address: str, stack: contextlib.ExitStack) -> list[nodes.Node]:
        stack.enter_context(ray_session.connected(address))
        return nodes.survey(self._gpus_per_trial)

    def _any_node_alive(self) -> bool:
        import ray

        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        return any(node.id in alive for node in self._nodes)

    def _hire(self) -> Any:
        import ray

        if self._idle:
            return self._idle.pop()
        options = {
            "num_cpus": 1,
            "num_gpus": self._gpus_per_trial,
            "max_concurrency": 2,
            "label_selector": nodes.selector([node.id for node in self._nodes]),
        }
        self._workers.append(ray.remote(**options)(Worker).remote(self._driver_env))
        return self._workers[-1]

    def _release(self, worker: Any) -> None:
        if self._address:  # Others may be waiting for its GPUs.
            self._dismiss([worker])
        else:
            self._idle.append(worker)

    def _dismiss(self, workers: list[Any]) -> None:
        import ray

        leaving = [worker for worker in self._workers if any(worker is w for w in workers)]
        if not leaving:
            return
        self._workers = [w for w in self._workers if all(w is not gone for gone in leaving)]
        if self._any_node_alive():
            stops = [worker.stop.remote() for worker in leaving]
            ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
        for worker in leaving:
            ray.kill(worker)
