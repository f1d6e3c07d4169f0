"""Reads what the probes of one trial wrote. `autotune.runtime.probe.rank` describes the files."""

from __future__ import annotations

import json
import time
from pathlib import Path

from autotune.model.runs import RankResult
from autotune.runtime.activate.hook import HOOKED_FILE

# How long stopped ranks wait for peers that have not begun a step, and may have no optimizer.
_STRAGGLER_SECONDS = 60.0


class Report(RankResult):
    pid: int
    began: float
    local_ranks: int
    stopped: bool  # It did all its steps, and did not end by itself.
    error: str


class Reports:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._by_pid: dict[int, Report] = {}
        self._last_arrival = time.monotonic()

    def all(self) -> list[Report]:
        for path in self._folder.glob("*.json"):
            if (pid := int(path.stem)) not in self._by_pid:
                self._by_pid[pid] = Report(pid=pid, **json.loads(path.read_text()))
                self._last_arrival = time.monotonic()
        return sorted(self._by_pid.values(), key=lambda report: (report.rank, report.began))

    def hooked(self) -> bool:
        return (self._folder / HOOKED_FILE).exists()

    def complete(self) -> bool:
        """Whether the job has been stopped, and no rank is still to report."""
        ranks = [report for report in self.all() if report.step_seconds]
        started = {int(path.stem) for path in self._folder.glob("*.started")}
        if not any(rank.stopped for rank in ranks) or started - self._by_pid.keys():
            return False
        waited = time.monotonic() - self._last_arrival > _STRAGGLER_SECONDS
        return waited or len(ranks) >= max(rank.local_ranks for rank in ranks)

    def ranks(self) -> list[Report]:
        """The processes that did the work, without launchers and helpers, each with its number."""
        reports = self.all()
        ranks = (
            [report for report in reports if report.step_seconds]
            or [report for report in reports if report.device_name]
            or [report for report in reports if report.losses]
        )
        if len({rank.rank for rank in ranks}) == len(ranks):
            return ranks
        return [rank.model_copy(update={"rank": number}) for number, rank in enumerate(ranks)]

    def trace_path(self, rank: Report) -> Path:
        return self._folder / f"{rank.pid}.csv"
