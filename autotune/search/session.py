"""One sitting of a search: the only place that starts a run. It journals runs and replays."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from statistics import fmean

from autotune import configs, traces
from autotune.doctor import prices
from autotune.errors import JobBroken
from autotune.jobfile import Job
from autotune.model import runs as trials
from autotune.model.candidate import Parameters
from autotune.model.journal import Observation, Priced, Progress, RunStarted, Withdrawn
from autotune.runtime.activate.hook import ALLOCATOR_VARIABLES
from autotune.search.evidence import epochs
from autotune.search.evidence.faults import CAPPED
from autotune.search.evidence.replays import Conditions, Replays
from autotune.search.explain import words
from autotune.search.propose.orders import Batches, Order
from autotune.search.store.folder import STUDY, TRIALS, RunFolder
from autotune.search.store.journal import Journal
from autotune.search.store.studies import Studies
from autotune.search.todays_setting import TodaysSetting
from autotune.traces import Trace
from autotune.trials.protection.refusals import NETWORK_WARNING
from autotune.trials.ray import job_upload
from autotune.trials.ray.cluster import Cluster

# A run hangs if it takes this long. The fixed part covers a first build of the adapter.
_HANG_FACTOR, _HANG_SECONDS = 5, 180
_NEW_POINT_FACTOR = 3  # It may be slower than any so far, or compile.
_MODES: dict[str, trials.Mode] = {"record": "record", "survey": "survey", "inspect": "inspect"}
_NEIGHBOURS_IN_A_ROW = 3
_OWN_SETTING = (
    "The job sets `{}` itself, which now counts as your present setting. The run is made again, to "
    "see that the job takes another setting if it is given one."
)


class SetupChanged(JobBroken):
    """A run met another torch, GPU model or source file than the runs before it."""


class Session(ExitStack):
    """Starts runs and journals them. Ray starts with the first run that the journal lacks."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        journal: Journal,
        cluster: Callable[[], Cluster],
        say: Callable[[str], None],
        is_remote: bool = False,
    ) -> None:
        super().__init__()
        self.job, self.folder, self.journal, self.say = job, folder, journal, say
        self.todays_setting = TodaysSetting.by_runs(job, journal.observations())
        self._own_setting = ""  # As seen in this sitting.
        self.warnings: list[str] = []
        self.resumed = len(journal.observations())
        self._make_cluster, self._is_remote = cluster, is_remote
        self._deadline = time.monotonic() + job.budget.time
        self._has_checked = False

    @cached_property
    def cluster(self) -> Cluster:
        cluster = self._make_cluster()
        self.say("Starting Ray.")
        return self.enter_context(cluster)

    @property
    def slots(self) -> int:
        return self.cluster.slots

    @cached_property
    def studies(self) -> Studies:
        return Studies(self.folder.path / STUDY)

    def runs(self, point: Parameters | None = None) -> list[Observation]:
        """The runs that count, of one point or of all. A run on a shared card does not."""
        return [run for run in self.journal.observations(point) if not run.had_neighbour]

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def runs_left(self) -> int:
        """How many more runs the budget allows, by their count and by their time."""
        done = self.journal.observations()
        seconds = fmean([run.result.wall_seconds for run in done] or [0])
        by_time = max(self.seconds_left(), 0) / max(seconds, 1e-3)
        return max(min(self.job.budget.trials - len(done), int(by_time)), 0)

    def traces_of(self, run: Observation) -> list[Trace]:
        """Loads a run's traces, the worst rank first."""
        paths = sorted((self.folder.path / TRIALS / run.name).glob("trace-*.csv.xz"))
        return sorted(map(traces.load, paths), key=lambda trace: -trace.peak_requested_bytes)

    def replays(
        self, recorded: Sequence[Trace], parameters: Parameters, capacity_bytes: int | None
    ) -> Replays:
        conditions = Conditions(recorded, capacity_bytes, self.prices(), self.todays_setting)
        return Replays(conditions, self.journal, parameters)

    def prices(self) -> dict[str, float] | None:
        """What driver calls cost on the machine that runs the job."""
        if not self._is_remote:
            return prices.load()
        if not self.journal.of(Priced):
            # By name, since older releases of Ray hide the GPUs from a task that holds none.
            theirs = self.cluster.on_worker(prices.load, self.cluster.device_name)
            self.journal.append(Priced(microseconds=theirs))
        return self.journal.of(Priced)[-1].microseconds

    def run_all(self, propose: Callable[[], Batches]) -> None:
        """The loop of every search and every `verify`."""
        while batches := propose():
            self._run(batches)

    def _run(self, batches: Batches) -> None:
        names = (run.name for run in (*self.journal.of(RunStarted), *self.journal.of(Observation)))
        number = max((int(name.partition("-")[0]) for name in names), default=0)
        orders: dict[str, Order] = {}
        queues = []
        for batch in batches:
            queues.append([self._spec(number := number + 1, order) for order in batch])
            orders |= {spec.name: order for spec, order in zip(queues[-1], batch, strict=True)}
        following = {a.name: b.name for q in queues for a, b in itertools.pairwise(q)}
        started = {queue[0].name: self._start(queue[0].name, orders) for queue in queues}

        def tell(now: trials.Progress) -> None:
            left = now.step_seconds and now.step_seconds * (now.steps - now.step)
            for follower in self.journal.followers:
                follower.progress(Progress(started[now.name], now.step, left))

        with closing(self.cluster.run(queues, self.folder.path / TRIALS, tell)) as results:
            for result in results:
                self._keep(orders[result.name], result)
                if name := following.get(result.name):
                    started[name] = self._start(name, orders)

    def withdraw(self, runs: Iterable[Observation]) -> None:
        """Stops runs from counting, so that the same command repeats them after a repair."""
        self.journal.append(Withdrawn(names=tuple(run.name for run in runs)))

    def broken(self, run: Observation, what: str) -> JobBroken:
        """Withdraws the runs that failed, and words the error."""
        made, result = self.journal.observations(), run.result
        self.withdraw(one for one in made if one.name == run.name or not (one.ok or one.ran_out))
        tail = "".join(f"\n  | {line}" for line in result.log_tail.splitlines()[-20:])
        hint = " If it is only slow, raise `budget.time`." if result.status == "timeout" else ""
        log = self.folder.path / run.log
        return JobBroken(f"{what} {result.reason}".strip() + f"{hint}{tail}\nThe whole log: {log}")

    def _spec(self, number: int, order: Order) -> trials.TrialSpec:
        first, todays_setting = order.candidates[0], self.todays_setting
        job = self.job.at(first.parameters)
        # A recording is cut short by nothing but the real card. Turns hold more than one cache.
        is_capped = (order.purpose in CAPPED or first.config.on_demand) and not order.turns
        is_unset = order.exported_script or self._runs_as_it_is(order)
        variables = {} if is_unset else todays_setting.environment(first.config)
        spec = trials.TrialSpec(
            name=f"{number:02d}-{order.purpose}-{'in-turn' if order.turns else first.family}",
            command=job.command or "",
            cwd=str(job.folder),
            job_env=job.trial_env,
            files=job.trial_files,
            config=todays_setting.whole(first.config).text,
            is_config_checked=self.job.allocator_env is not None,
            allocator_env=configs.spelt_out(variables) if self._own_setting else variables,
            exported_script=order.exported_script,
            mode=_MODES.get(order.purpose, "timed"),
            steps=order.steps,
            memory_limit_bytes=job.memory_limit if is_capped else None,
            timeout_seconds=min(job.budget.time, self._hang_seconds(order)),
            turns=[
                trials.Turn(config=todays_setting.whole(c.config).text, steps=n)
                for c, n in order.turns
            ],
            keep_caches=order.keep_caches,
            stop_on_bad_loss=order.purpose == "survey" and first.parameters != self.job.grid.today,
            writable=list(map(str, job.writable)),
            **job.model_dump(include={"gpus", "nodes", "seed", "network"}),
        )
        if not self._has_checked:
            self._has_checked = True
            self.cluster.check(spec)
            if spec.network:
                self._warn(NETWORK_WARNING)
            if self.cluster.sent:
                self.say(job_upload.notice(self.cluster.sent))
        return spec

    def _runs_as_it_is(self, order: Order) -> bool:
        """Whether it is today's first run, and gets no setting, so that the job's own shows."""
        job, point = self.job, order.candidates[0].parameters
        is_first = point == job.grid.today and not self.runs(point) and not self._own_setting
        has_setting = any(name in (job.allocator_env or {}) for name in ALLOCATOR_VARIABLES)
        return is_first and order.purpose in ("record", "survey", "rehearse") and not has_setting

    def _hang_seconds(self, order: Order) -> float:
        own = [run for run in self.runs(order.candidates[0].parameters) if run.ok]
        known = own or [run for run in self.runs() if run.ok]
        walls = (run.result.wall_seconds * max(order.steps / run.steps, 1) for run in known)
        seconds = _HANG_FACTOR * max(walls, default=math.inf) + _HANG_SECONDS
        return seconds if own else _NEW_POINT_FACTOR * seconds

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.say(warning)
            self.warnings.append(warning)

    def _start(self, name: str, orders: dict[str, Order]) -> RunStarted:
        order = orders[name]
        started = RunStarted(
            name=name,
            purpose=order.purpose,
            candidates=order.candidates,
            steps=order.steps,
            description=order.description or words.purpose(order.purpose, order.candidates),
        )
        self.journal.append(started)
        return started

    def _keep(self, order: Order, result: trials.TrialResult) -> None:
        """Journals a run, and raises if it shows that the search cannot go on."""
        names = {self.todays_setting.whole(one.config).text: one.text for one in order.candidates}
        result.config = order.candidates[0].text
        for rank in result.ranks:
            rank.config_per_step = [names.get(text, "") for text in rank.config_per_step]
        run = Observation(
            name=result.name,
            purpose=order.purpose,
            candidates=order.candidates,
            steps=order.steps,
            exported_script=order.exported_script,
            result=result,
            own_setting=self._own_setting,
        )
        _check_setup(run, self.journal.observations())
        own = result.status == "overridden" and result.ranks and result.ranks[0].served_by
        if own and self._runs_as_it_is(order):
            self._own_setting, run.result.reason = own, _OWN_SETTING.format(own)
            self.journal.append(run)
            self.withdraw([run])
            return
        self.journal.append(run)
        if run.own_setting:
            self.todays_setting = TodaysSetting.by_runs(self.job, [run])
        for warning in result.warnings:
            self._warn(warning)
        if result.failure and result.failure.kind == "lost":
            raise self.broken(run, "A run was lost. The same command goes on from here.")
        ends_search = result.failure and result.failure.scope in ("job", "machine")
        if ends_search and not epochs.is_check(self.job, run):  # The job's first steps still work.
            raise self.broken(run, "No setting can help.")
        latest = self.journal.observations()[-_NEIGHBOURS_IN_A_ROW:]
        if sum(one.had_neighbour for one in latest) == _NEIGHBOURS_IN_A_ROW:
            raise self.broken(run, "The card is not free. Search again when it is.")


def _check_setup(run: Observation, earlier: list[Observation]) -> None:
    """Raises SetupChanged unless a run had the same machine and sources as the earlier ones."""
    before = set().union(*map(_setup, earlier))
    if before and (now := _setup(run) - before):
        raise SetupChanged(f"Earlier runs had {min(before)}, and the last one had {min(now)}")
    known = {k: v for one in earlier for k, v in one.result.sources.items()}
    for name, digest in run.result.sources.items():
        if digest == trials.EDITED or digest != known.get(name, digest):
            raise SetupChanged(f"{name} was changed while the job was being measured")


def _setup(run: Observation) -> set[str]:
    ranks = run.result.ranks if run.ok else []
    return {f"torch {r.torch_version} on {r.device_name or 'the CPU'}" for r in ranks}
