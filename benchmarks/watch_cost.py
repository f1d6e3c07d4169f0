"""What AUTOTUNE_WATCH costs, by switching it on and off within one process. Needs a GPU.

    AUTOTUNE_WATCH=/tmp/watch python benchmarks/watch_cost.py neox-1.4b:8 moe:20

Each argument is a folder of jobs/ and the seconds to time it for. Every step gets the same batch.
The host time that the watcher adds to an allocation and to a step's end is measured too, in a tight
loop. A step that waits for the GPU loses less than their sum, and a host-bound one can lose more.
"""

import contextlib
import gc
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

from autotune.runtime import mark_step
from autotune.runtime.probe import readback
from autotune.runtime.watch import watcher

JOBS = Path(__file__).parents[1] / "jobs"
WARM_UP_STEPS = 6
ORDER = (True, False, False, True)


class Enough(Exception):
    pass


def switch(on: bool) -> None:
    assert watcher.current, "set AUTOTUNE_WATCH"
    if on != watcher.current.enabled:
        watcher.current.enabled = on
        watcher.current.recent.keep() if on else watcher.current.recent.stop()


def in_rounds(times: list[float]) -> list[list[float]]:
    return [times[at : at + len(ORDER)] for at in range(0, len(times), len(ORDER))]


def time_steps(job: str, seconds: float) -> dict[str, Any]:
    times: list[float] = []
    marks: list[tuple[float, int]] = []

    def on_step(*_: Any) -> None:
        torch.cuda.synchronize()
        if len(marks) >= WARM_UP_STEPS:
            times.append(time.perf_counter() - marks[-1][0])
            if sum(times) > seconds and len(times) % len(ORDER) == 0 and len(times) > len(ORDER):
                raise Enough
            switch(ORDER[len(times) % len(ORDER)])
        random.seed(0)
        torch.manual_seed(0)
        allocations = torch.cuda.memory_stats_as_nested_dict()["allocation"]["all"]["allocated"]
        marks.append((time.perf_counter(), allocations))

    sys.argv = ["train.py", "--steps", "1000000"]
    with register_optimizer_step_post_hook(on_step), contextlib.suppress(Enough):
        runpy.run_path(str(JOBS / job / "train.py"), run_name="__main__")
    shares = [(a + d) / (b + c) - 1 for a, b, c, d in in_rounds(times)]
    return {
        "job": job,
        "steps": len(times),
        "step_ms": statistics.median(times) * 1e3,
        "allocations_per_step": marks[-1][1] - marks[-2][1],
        "slowdown": statistics.mean(shares),
        "slowdown_95_percent_within": stats.sem(shares) * stats.t.ppf(0.975, len(shares) - 1),
        "median_slowdown": statistics.median(shares),
    }


def added_seconds(action: Any, count: int) -> float:
    """For one call. On and off take turns, so that a change in the host's speed cancels."""
    seconds = []
    for on in ORDER * 5:
        switch(on)
        started = time.perf_counter()
        for _ in range(count):
            action()
        seconds.append((time.perf_counter() - started) / count)
    return statistics.median((a + d - b - c) / 2 for a, b, c, d in in_rounds(seconds))


def main() -> None:
    results = []
    for argument in sys.argv[1:]:
        job, _, seconds = argument.partition(":")
        with contextlib.redirect_stdout(sys.stderr):
            results.append(time_steps(job, float(seconds or 10)))
        gc.collect()
        torch.cuda.empty_cache()
    # So many that the ring of the history fills.
    each_allocation = added_seconds(lambda: torch.empty(1024, device="cuda"), 100_000)
    each_step = added_seconds(mark_step, 200)
    for result in results:
        added_ms = (each_allocation * result["allocations_per_step"] + each_step) * 1e3
        result["allocator"] = readback.served_by(torch)
        result["added_ns_per_allocation"] = each_allocation * 1e9
        result["added_us_per_step_end"] = each_step * 1e6
        result["added_host_share"] = added_ms / result["step_ms"]
        print(json.dumps(result))


if __name__ == "__main__":
    main()
