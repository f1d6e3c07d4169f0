"""What AUTOTUNE_WATCH costs, by switching it on and off within one process. Needs a GPU.

    AUTOTUNE_WATCH=/tmp/watch python benchmarks/watch_cost.py moe

The argument is a folder of jobs/. Every step gets the same batch. The timing covers one whole cycle
of the watcher's history: a pause, the stretch after it, and the copy of that stretch. Each watched
step is paired with one that the watcher does not see, in random order.
"""

import contextlib
import json
import random
import runpy
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from scipy import stats
from torch.optim.optimizer import register_optimizer_step_post_hook

from autotune.runtime.probe import readback
from autotune.runtime.watch import watcher

JOBS = Path(__file__).parents[1] / "jobs"
MOST_UNBROKEN_STEPS = 200


class Enough(Exception):
    pass


class Turns:
    """Call `end_step` after the watcher's own hook. A stretch is never cut: its partners follow."""

    def __init__(self, watching: watcher.Watcher) -> None:
        self.warm_up_steps = 0
        self.paused: list[tuple[float, float]] = []  # Seconds with and without the watcher.
        self.stretch: list[float] = []
        self.partners: list[float] = []
        self._watcher = watching
        self._pair: dict[bool, float] = {}
        self._coin = random.Random(0)
        self._began: float | None = None
        self._in_stretch = False

    def end_step(self, *_: Any) -> None:
        torch.cuda.synchronize()
        if self._began is not None:
            self._note(time.perf_counter() - self._began)
        elif self._watcher.recent.pace.is_on:
            self.warm_up_steps += 1
            if self.warm_up_steps > MOST_UNBROKEN_STEPS:
                raise SystemExit("This job allocates so rarely that its history never pauses.")
            return
        self._in_stretch = self._watcher.recent.pace.is_on
        if self._in_stretch or self.stretch:
            self._watcher.enabled = self._in_stretch
        else:
            self._watcher.enabled = True not in self._pair if self._pair else self._flip()
        random.seed(0)
        torch.manual_seed(0)
        self._began = time.perf_counter()

    def _flip(self) -> bool:
        return self._coin.random() < 0.5

    def _note(self, seconds: float) -> None:
        if not self._watcher.enabled:
            self._watcher._clock.counter.count -= 1
        if self._in_stretch:
            self.stretch.append(seconds)
        elif self.stretch:
            self.partners.append(seconds)
            if len(self.partners) == len(self.stretch):
                raise Enough
        else:
            self._pair[self._watcher.enabled] = seconds
            if len(self._pair) == 2:
                self.paused.append((self._pair.pop(True), self._pair.pop(False)))


def main() -> None:
    assert watcher.current, "set AUTOTUNE_WATCH"
    job, turns = sys.argv[1], Turns(watcher.current)
    sys.argv = ["train.py", "--steps", "1000000"]
    with (
        register_optimizer_step_post_hook(turns.end_step),
        contextlib.suppress(Enough),
        contextlib.redirect_stdout(sys.stderr),
    ):
        runpy.run_path(str(JOBS / job / "train.py"), run_name="__main__")

    stretch = list(zip(turns.stretch, turns.partners, strict=True))
    pairs = turns.paused + stretch
    step_seconds = statistics.mean(off for _, off in pairs)

    def shares(some: list[tuple[float, float]]) -> list[float]:
        return [(on - off) / step_seconds for on, off in some]

    result = {
        "job": job,
        "allocator": readback.served_by(torch),
        "step_ms": step_seconds * 1e3,
        "cycle_steps": len(pairs),
        "stretch_steps": len(stretch),
        "slowdown": statistics.mean(shares(pairs)),
        "slowdown_95_percent_within": stats.sem(shares(pairs)) * stats.t.ppf(0.975, len(pairs) - 1),
        "slowdown_in_pause": statistics.mean(shares(turns.paused)),
        "slowdown_in_stretch": statistics.mean(shares(stretch[:-1])),
        "copy_ms": (stretch[-1][0] - stretch[-1][1]) * 1e3,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
