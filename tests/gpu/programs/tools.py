"""Torch's tools for looking at memory."""

import os
import pickle

import pytest
import torch
from common import MIB, block, flush, limit, main
from torch.cuda import _memory_viz

from autotune.runtime.activate import adapter


def profiler():
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        kept = block(64)
    assert max(event.device_memory_usage for event in profile.key_averages()) == kept.numel()


def observer():
    seen = []
    torch.cuda.init()
    torch._C._cuda_attach_out_of_memory_observer(
        lambda _device, size, *_: seen.append((size, len(torch.cuda.memory_snapshot())))
    )
    limit(256)
    kept = block(100)
    with pytest.raises(torch.OutOfMemoryError):
        block(200)
    assert len(seen) == 1
    assert seen[0][0] == 2 * kept.numel() and seen[0][1] > 0


def pools_and_pending_frees():
    small, large, side = torch.empty(8, device="cuda"), block(64), torch.cuda.Stream()
    figures = torch.cuda.memory_stats()
    assert figures["requested_bytes.small_pool.current"] == small.nbytes
    assert figures["requested_bytes.large_pool.current"] == large.nbytes
    assert figures["segment.all.current"] >= 2
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
    large.record_stream(side)
    del large
    figures = torch.cuda.memory_stats()
    assert figures["active_bytes.all.current"] == figures["allocated_bytes.all.current"] + 64 * MIB


def caching_off():
    earlier = block(16)
    before = torch.cuda.memory_reserved()
    torch.cuda.memory.caching_allocator_enable(False)
    later = block(64).fill_(1)
    assert torch.cuda.memory_reserved() == before
    del earlier
    torch.cuda.memory.caching_allocator_enable(True)
    assert later.min() == 1


def snapshot():
    """Leaves a snapshot with a stitched block in it, and prints the run's peak."""
    torch.cuda.memory._record_memory_history()
    torch.cuda.reset_peak_memory_stats()
    first, between, second = block(64), block(16), block(64)
    del first, second
    stitched = block(128)
    block(300)
    taken = torch.cuda.memory._snapshot()
    torch.cuda.memory._record_memory_history(enabled=None)
    assert sum(each["total_size"] for each in taken["segments"]) == torch.cuda.memory_reserved()
    blocks = {each["address"]: each for segment in taken["segments"] for each in segment["blocks"]}
    for tensor in (between, stitched):
        assert blocks[tensor.data_ptr()]["requested_size"] == tensor.nbytes
        assert "snapshot" in [frame["name"] for frame in blocks[tensor.data_ptr()]["frames"]]
    assert "total_allocated" in _memory_viz.segsum(taken)
    assert "entries" in _memory_viz.trace(taken)
    with open(os.environ["SNAPSHOT"], "wb") as file:  # noqa: PTH123
        pickle.dump(taken, file)
    print(torch.cuda.memory_stats()["requested_bytes.all.peak"])


def switching():
    """Each allocator frees its own blocks, whichever serves at the time."""
    tensors = []
    for tag, config in enumerate(["backend:vmm", None, "backend:vmm,page_size:8MiB"] * 2):
        adapter.switch(config)
        tensors.append(block(40).fill_(tag))
        block(24).fill_(99)
    assert [tensor.max().item() for tensor in tensors] == list(range(6))
    assert torch.cuda.memory_allocated() == 240 * MIB
    tensors.clear()
    flush()
    assert torch.cuda.memory_reserved() == 0


if __name__ == "__main__":
    main(globals())
