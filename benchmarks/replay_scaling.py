"""Shows that the time and memory of replay grow linearly with the length of the trace.

python benchmarks/replay_scaling.py [--events 2000000]
"""

import argparse
import itertools
import multiprocessing
import random
import resource
import tempfile
import time
from pathlib import Path

from autotune import configs, traces
from autotune.replay import USUAL_CONFIGS, replay
from autotune.units import format_size

BLOCKS_PER_STEP = 1000


def write_trace(path: Path, events: int) -> None:
    """Steps that stack up activations of a new length each time, then free them in reverse."""
    generator = random.Random(0)
    widths = generator.choices([4, 64, 2048, 8192, 32768], k=BLOCKS_PER_STEP)
    with path.open("w") as file:
        file.write("op,id,bytes,stream,step_us\n")
        for first in range(0, events // 2, BLOCKS_PER_STEP):
            tokens = generator.randrange(256, 2048)
            file.writelines(f"a,{first + i},{tokens * w},0,\n" for i, w in enumerate(widths))
            file.writelines(f"f,{first + i},,,\n" for i in reversed(range(BLOCKS_PER_STEP)))
            file.write("s,,,,300000\n")


def measure(path: Path) -> None:
    """Runs in a process of its own, so that its peak memory is its own too."""
    started = time.process_time()
    trace = traces.load(path)
    marks = [started, time.process_time()]
    for text in USUAL_CONFIGS:
        replay(trace, configs.parse(text))
        marks.append(time.process_time())
    seconds = [f"{end - start:.2f} s" for start, end in itertools.pairwise(marks)]
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"| {trace.events:,} | {' | '.join(seconds)} | {format_size(peak_bytes)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=2_000_000, help="of the shorter trace")
    events = parser.parse_args().events
    print("| Events | Reading | Torch's default | Expandable | `vmm` | Peak memory |")
    print("|---:" * 6 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.csv"
        for length in (events, 10 * events):
            write_trace(path, length)
            process = multiprocessing.get_context("spawn").Process(target=measure, args=(path,))
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
