"""The files through which a rank and its trial's runner talk, all in one folder.

| File | Written by | Holds |
|---|---|---|
| `<pid>.steps` | a rank, at each step's end | a line with the step's number and the time |
| `<pid>.batches` | a DataLoader's worker | a line for each batch, with its loader and its time |
| `<number>.copies` | a DataLoader's worker | nothing: so many may each read a whole dataset |
| `<number>.items` | a reader of an IterableDataset | nothing: all workers cut an epoch at so many |
| `<pid>.enough` | a rank | nothing: it asks for the trial to stop |
| `<pid>.csv`, then `<pid>.json` | a rank, when it stops or exits | its trace, and its report |
| `stop` | the runner | the step after which every rank stops |
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, BinaryIO

STOP_FILE = "stop"


class Channel:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._stop = self._folder / STOP_FILE
        self._opened: dict[tuple[int, str], BinaryIO] = {}

    def is_open(self) -> bool:
        return self._folder.is_dir()

    def path(self, suffix: str) -> Path:
        return self._folder / f"{os.getpid()}.{suffix}"

    def tell_step(self, number: int) -> None:
        self._append("steps", number, time.monotonic())

    def tell_batch(self, loader: int, seconds: float) -> None:
        with contextlib.suppress(OSError):  # A worker may outlive the trial's folder.
            self._append("batches", loader, seconds)

    def tell_count(self, suffix: str, count: int) -> None:
        with contextlib.suppress(OSError):
            (self._folder / f"{count}.{suffix}").touch()

    def highest_count(self, suffix: str) -> int:
        return max((int(path.stem) for path in self._folder.glob(f"*.{suffix}")), default=0)

    def seconds_per_batch(self) -> dict[int, float]:
        """Each loader's pace, from the later half of each worker's batches."""
        times = defaultdict(list)
        for path in self._folder.glob("*.batches"):
            lines = path.read_text().split("\n")[:-1]
            for loader, seconds in map(str.split, lines[len(lines) // 2 :]):
                times[int(loader)].append(float(seconds))
        return {loader: sum(each) / len(each) for loader, each in times.items()}

    def _append(self, suffix: str, number: int, seconds: float) -> None:
        key = os.getpid(), suffix
        if key not in self._opened:  # It stays open, since the handler holds each opening.
            self._opened[key] = self.path(suffix).open("ab", buffering=0)
        self._opened[key].write(b"%d %.6f\n" % (number, seconds))

    def ask_to_stop(self) -> None:
        self.path("enough").touch()

    def stop_step(self) -> int | None:
        return int(self._stop.read_text()) if self._stop.exists() else None

    def report(self, record: dict[str, Any]) -> None:
        self.path("part").write_text(json.dumps(record))
        self.path("part").replace(self.path("json"))
