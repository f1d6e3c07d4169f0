"""Reads what the probes of one trial wrote. `autotune.runtime.probe.channel` lists the files."""

import itertools
import json
import statistics
import time
from collections import defaultdict
from pathlib import Path

from autotune.files import write_atomic
from autotune.model.runs import RankResult
from autotune.runtime.activate.hook import REFUSED_FILE
from autotune.runtime.probe.channel import STOP_FILE
from autotune.trials.local.control import State

# How long stopped ranks wait for peers that have not begun a step, and may have no optimizer.
_STRAGGLER_SECONDS = 60.0
_RECENT_STEPS = 16


class Report(RankResult):
    pid: int
    began: float
    local_ranks: int
    stopped: bool  # It did all its steps, and did not end by itself.
    modules: list[str]
    error: str = ""
    refusal: str = ""  # The bundled allocator's, by its status code.
    released_bytes: int = 0  # How far below its peak the allocator's reserve ended.


class Reports:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._by_pid: dict[int, Report] = {}
        self._step_ends: dict[int, list[float]] = defaultdict(list)
        self._read_bytes: dict[int, int] = defaultdict(int)
        self._start = self._last_arrival = time.monotonic()
        self.asked_to_stop = False

    def all(self) -> list[Report]:
        for path in self.folder.glob("*.json"):
            if (pid := int(path.stem)) not in self._by_pid:
                self._by_pid[pid] = Report(pid=pid, **json.loads(path.read_text()))
                self._last_arrival = time.monotonic()
        return sorted(self._by_pid.values(), key=lambda report: (report.rank, report.began))

    def adapter_problem(self) -> str:
        """Why the bundled allocator could not be installed, if so."""
        path = self.folder / REFUSED_FILE
        return path.read_text(errors="replace") if path.exists() else ""

    def ask_to_stop(self, step: int) -> None:
        if not self.asked_to_stop:
            self.asked_to_stop = True
            write_atomic(self.folder / STOP_FILE, str(step))

    def state(self) -> State:
        for path in self.folder.glob("*.steps"):
            self._read_steps(path)
        ranks = sorted(self._step_ends.values(), key=len)
        ends = ranks[0] if ranks else []
        recent = [after - before for before, after in itertools.pairwise(ends[-_RECENT_STEPS:])]
        later = ends[len(ends) // 3 :]
        return State(
            seconds=time.monotonic() - self._start,
            ranks=len(ranks),
            slowest_step=len(ends),
            fastest_step=max(map(len, ranks), default=0),
            step_seconds=statistics.median(recent) if recent else None,
            mean_step_seconds=(later[-1] - later[0]) / (len(later) - 1) if later[1:] else None,
            has_seen_enough=any(self.folder.glob("*.enough")),
            is_done=self._is_done(),
        )

    def last_step_at(self) -> float:
        """When the slowest rank last ended a step, by time.monotonic. 0 before the first."""
        return min((ends[-1] for ends in self._step_ends.values() if ends), default=0.0)

    def later_steps(self) -> tuple[float, float]:
        """When the last two thirds of the steps began and ended, by time.monotonic."""
        ends = max(self._step_ends.values(), key=len, default=[]) or [0.0]
        return ends[len(ends) // 3], ends[-1]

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

    def released_bytes(self) -> dict[str, int]:
        """The total on each card that some process reports on, by NVML's UUID."""
        totals: dict[str, int] = defaultdict(int)
        for report in self.all():
            totals[f"GPU-{report.device_uuid}"] += report.released_bytes
        return totals

    def trace_path(self, rank: Report) -> Path:
        return self.folder / f"{rank.pid}.csv"

    def _read_steps(self, path: Path) -> None:
        pid = int(path.stem)
        with path.open("rb") as file:
            file.seek(self._read_bytes[pid])
            ends = self._step_ends[pid]
            for line in (line for line in file if line.endswith(b"\n")):
                self._read_bytes[pid] += len(line)
                number, seconds = line.split()
                ends[int(number) - 1 :] = [float(seconds)]

    def _is_done(self) -> bool:
        ranks = [report for report in self.all() if report.step_seconds]
        if not any(rank.stopped for rank in ranks):
            return False
        waited = time.monotonic() - self._last_arrival > _STRAGGLER_SECONDS
        if self._step_ends.keys() - self._by_pid.keys():
            return waited and self.asked_to_stop  # It may have passed the step before it heard.
        return waited or len(ranks) >= max(rank.local_ranks for rank in ranks)
