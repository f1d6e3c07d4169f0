"""Tells the user what a search is doing, one line at a time."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from autotune.model.journal import Follower, Observation, Progress, Record, RunStarted, Withdrawn
from autotune.model.result import SearchResult
from autotune.traces import Trace
from autotune.units import format_size

_EVERY_SECONDS = 5.0


class ProgressLines(Follower):
    def __init__(self, say: Callable[[str], None], folder: Path, most_runs: int) -> None:
        self._say, self._most_runs = say, most_runs
        self._folder = (
            folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
        )
        self._since = time.time()
        self._earlier = 0
        self._numbers: dict[str, int] = {}
        self._said_at: dict[str, float] = {}

    def on(self, record: Record) -> None:
        if isinstance(record, Withdrawn):  # The budget gets these runs back.
            self._earlier -= len(record.names)
        elif record.at < self._since:
            self._earlier += isinstance(record, Observation)
        elif isinstance(record, RunStarted):
            number = self._numbers[record.name] = self._earlier + len(self._numbers) + 1
            self._said_at[record.name] = time.monotonic()
            self._say(
                f"Run {number} of at most {self._most_runs}. {record.description}. "
                f"Log: {self._folder / record.log}"
            )
        elif isinstance(record, Observation) and record.name in self._numbers:
            took = f"after {record.result.wall_seconds:.0f} s"
            news = f"finished {took}."
            if not record.ok:
                news = f"failed {took}. {record.result.reason}"
            elif record.peak_reserved_bytes and not record.in_turn:
                news = f"finished {took}, with {format_size(record.peak_reserved_bytes)} reserved."
            self._say(f"  Run {self._numbers[record.name]} {news}")

    def progress(self, progress: Progress) -> None:
        run = progress.run
        if time.monotonic() - self._said_at.get(run.name, 0) < _EVERY_SECONDS:
            return
        self._said_at[run.name] = time.monotonic()
        where = f"step {progress.step} of {run.steps}" if progress.step else "starting up"
        if progress.seconds_left is not None:
            where += f", about {progress.seconds_left:.0f} s left"
        self._say(f"  Run {self._numbers.get(run.name, run.name)}: {where}.")

    def finish(self, result: SearchResult, traces: Sequence[Trace]) -> None:
        self._say("Writing the report and the MLflow runs.")
