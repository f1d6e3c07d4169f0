"""Replays settings on every rank's trace, in threads, and keeps the results in the journal."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from autotune import replay
from autotune.configs import DEFAULT, Config
from autotune.model.candidate import Parameters
from autotune.model.journal import Replayed
from autotune.model.result import Screened
from autotune.native import library
from autotune.search.present import FRACTION, Present, without
from autotune.search.store.journal import Journal
from autotune.traces import Trace


@dataclass(frozen=True)
class Conditions:
    traces: Sequence[Trace]
    capacity_bytes: int | None = None
    prices: Mapping[str, float] | None = None
    present: Present = field(default_factory=Present)

    def worst_rank(self, config: str) -> Screened:
        ranks = [self._replay(trace, Config(config)) for trace in self.traces]
        slowdowns = [r.predicted_slowdown for r in ranks if r.predicted_slowdown is not None]
        counts = ("peak_requested_bytes", "peak_reserved_bytes", "pages_mapped", "stream_waits")
        return Screened(
            config=config,
            predicted_slowdown=max(slowdowns, default=None),
            oom=any(rank.oom for rank in ranks),
            **{name: max(getattr(rank, name) for rank in ranks) for name in (*counts, "retries")},
        )

    def cap_bytes(self, config: Config | None = None) -> int | None:
        """The capacity, or a memory fraction's share of the card if that is lower."""
        for_torch = Config(DEFAULT) if config is None or config.bundled else config
        fraction = float(self.present.whole(for_torch).options.get(FRACTION, 1))
        card_bytes = self.traces[0].card_bytes
        share = int(fraction * card_bytes) if card_bytes and fraction < 1 else None
        return min((cap for cap in (share, self.capacity_bytes) if cap is not None), default=None)

    def digest(self) -> str:
        traces = [trace.digest for trace in self.traces]
        parts = traces, self.capacity_bytes, self.prices, self.present.kept, _library_digest()
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def _replay(self, trace: Trace, config: Config) -> replay.ReplayResult:
        cap = self.cap_bytes(config)
        if cap != self.capacity_bytes and not config.bundled:  # Garbage collection needs to know.
            return replay.replay(trace, self.present.whole(config), trace.card_bytes, self.prices)
        return replay.replay(trace, without(config, FRACTION), cap, self.prices)


class Replays:
    def __init__(self, conditions: Conditions, journal: Journal, parameters: Parameters = ()):
        self.conditions = conditions
        self._journal, self._parameters = journal, parameters
        self._digest = conditions.digest()
        alike = (record for record in journal.of(Replayed) if record.conditions == self._digest)
        self._known = {entry.config: entry for record in alike for entry in record.entries}
        self.resumed = frozenset(self._known)

    def get(self, configs: Sequence[str]) -> list[Screened]:
        missing = [config for config in dict.fromkeys(configs) if config not in self._known]
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            entries = tuple(pool.map(self.conditions.worst_rank, missing))
        finally:
            pool.shutdown(cancel_futures=True)
        if entries:
            self._known |= {entry.config: entry for entry in entries}
            self._journal.append(
                Replayed(parameters=self._parameters, conditions=self._digest, entries=entries)
            )
        return [self._known[config] for config in configs]


@functools.cache
def _library_digest() -> str:
    return hashlib.sha256((library.directory() / "libautotune.so").read_bytes()).hexdigest()
