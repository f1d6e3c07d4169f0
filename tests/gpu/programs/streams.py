"""Programs that give wrong data, or fail, if memory passes between streams carelessly."""

import ctypes
import random
import threading

import torch
from common import MIB, block, limit, main


def stress():
    """Kernels lag far behind the host, so memory that is reused too early reads back wrong."""
    pool = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    verdicts = []

    def work(seed):
        dice, live = random.Random(seed), []
        for tag in range(seed * 1000, seed * 1000 + 400):
            with torch.cuda.stream(dice.choice(pool)):
                torch.cuda._sleep(dice.randrange(1_000_000))
                size = dice.randrange(1, 1 << dice.choice([10, 20, 23, 24]))
                tensor = torch.full((size,), tag, dtype=torch.int32, device="cuda")
                live.append((tensor, tag, torch.cuda.current_stream().record_event()))
            if len(live) > 12:
                tensor, expected, written = live.pop(dice.randrange(len(live)))
                with torch.cuda.stream(reader := dice.choice(pool)):
                    reader.wait_event(written)
                    torch.cuda._sleep(dice.randrange(1_000_000))
                    verdicts.append((tensor == expected).all())
                    tensor.record_stream(reader)
            if tag % 250 == 0:
                torch.cuda.empty_cache()

    threads = [threading.Thread(target=work, args=(seed,)) for seed in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert torch.stack(verdicts).sum() == 2 * (400 - 12)


def quiet_consumer():
    """A copy stream that never allocates still reads a block that has been freed."""
    copier, third = torch.cuda.Stream(), torch.cuda.Stream()
    host = torch.zeros(64 * MIB, dtype=torch.uint8).pin_memory()
    torch.cuda._sleep(1)
    source = block(64).fill_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(copier):
        torch.cuda._sleep(2_000_000_000)
        host.copy_(source, non_blocking=True)
    del source
    with torch.cuda.stream(third):
        block(64).fill_(2)
    torch.cuda.current_stream().wait_stream(copier)
    torch.cuda.synchronize()
    assert host.unique().tolist() == [1]


def destroyed_stream():
    torch.cuda.synchronize()
    driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        tensor = block(512).fill_(1)
    torch.cuda.synchronize()
    del tensor
    assert driver.cuStreamDestroy_v2(handle) == 0
    limit(768)
    assert block(512).fill_(2).min() == 2


if __name__ == "__main__":
    main(globals())
