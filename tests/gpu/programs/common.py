"""What the GPU programs share. `python PROGRAM.py NAME ...` runs those functions of a program."""

import gc
import hashlib
import os
import sys
import traceback

import torch
from torch import nn

MIB = 1 << 20


def block(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 4096), nn.GELU(), nn.Linear(4096, 256))


def train(model, steps=6):
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for step in range(steps):
        loss = model(torch.randn(500 + 3777 * (step % 5), 256, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0]


def limit(mib):
    torch.cuda.set_per_process_memory_fraction((mib * MIB + 1) / torch.cuda.mem_get_info()[1])


def flush():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def deterministic():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)


def digest(model):
    values = torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()


def main(functions):
    """A failure does not hide those after it, since a process is slow to start."""
    failed = []
    for name in sys.argv[1:]:
        try:
            functions[name]()
        except BaseException:
            traceback.print_exc()
            failed.append(name)
        torch.cuda.set_per_process_memory_fraction(1.0)
        flush()
    functions["alive_at_exit"] = block(4)
    print(torch.cuda.get_allocator_backend())
    sys.exit(f"failed: {failed}" if failed else 0)
