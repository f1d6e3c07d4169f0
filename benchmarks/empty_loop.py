"""Microseconds for one `torch.empty` and its free on the GPU, under this process's allocator.

Run it once plainly, and once with AUTOTUNE_ALLOC_CONF=backend:vmm.
"""

import timeit

import torch

CALLS = 50_000
device = torch.device("cuda", 0)
for size in (1 << 10, 4 << 20):
    timer = timeit.Timer("torch.empty(size, dtype=torch.uint8, device=device)", globals=globals())
    microseconds = min(timer.repeat(5, CALLS)) / CALLS * 1e6
    print(f"{torch.cuda.get_allocator_backend()}: {size} bytes, {microseconds:.2f} us")
