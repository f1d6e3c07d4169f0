"""Finds the smallest memory cap at which this process's allocator serves a trace on the GPU.

Usage: python push_trace.py TRACE FIRST_GUESS_BYTES. Prints the cap and the retries under it.
"""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from autotune import traces
from autotune.traces import Trace

RESOLUTION = 0.001  # Of the trace's live peak.


@contextlib.contextmanager
def capped(cap_bytes: int) -> Iterator[None]:
    """A fraction limits only the live bytes of cudaMallocAsync, so there the card is filled up."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    free_bytes, card_bytes = torch.cuda.mem_get_info()
    if torch.cuda.get_allocator_backend() != "cudaMallocAsync":
        torch.cuda.set_per_process_memory_fraction(cap_bytes / card_bytes)
        yield
        return
    driver, ballast = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    if cap_bytes >= free_bytes or driver.cuMemAlloc_v2(
        ctypes.byref(ballast), ctypes.c_size_t(free_bytes - cap_bytes)
    ):
        sys.exit(f"Cannot leave exactly {cap_bytes} of the card's {free_bytes} free bytes.")
    try:
        yield
    finally:
        driver.cuMemFree_v2(ballast)


def push(trace: Trace, streams: list[torch.cuda.Stream]) -> None:
    sizes, stream_of = trace.column("block_bytes"), trace.column("block_streams")
    live, current = {}, -1
    for op, block in zip(bytes(trace.column("ops")), trace.column("blocks"), strict=True):
        if op == ord("a"):
            if stream_of[block] != current:
                torch.cuda.set_stream(streams[current := stream_of[block]])
            live[block] = torch.empty(sizes[block], dtype=torch.uint8, device="cuda")
        elif op == ord("f"):
            del live[block]


def retries_under(trace: Trace, cap_bytes: int, streams: list[torch.cuda.Stream]) -> int | None:
    """None if the trace does not finish."""
    with capped(cap_bytes):
        torch.cuda.reset_accumulated_memory_stats()
        try:
            push(trace, streams)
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
