"""What a step costs that needs more than the card: jobs/long-batch, under a cap and with room.

Usage: AUTOTUNE_ALLOC_CONF=backend:vmm,spill:12GiB python benchmarks/spill_cost.py
Under any other allocator, it shows whether the long step runs under the same caps.
"""

import contextlib
import ctypes
import runpy
import statistics
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers.models.gpt_neox.modeling_gpt_neox  # noqa: F401  Slow, so before any timing.

from autotune import configs, replay, traces
from autotune.runtime.activate import adapter

JOB = runpy.run_path(str(Path(__file__).parents[1] / "jobs" / "long-batch" / "train.py"))
GIB = 1 << 30
# How much the long step needs, over the cap, and whether the card itself is full.
CASES = [(1.1, False), (1.25, False), (1.1, True)]
LATER_PEAKS = 5
TURN_STEPS = 7  # A host's speed drifts by percents in a minute, so usual steps are timed in turns.
LIBRARY_MARGIN_BYTES = GIB  # On a full card, spill leaves this much to cuBLAS, cuDNN and NCCL.


def milliseconds(training: Any, long: bool) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    training.step(long)
    torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1000


def usual(training: Any) -> float:
    return statistics.median(milliseconds(training, False) for _ in range(TURN_STEPS))


def usual_under(other: str | None, training: Any) -> float:
    """None is torch's allocator. The cache that spills stays as it is."""
    config = adapter.served_config()
    adapter.switch(other)
    found = usual(training)
    adapter.switch(config)
    adapter.empty_torch_cache()
    return found


def difference(ratios: list[float]) -> str:
    """With a 95% interval."""
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    return f"{statistics.mean(ratios) - 1:+.1%} ± {2 * error:.1%}"


@contextlib.contextmanager
def capped(cap_bytes: int, fill_the_card: bool) -> Iterator[None]:
    free_bytes, card_bytes = torch.cuda.mem_get_info()
    driver, ballast = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    if fill_the_card:
        spare_bytes = free_bytes + torch.cuda.memory_reserved() - cap_bytes - LIBRARY_MARGIN_BYTES
        if driver.cuMemAlloc_v2(ctypes.byref(ballast), ctypes.c_size_t(spare_bytes)):
            raise SystemExit("Cannot fill the card.")
    else:
        torch.cuda.set_per_process_memory_fraction(cap_bytes / card_bytes)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)
    if fill_the_card:
        driver.cuMemFree_v2(ballast)


def record(training: Any) -> traces.Trace:
    torch.cuda.memory._record_memory_history(context=None)
    for long in (False, False, True, False):
        training.step(long)
    with tempfile.NamedTemporaryFile(suffix=".pickle") as file:
        torch.cuda.memory._dump_snapshot(file.name)
        torch.cuda.memory._record_memory_history(enabled=None)
        return traces.load(Path(file.name))


def try_without_spill(training: Any) -> None:
    training.step(False)
    training.step(True)
    needed_bytes = torch.cuda.max_memory_allocated()
    for ratio, full in CASES:
        torch.cuda.empty_cache()
        with capped(int(needed_bytes / ratio), full):
            try:
                outcome = f"{milliseconds(training, True):.0f} ms"
            except torch.OutOfMemoryError:
                outcome = "out of memory"
        training.optimizer.zero_grad()
        print(f"{ratio}x {'a full card' if full else 'the cap'}: {outcome}", flush=True)


def period(training: Any, cap_bytes: int, fill_the_card: bool) -> tuple[list[float], float]:
    """The usual steps' time over that of torch's allocator with room, and the long step's ms."""
    ratios = []
    for _ in range((JOB["PERIOD"] - 1) // TURN_STEPS):
        with capped(cap_bytes, fill_the_card):
            ours_ms = usual(training)
        ratios.append(ours_ms / usual_under(None, training))
    with capped(cap_bytes, fill_the_card):
        return ratios, milliseconds(training, True)


def bus_speed() -> None:
    """It differs between hosts with the same card, and bounds a step that spills."""
    torch.cuda.empty_cache()
    with capped(1, False):
        spilled = torch.zeros(GIB, device="cuda")
    seconds = min(timeit.repeat(lambda: spilled.sum().item(), number=1))
    print(f"A kernel reads host pages at {spilled.nbytes / seconds / 1e9:.1f} GB/s.")


def measure(training: Any, config: str) -> None:
    trace = record(training)
    long_ms = min(milliseconds(training, True) for _ in range(3))
    usual_ms = usual(training)
    print(f"With room: {usual_ms:.1f} ms, and {long_ms:.0f} ms for the long step, which needs")
    print(f"{trace.peak_requested_bytes / GIB:.2f} GiB.\n")
    print("| Needs | First long step | Later ones | Others | Most spilled so far | Replay |")
    print("|---|--:|--:|--:|--:|--:|")
    for ratio, full in sorted(CASES):
        cap_bytes = int(trace.peak_requested_bytes / ratio)
        torch.cuda.empty_cache()
        with capped(cap_bytes, full):
            usual(training)
            first_ms = milliseconds(training, True)
        periods = [period(training, cap_bytes, full) for _ in range(LATER_PEAKS)]
        others = difference([one for ratios, _ in periods for one in ratios])
        later = ", ".join(f"{later_ms / long_ms:.2f}x" for _, later_ms in periods)
        predicted = replay.replay(trace, configs.parse(config), cap_bytes)
        print(
            f"| {ratio}x {'a full card' if full else 'the cap'} | {first_ms / long_ms:.2f}x "
            f"| {later} | {others} "
            f"| {adapter.spilled_bytes(0)[1] / GIB:.2f} GiB "
            f"| {predicted.peak_spilled_bytes / GIB:.2f} GiB |",
            flush=True,
        )
    torch.cuda.empty_cache()
    ratios = [usual(training) / usual_under("backend:vmm", training) for _ in range(20)]
    print(f"With room, a usual step with `spill` against one without: {difference(ratios)}")
    bus_speed()


if __name__ == "__main__":
    if served := adapter.served_config():
        measure(JOB["Training"](), served)
    else:
        try_without_spill(JOB["Training"]())
