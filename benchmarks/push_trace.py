"""Finds the smallest memory cap at which this process's allocator serves a trace on the GPU.

Usage: python push_trace.py TRACE FIRST_GUESS_BYTES. Prints the cap and the retries under it.
"""

import sys
from pathlib import Path

import torch

from autotune import traces
from autotune.traces import Trace

RESOLUTION = 0.001  # Of the trace's live peak.


def retries_under(trace: Trace, cap_bytes: int, streams: list[torch.cuda.Stream]) -> int | None:
    """None if the trace does not finish."""
    torch.cuda.empty_cache()
    torch.cuda.reset_accumulated_memory_stats()
    torch.cuda.set_per_process_memory_fraction(cap_bytes / torch.cuda.mem_get_info()[1])
    sizes, stream_of = trace.column("block_bytes"), trace.column("block_streams")
    live, current = {}, -1
    try:
        for op, block in zip(bytes(trace.column("ops")), trace.column("blocks"), strict=True):
            if op == ord("a"):
                if stream_of[block] != current:
                    torch.cuda.set_stream(streams[current := stream_of[block]])
                live[block] = torch.empty(sizes[block], dtype=torch.uint8, device="cuda")
            elif op == ord("f"):
                del live[block]
    except torch.OutOfMemoryError:
        return None
    return int(torch.cuda.memory_stats()["num_alloc_retries"])


def smallest_cap(trace: Trace, guess_bytes: int) -> tuple[int, int]:
    """A cap that works, while one that is RESOLUTION smaller does not."""
    streams = [torch.cuda.Stream() for _ in range(trace.streams)]
    resolution = int(trace.peak_requested_bytes * RESOLUTION)
    fails, works, retries, cap, stride = 0, 0, 0, guess_bytes, resolution
    while not (fails and works and works - fails <= resolution):
        found = retries_under(trace, cap, streams)
        if found is None:
            fails = cap
        else:
            works, retries = cap, found
        cap = (fails + works) // 2 if fails and works else cap + (stride if fails else -stride)
        stride *= 2
    return works, retries


if __name__ == "__main__":
    print(*smallest_cap(traces.load(Path(sys.argv[1])), int(sys.argv[2])))
