"""Times torch's DataLoader: how long the job waits for it, and the costs that a short trial hides.

Batches queue up during a slow first step, and workers start afresh at an epoch's end.
"""

# ruff: noqa: B905 (Python 3.9 has no strict zip.)
from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import median_high
from typing import Any, NamedTuple

from autotune.runtime.patching import call_around
from autotune.runtime.probe import slices
from autotune.runtime.probe.channel import Channel
from autotune.runtime.probe.timeline import increments

Leave = Callable[[Any], None]
Kind = tuple[int, bool]  # A loader's workers, and whether it pins memory.

_OF_A_WORKER = ("seed", "id", "num_workers")
_AHEAD = 2  # Batches.
_LATEST, _BUSY = 8, 0.9  # A thread is busy if it spent this share of its latest batches on them.


def watch_loaders(torch: Any, channel: Channel, loaders: Callable[[], Loaders]) -> None:
    fetch, module = torch.utils.data._utils.fetch, torch.utils.data.dataloader
    informed: set[int] = set()  # The workers that have asked about themselves.

    def on_question(worker: Any, name: str) -> Any:
        if not name.startswith("_"):
            informed.add(id(worker))
        return object.__getattribute__(worker, name)

    def on_fetch(arguments: Any, _named: Any) -> Leave | None:
        if (worker := torch.utils.data.get_worker_info()) is None:
            return None
        seed, number, workers = (object.__getattribute__(worker, name) for name in _OF_A_WORKER)
        is_stream = isinstance(arguments[0], fetch._IterableDatasetFetcher)
        began = time.perf_counter()

        def end(_batch: Any) -> None:
            channel.tell_batch(seed - number, (time.perf_counter() - began) / workers)
            if is_stream and id(worker) not in informed:  # Then it cannot know its share.
                informed.add(id(worker))
                channel.tell_count("copies", workers)

        return end

    def on_stream(arguments: Any, _named: Any) -> Leave:
        def end(_: Any) -> None:
            if items := slices.items_left(getattr(arguments[0], "dataset_iter", None)):
                worker = torch.utils.data.get_worker_info()
                workers = object.__getattribute__(worker, "num_workers") if worker else 1
                channel.tell_count("items", items * workers)

        return end

    def on_next(arguments: Any, _named: Any) -> Leave:
        return loaders().fetch(arguments[0], may_train=torch.is_grad_enabled())

    torch.utils.data._utils.worker.WorkerInfo.__getattribute__ = on_question
    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        call_around(torch, fetcher, "fetch", on_fetch)
    call_around(torch, fetch._IterableDatasetFetcher, "__init__", on_stream)
    call_around(torch, module.DataLoader, "__iter__", lambda a, _: loaders().begin_epoch(a[0]))
    call_around(torch, module._BaseDataLoaderIter, "__next__", on_next)


@dataclass
class _Epoch:
    seed: int
    sampler: Any  # Its length is the epoch's.
    first_step: int
    start_seconds: float  # The wait for the workers, and for their first batch.
    has_begun: bool = False


@dataclass
class _Reader:
    """A thread that reads from loaders."""

    waits: defaultdict[Kind, float] = field(default_factory=lambda: defaultdict(float))
    is_waiting: bool = False
    latest: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=_LATEST))
    sampler: Any = None
    reads: Counter[int] = field(default_factory=Counter)  # The batches from each sampler.
    dropped: Counter[int] = field(default_factory=Counter)  # Those of iterators that it gave up.
    samplers: dict[int, Any] = field(default_factory=dict)  # Those that the latest step read.
    fresh: dict[int, list[int]] = field(default_factory=dict)  # Batch sizes since a backward pass.
    earlier: Collection[int] = ()  # The samplers that were read before that pass.
    totals: list[int] = field(default_factory=lambda: [0])  # Samples, after each batch trained on.

    def take(self, iterator: Any) -> None:
        """Counts the samples of a batch, if torch's own batch sampler made it."""
        with contextlib.suppress(Exception):  # An endless sampler has no length.
            sampler, before = iterator._index_sampler, iterator._num_yielded - 1
            sizes = self.fresh.pop(id(sampler), [])
            sizes = self.fresh[id(sampler)] = sizes if before else []
            if _is_torchs(sampler):
                left = len(sampler.sampler) - sampler.batch_size * before
                # A sampler may go on beyond its length, as MMEngine's endless one does.
                sizes.append(left if 0 < left < sampler.batch_size else sampler.batch_size)

    def begin(self, sampler: Any) -> None:
        """Sees a new iterator. Unless the last ran to its end, its batches were only looked at."""
        unfinished = self.reads[id(sampler)] - self.dropped[id(sampler)]
        with contextlib.suppress(Exception):  # An endless sampler has no length.
            unfinished %= len(sampler)
        self.dropped[id(sampler)] += unfinished

    def train(self) -> None:
        """Counts what a backward pass follows. A loader that was read only once evaluates."""
        if self.fresh:
            for key in [key for key in self.fresh if key in self.earlier] or [*self.fresh][-1:]:
                self.totals += accumulate(self.fresh[key], initial=self.totals.pop())
            self.earlier, self.fresh = self.fresh, {}

    def busy_pace(self) -> float:
        """The seconds that a batch takes, if the thread does nothing but fetch them. Else 0."""
        if len(spans := list(self.latest)) < 2:
            return 0.0
        seconds = sum(end - start for start, end in spans)
        until = spans[-1][1] if self.is_waiting else time.perf_counter()
        return seconds / len(spans) if seconds > _BUSY * (until - spans[0][0]) else 0.0


class _StepEnd(NamedTuple):
    waits: dict[Kind, float]  # So far, on the thread that trains.
    reads: Counter[int]
    trained: int  # Batches.
    batches: Counter[int]  # So far, from each iterator that has workers.
    prefetchers: list[tuple[float, Any]]  # The pace and the sampler of each other busy thread.


class Loaders:
    """The loaders of one process. An iterator is known by the seed that its workers share."""

    def __init__(self) -> None:
        self._readers: dict[int, _Reader] = defaultdict(_Reader)
        self._batches: Counter[int] = Counter()
        self._epochs: dict[int, _Epoch] = {}  # The latest of each loader whose workers restart.
        self._ends: list[_StepEnd] = []
        self._samplers: dict[int, Any] = {}
        self._totals = [0]

    def begin_epoch(self, loader: Any) -> Leave:
        end_wait = self._begin_wait(loader, "")

        def end(iterator: Any) -> None:
            seconds = end_wait(False)
            if not self._ends:
                self._readers[threading.get_ident()].begin(
                    getattr(iterator, "_index_sampler", None)
                )
            if not getattr(iterator, "_persistent_workers", True) and iterator._num_workers:
                sampler, step = iterator._index_sampler, len(self._ends)
                self._epochs[id(sampler)] = _Epoch(iterator._base_seed, sampler, step, seconds)

        return end

    def fetch(self, iterator: Any, may_train: bool) -> Leave:
        end_wait = self._begin_wait(iterator, "_")

        def end(batch: Any) -> None:
            seconds = end_wait(may_train and batch is not None)
            if batch is not None:
                self._readers[threading.get_ident()].take(iterator)
            if getattr(iterator, "_num_workers", 0):
                self._batches[iterator._base_seed] += batch is not None
                if (epoch := self._epochs.get(id(iterator._index_sampler))) and not epoch.has_begun:
                    epoch.start_seconds += seconds
                    epoch.has_begun = True

        return end

    def see_backward_pass(self) -> None:
        self._readers[threading.get_ident()].train()

    def end_step(self, number: int) -> None:
        """Notes the end of step `number`, from 1. A later end of the same step replaces it."""
        own = self._readers[threading.get_ident()]
        others = [one for one in list(self._readers.values()) if one is not own]
        busy = [(pace, one.sampler) for one in others if (pace := one.busy_pace())]
        reads, trained = own.reads.copy(), len(own.totals) - 1
        end = _StepEnd(dict(own.waits), reads, trained, Counter(dict(self._batches)), busy)
        self._ends[number - 1 :], self._totals = [end], own.totals
        before = self._ends[-2].reads if self._ends[1:] else Counter()
        fresh = {key: one for key, one in own.samplers.items() if reads[key] > before[key]}
        self._samplers, own.samplers = fresh or self._samplers, dict(fresh)
        for one in others:  # A sampler keeps its dataset alive.
            one.samplers.clear()

    def report(self, steps: int, channel: Channel, work: dict[str, list[int]]) -> dict[str, Any]:
        if not (ends := self._ends[:steps]):
            return {}
        needed = [
            increments([end.batches[seed] * seconds for end in ends])
            for seed, seconds in (channel.seconds_per_batch() if self._batches else {}).items()
            if ends[-1].batches[seed]
        ]
        needed += _needed_by_a_prefetcher(ends, work)
        record = {"worker_seconds_per_step": needed, "restart_seconds": self._restarts(ends)}
        record["dataset_copies"] = channel.highest_count("copies") or 1
        record["stream_items"] = channel.highest_count("items")
        if not (waits := ends[-1].waits):
            return record
        workers, pins = max(waits, key=lambda kind: waits[kind] - ends[0].waits.get(kind, 0.0))
        seconds = increments([sum(end.waits.values()) for end in ends])
        kind: dict[str, Any] = {"loader_workers": workers, "loader_pins": pins}
        kind["loaded_samples_per_step"] = self._samples(ends, work["passes_per_step"])
        reads = self._reads_per_step(ends)
        kind["skipped_batches"] = self._skipped(ends[0], reads)
        return {**record, **kind, **self._epoch_lengths(reads), "loader_seconds_per_step": seconds}

    def _reads_per_step(self, ends: list[_StepEnd]) -> dict[int, list[int]]:
        """For each loader that the last steps read, its batches in the steps after the first."""
        reads = {key: increments([end.reads[key] for end in ends])[1:] for key in self._samplers}
        current = [key for key in reads if all(reads[key][-2:])] or reads
        return {key: counts for key in current if (counts := list(filter(None, reads[key])))}

    def _skipped(self, first: _StepEnd, reads: dict[int, list[int]]) -> int:
        """The batches that the first step read beyond any other, as a resumed job's does."""
        dropped = sum((one.dropped for one in list(self._readers.values())), Counter[int]())
        return max([0, *(first.reads[key] - dropped[key] - max(reads[key]) for key in reads)])

    def _epoch_lengths(self, reads: dict[int, list[int]]) -> dict[str, Any]:
        """The steps of each loader's epoch. The job cycles any shorter one."""
        found = []
        for key, counts in reads.items():
            sampler = self._samplers[key]
            with contextlib.suppress(Exception):  # An endless sampler has no length.
                found.append((len(sampler) / median_high(counts), _dropped_share(sampler)))
        dropped = max(found, default=(0, 0.0))[1]
        return {"dropped_share": dropped, "epoch_steps_by_loader": [one[0] for one in found]}

    def _samples(self, ends: list[_StepEnd], passes: list[int]) -> list[int]:
        """Each step's samples. Where a pass takes one batch, the job may read a little ahead."""
        read, made = [end.trained for end in ends], list(accumulate(passes))
        is_paired = len(read) == len(made) and all(0 <= a - b <= _AHEAD for a, b in zip(read, made))
        return increments([self._totals[count] for count in (made if is_paired else read)])

    def _begin_wait(self, loader: Any, prefix: str) -> Callable[[bool], float]:
        """Returns what ends the wait and gives its length. `prefix` starts attributes' names."""
        reader, began = self._readers[threading.get_ident()], time.perf_counter()
        is_inner, reader.is_waiting = reader.is_waiting, True  # One loader may read another.
        workers, pins = (getattr(loader, prefix + n, 0) for n in ("num_workers", "pin_memory"))

        def end(trains: bool) -> float:
            now = time.perf_counter()
            if not is_inner:
                reader.is_waiting = False
                reader.waits[int(workers), bool(pins)] += now - began
                reader.latest.append((began, now))
                reader.sampler = getattr(loader, "_index_sampler", None)
                if trains:
                    reader.reads[id(reader.sampler)] += 1
                    reader.samplers[id(reader.sampler)] = reader.sampler
            return now - began

        return end

    def _restarts(self, ends: list[_StepEnd]) -> float:
        """A step's share of starting workers, for each loader that is still in its first epoch."""
        seconds, later = 0.0, [end.batches for end in ends[len(ends) // 2 :]]
        for epoch in (one for one in list(self._epochs.values()) if one.first_step < 2):
            with contextlib.suppress(Exception):  # An endless sampler has no length.
                batches = (later[-1][epoch.seed] - later[0][epoch.seed]) / (len(later) - 1)
                seconds += batches and epoch.start_seconds * batches / len(epoch.sampler)
        return seconds


def _is_torchs(sampler: Any) -> bool:
    return type(sampler).__module__ == "torch.utils.data.sampler"


def _dropped_share(batches: Any) -> float:
    """The share of an epoch's samples that `drop_last` leaves out, in torch's own batch sampler."""
    if not _is_torchs(batches):
        return 0.0
    return max(1 - len(batches) * batches.batch_size / len(batches.sampler), 0.0)


def _needed_by_a_prefetcher(ends: list[_StepEnd], work: dict[str, list[int]]) -> list[list[float]]:
    """What a thread of the job's needs for each step's batches, if it alone fetches, unpaused.

    The job then lives on that thread's queue. A step takes one batch at most for each pass.
    """
    before, last = ends[-2:][0], ends[-1]
    steps = list(zip(work["passes_per_step"], work["rows_per_step"]))
    if len(last.prefetchers) != 1 or last.waits != before.waits or not steps:
        return []
    pace, sampler = last.prefetchers[0]
    size = getattr(sampler, "batch_size", None)
    size = size if isinstance(size, int) and size else 1
    return [[pace * min(passes, rows / size) for passes, rows in steps]]
