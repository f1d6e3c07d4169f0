"""The smallest memory cap under which each allocator finishes each example job's trace.

Usage: python benchmarks/memory_caps.py [JOB ...]
Replay gives a first guess, and the real allocators on the GPU decide.
"""

import os
import subprocess
import sys
from pathlib import Path

import examples

from autotune import configs, replay, traces
from autotune.files import write_atomic


def measure(job: str, label: str, config: configs.Config) -> str:
    kept = examples.RESULTS / job / f"cap-{label}.txt"
    trace = traces.load(examples.trace_path(job))
    if not kept.exists():
        like = config if config.replayable else configs.parse(configs.EXPANDABLE)
        guess_bytes = replay.smallest_capacity(trace, like) + (1 << 20)
        command = [sys.executable, str(Path(__file__).with_name("push_trace.py")), str(trace.path)]
        environment = os.environ | configs.environment(config)
        write_atomic(kept, subprocess.check_output([*command, str(guess_bytes)], env=environment))
    cap_bytes, retries = map(int, kept.read_text().split())
    cell = f"{cap_bytes / 2**30:.2f} GiB, {cap_bytes / trace.peak_requested_bytes:.3f}x"
    return cell if config.backend == "cudaMallocAsync" else f"{cell}, {retries}"  # It counts none.


def main() -> None:
    labels = ["default", "expandable", "cudaMallocAsync", "tuned"]
    print("| Job |", " | ".join(f"{label}: cap, retries" for label in labels), "|")
    print("|---|--:|--:|--:|--:|")
    for job in sys.argv[1:] or examples.NAMES:
        allocators = examples.allocators(job)
        cells = [measure(job, label, configs.parse(allocators[label])) for label in labels]
        print(f"| {job} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
