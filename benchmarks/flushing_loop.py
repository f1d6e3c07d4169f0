"""Milliseconds a step for a job that generates, trains, and empties the cache after each.

Run it with AUTOTUNE_ALLOC_CONF=backend:vmm, and with expandable segments.
"""

import random
import time

import torch
from torch import nn

STEPS, WARM_UP_STEPS = 80, 10

random.seed(0)
torch.manual_seed(0)
torch.set_default_device("cuda")
torch.backends.cuda.matmul.allow_tf32 = True
policy, reference = (
    nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.GELU())))
    for _ in range(2)
)
optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-5)


def generate(chunks: int) -> torch.Tensor:
    cache = [torch.zeros(64, 0, 1024) for _ in range(4)]
    for _ in range(chunks):
        new = torch.randn(64, 24, 1024)
        for layer, old in enumerate(cache):
            cache[layer] = torch.cat([old, new], 1)
    return cache[0][:8].reshape(-1, 1024).clone()


for step in range(-WARM_UP_STEPS, STEPS):
    if step == 0:
        started = time.perf_counter()
    batch = generate(random.randint(6, 10))
    torch.cuda.empty_cache()
    with torch.no_grad():
        target = reference(batch)
    (policy(batch) - target).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.empty_cache()
torch.cuda.synchronize()
print(
    f"{torch.cuda.get_allocator_backend()}: {(time.perf_counter() - started) / STEPS * 1000:.2f} ms"
    f" a step, {torch.cuda.max_memory_reserved() >> 20} MiB reserved"
)
