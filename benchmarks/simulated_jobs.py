"""Made-up jobs whose speed and memory are known at every point, for testing the point search."""

from __future__ import annotations

import itertools
import math
import random
from dataclasses import dataclass

from autotune.jobfile import Grid
from autotune.model.candidate import Parameters

GIB = 2**30

# GPT-NeoX 1.4B at 32 x 512 tokens a step, on an H100: milliseconds and GiB for each micro-batch.
_BATCHES = (1, 2, 4, 8, 16, 32)
_NEOX = {
    "on": ((3533, 2008, 890, 449, 403, 388), (13.24, 13.24, 13.24, 13.32, 16.04, 18.83)),
    "off": ((1652, 826, 418, 351, 334, 323), (13.24, 13.24, 15.16, 19.71, 28.80, 44.36)),
}


@dataclass(frozen=True)
class Simulated:
    grid: Grid
    seconds: dict[Parameters, float]  # Points that crash are left out.
    peak_bytes: dict[Parameters, int]
    limit_bytes: int
    card_bytes: int

    def rate(self, point: Parameters) -> float:
        """The true samples per second, or 0 where the point does not work or fit."""
        works = point in self.seconds and self.peak_bytes[point] <= self.limit_bytes
        return self.grid.samples[point] / self.seconds[point] if works else 0.0

    @property
    def best(self) -> Parameters:
        return max(self.grid.points, key=self.rate)


def _grid(choices: dict[str, tuple[str, ...]], samples: int) -> Grid:
    points = (tuple(zip(choices, v, strict=True)) for v in itertools.product(*choices.values()))
    return Grid(choices, dict.fromkeys(points, samples))


def neox(limit_gib: int) -> Simulated:
    grid = _grid({"batch": ("4", "1", "2", "8", "16", "32"), "checkpointing": ("on", "off")}, 32)
    seconds, peaks = {}, {}
    for point in grid.points:
        (_, batch), (_, checkpointing) = point
        times, sizes = _NEOX[checkpointing]
        column = _BATCHES.index(int(batch))
        seconds[point], peaks[point] = times[column] / 1000, round(sizes[column] * GIB)
    return Simulated(grid, seconds, peaks, limit_gib * GIB, 79 * GIB)


def made_up(seed: int) -> Simulated:
    """30 to 200 points. The host or the GPU bounds a pass. Some have cliffs, or crash."""
    rng = random.Random(seed)
    total = rng.choice((32, 48, 64, 96, 128, 256))
    batches = [size for size in range(1, total + 1) if total % size == 0]
    options = {
        "checkpointing": rng.choice((("full", "none"), ("full", "some", "none"))),
        "attention": ("eager", "sdpa", "flash")[: rng.choice((2, 3))],
        "workers": ("0", "2", "4", "8"),
        "fused": ("no", "yes"),
        "layout": ("a", "b"),
    }
    while True:
        names = ["checkpointing", *rng.sample(list(options)[1:], 3)]
        names = names[: rng.randint(2, 4)]
        if 30 <= len(batches) * math.prod(len(options[name]) for name in names) <= 200:
            break
    today = rng.choice(batches[: len(batches) // 2])
    choices = {"batch": tuple(map(str, dict.fromkeys([today, *batches])))}
    choices |= {name: tuple(rng.sample(options[name], len(options[name]))) for name in names}
    grid = _grid(choices, total)

    saturates = total / rng.choice((2, 4, 8, 16))  # The batch from which the GPU is the bound.
    launch, update = rng.uniform(0.05, 0.4), rng.uniform(0.03, 0.2)
    cliff = rng.choice(batches[2:]) if rng.random() < 0.5 else math.inf  # Slower from here on.
    drop, loading = rng.uniform(1.15, 2), rng.uniform(0.05, 0.4)
    shapes = {
        size: rng.lognormvariate(0, 0.02) * (1.05 if size % 3 == 0 else 1) for size in batches
    }
    slower = {"full": rng.uniform(1.2, 1.4), "some": rng.uniform(1.03, 1.15)}
    slower |= {"eager": rng.uniform(1.05, 1.5), "sdpa": rng.uniform(0.97, 1.1)}
    slower |= {"b": rng.uniform(0.92, 1.08)}
    holds = {"full": rng.uniform(0.1, 0.3), "some": rng.uniform(0.4, 0.7)}
    holds |= {"eager": rng.uniform(1.2, 2)}
    weights, per_sample = rng.uniform(4, 20), rng.uniform(20, 120) / total
    crashes = (names[-1], choices[names[-1]][-1]) if rng.random() < 0.15 else None

    seconds, peaks = {}, {}
    for point in grid.points:
        values = dict(point)
        batch, workers = int(values["batch"]), int(values.get("workers", 4))
        words = [value for name, value in point if name not in ("batch", "workers")]
        work = (batch + launch * saturates) * math.prod(slower.get(word, 1) for word in words)
        host = saturates * (2 if values["checkpointing"] == "full" else 1)
        passes = max(host, work * shapes[batch] * (drop if batch >= cliff else 1)) / batch
        rest = update * (0.4 if values.get("fused") == "yes" else 1)
        rest += loading / (1 + workers**2) + 0.005 * workers
        if crashes not in point:
            seconds[point] = (passes + rest) * rng.lognormvariate(0, 0.005)
        held = batch * per_sample * math.prod(holds.get(word, 1) for word in words)
        gradients = 0.25 * weights * (batch < total)
        peaks[point] = round(max(1.25 * weights, 0.75 * weights + gradients + held) * GIB)
    low = peaks[grid.today]
    limit_bytes = round(low * (max(peaks.values()) * 1.1 / low) ** rng.random())
    return Simulated(grid, seconds, peaks, limit_bytes, limit_bytes * rng.choice((1, 2, 3)))
