"""Runs the job on Ray, and keeps every finished run in the run folder."""

from __future__ import annotations

import math
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import cached_property
from statistics import fmean

from pydantic import BaseModel

from autotune import configs
from autotune.errors import JobBroken
from autotune.jobfile import Job
from autotune.model.result import Purpose, Trial
from autotune.model.runs import Mode, TrialResult, TrialSpec
from autotune.search import ranking
from autotune.search.folder import TRIALS, RunFolder
from autotune.search.standing import peak_bytes
from autotune.search.timing import timed_steps
from autotune.trials.ray.cluster import Cluster
from autotune.units import format_size

FINAL_STEPS_FACTOR = 1.5

_FILE = "run.json"
_MODES: dict[Purpose, Mode] = {"record": "record", "inspect": "inspect"}
_INSPECT_STEPS = 12
# A run hangs if it takes this long. The fixed part covers a first build of the adapter.
_HANG_FACTOR, _HANG_SECONDS = 5, 180


class SetupChanged(JobBroken):
    """A run met another torch or GPU model than the runs before it."""


class Run(BaseModel):
    purpose: Purpose
    result: TrialResult
    exported_script: str | None = None

    @property
    def log(self) -> str:
        return f"{TRIALS}/{self.result.name}/log.txt"

    def summary(self) -> Trial:
        result = self.result
        requested, reserved = peak_bytes(result)
        is_timed = result.status == "ok" and self.purpose not in _MODES
        used = max((rank.peak_card_used_bytes for rank in result.ranks), default=0)
        return Trial(
            **result.model_dump(include={"name", "config", "status", "reason", "node"}),
            purpose=self.purpose,
            steps=max((len(rank.step_seconds) for rank in result.ranks), default=0),
            peak_requested_bytes=requested or None,
            peak_reserved_bytes=reserved or None,
            peak_card_used_bytes=used or None,
            step_seconds=fmean(timed_steps(result)) if is_timed else None,
            wall_seconds=result.wall_seconds,
            log=self.log,
        )


class Runs(ExitStack):
    """Ray starts with the first run that is not already in the folder."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        cluster: Callable[[], Cluster],
        say: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._job, self._folder, self._make_cluster, self._say = job, folder, cluster, say
        self._deadline = time.monotonic() + job.budget.time
        self.done: list[Run] = []
        for path in sorted((folder.path / TRIALS).glob("[0-9]*-*/")):
            name = f"{TRIALS}/{path.name}/{_FILE}"
            if content := folder.read(name):
                self.done.append(folder.parse(name, Run, content))
            else:
                shutil.rmtree(path)
        self.done.sort(key=_number)
        self.resumed = len(self.done)

    @cached_property
    def cluster(self) -> Cluster:
        self._say("Starting Ray.")
        return self.enter_context(self._make_cluster())

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def left(self) -> int:
        """How many more runs the budget allows, by their count and by their time."""
        seconds = fmean([run.result.wall_seconds for run in self.done] or [0])
        by_time = max(self.seconds_left(), 0) / max(seconds, 1e-3)
        return max(min(self._job.budget.trials - len(self.done), int(by_time)), 0)

    def results(self, purpose: Purpose) -> list[TrialResult]:
        return [run.result for run in self.done if run.purpose == purpose]

    def find(self, purpose: Purpose, config: str, script: str | None = None) -> Run | None:
        wanted = purpose, config, script
        alike = (r for r in self.done if (r.purpose, r.result.config, r.exported_script) == wanted)
        return next(alike, None)

    def once(self, purpose: Purpose, config: str, script: str | None = None) -> TrialResult:
        if kept := self.find(purpose, config, script):
            return kept.result
        (result,) = self.start(purpose, [[config]], {config: script} if script else {})
        return result

    def start(
        self, purpose: Purpose, batches: list[list[str]], scripts: Mapping[str, str] | None = None
    ) -> Iterator[TrialResult]:
        """Configurations in `scripts` are set by sourcing that text, as a user would."""
        scripts = scripts or {}
        numbers = iter(range(max(map(_number, self.done), default=0) + 1, 10**6))
        specs = [
            [self._spec(next(numbers), purpose, config, scripts.get(config)) for config in batch]
            for batch in batches
        ]
        with closing(self.cluster.run(specs, self._folder.path / TRIALS)) as results:
            for result in results:
                self._keep(
                    Run(purpose=purpose, result=result, exported_script=scripts.get(result.config))
                )
                yield result

    def broken(self, result: TrialResult, what: str) -> JobBroken:
        """Forgets the runs that failed, so that the same command tries again after a repair."""
        for run in self.done:
            if run.result is result or run.result.status not in ("ok", "oom"):
                (self._folder.path / TRIALS / run.result.name / _FILE).unlink(missing_ok=True)
        tail = "".join(f"\n  | {line}" for line in result.log_tail.splitlines()[-20:])
        log = self._folder.path / TRIALS / result.name / "log.txt"
        hint = " If it is only slow, raise `budget.time`." if result.status == "timeout" else ""
        return JobBroken(f"{what} {result.reason}".strip() + f"{hint}{tail}\nThe whole log: {log}")

    def _keep(self, run: Run) -> None:
        result = run.result
        if result.status == "lost":
            raise self.broken(result, "A run was lost. The same command goes on from here.")
        if result.status == "overridden":
            raise self.broken(result, "No setting can take effect.")
        before = set().union(*(_setup(earlier.result) for earlier in self.done))
        if before and (now := _setup(result) - before):
            raise SetupChanged(f"Earlier runs had {min(before)}, and the last one had {min(now)}")
        self._folder.write(f"{TRIALS}/{result.name}/{_FILE}", run.model_dump())
        self.done.append(run)
        reserved = peak_bytes(result)[1]
        news = f"{format_size(reserved)} reserved" if reserved else "finished"
        self._say(
            f"Run {len(self.done)} of at most {self._job.budget.trials} ({run.purpose}, "
            f"{result.wall_seconds:.0f} s): {result.config}: "
            + (news if result.status == "ok" else f"{result.status}. {result.reason}")
        )

    def _spec(self, number: int, purpose: Purpose, config: str, script: str | None) -> TrialSpec:
        job = self._job
        walls = [run.result.wall_seconds for run in self.done if run.result.status == "ok"]
        hang_seconds = _HANG_FACTOR * max(walls) + _HANG_SECONDS if walls else math.inf
        steps = {
            "final": math.ceil(job.steps * FINAL_STEPS_FACTOR),
            "inspect": min(job.steps, _INSPECT_STEPS),
        }
        return TrialSpec(
            name=f"{number:02d}-{purpose}-{ranking.family(config)}",
            command=job.command or "",
            cwd=str(job.folder),
            job_env=job.trial_env,
            config=config,
            allocator_env={} if script else configs.environment(configs.Config(config)),
            exported_script=script,
            mode=_MODES.get(purpose, "timed"),
            steps=steps.get(purpose, job.steps),
            gpus=job.gpus,
            # A recording is cut short by nothing but the real card.
            memory_limit_bytes=job.memory_limit if purpose in ("confirm", "final") else None,
            seed=job.seed,
            writable=[str(path) for path in job.writable],
            timeout_seconds=min(job.budget.time, hang_seconds),
        )


def _number(run: Run) -> int:
    return int(run.result.name.partition("-")[0])


def _setup(result: TrialResult) -> set[str]:
    ranks = result.ranks if result.status == "ok" else []
    return {f"torch {r.torch_version} on {r.device_name or 'the CPU'}" for r in ranks}
