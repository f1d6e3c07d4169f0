"""Replays configurations on every rank's trace, in threads, and keeps the results on disk."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from autotune import replay
from autotune.configs import Config
from autotune.doctor import prices
from autotune.model.result import Screened
from autotune.search.folder import RunFolder
from autotune.traces import Trace

_FILE = "replays.json"
_SAVE_EVERY_SECONDS = 1.0


class Replays:
    def __init__(self, traces: Sequence[Trace], capacity_bytes: int | None, folder: RunFolder):
        self._traces = traces
        self._capacity_bytes = capacity_bytes
        self._folder = folder
        self._prices = prices.load()
        self._conditions = {
            "traces": [trace.digest for trace in traces],
            "capacity_bytes": capacity_bytes,
            "prices": self._prices,
        }
        stored = folder.read(_FILE) or {}
        rows = stored.get("replays", []) if stored.get("conditions") == self._conditions else []
        self._known = {entry.config: entry for entry in folder.parse(_FILE, list[Screened], rows)}
        self.resumed = frozenset(self._known)
        self._saved_at = time.monotonic()

    def get(self, configs: Sequence[str]) -> list[Screened]:
        missing = [config for config in dict.fromkeys(configs) if config not in self._known]
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            for entry in pool.map(self._replay, missing):
                self._known[entry.config] = entry
        finally:
            pool.shutdown(cancel_futures=True)
        if missing and time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
            self.save()
        return [self._known[config] for config in configs]

    def save(self) -> None:
        rows = [entry.model_dump() for entry in self._known.values()]
        self._folder.write(_FILE, {"conditions": self._conditions, "replays": rows})
        self._saved_at = time.monotonic()

    def _replay(self, config: str) -> Screened:
        return worst_rank(self._traces, config, self._capacity_bytes, self._prices)


def worst_rank(
    traces: Sequence[Trace],
    config: str,
    capacity_bytes: int | None,
    driver_prices: dict[str, float] | None,
) -> Screened:
    ranks = [replay.replay(t, Config(config), capacity_bytes, driver_prices) for t in traces]
    slowdowns = [rank.predicted_slowdown for rank in ranks if rank.predicted_slowdown is not None]
    return Screened(
        config=config,
        peak_requested_bytes=max(rank.peak_requested_bytes for rank in ranks),
        peak_reserved_bytes=max(rank.peak_reserved_bytes for rank in ranks),
        predicted_slowdown=max(slowdowns, default=None),
        oom=any(rank.oom for rank in ranks),
        pages_mapped=max(rank.pages_mapped for rank in ranks),
        stream_waits=max(rank.stream_waits for rank in ranks),
    )
