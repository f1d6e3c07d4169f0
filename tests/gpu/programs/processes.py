"""CUDA tensors that are sent to another process."""

import torch
from common import MIB, block, flush, main


def _add_one(inbox, outbox):
    for tensor in iter(inbox.get, None):
        outbox.put(int(tensor.add_(1).max()))
        del tensor
    outbox.put("done")


def sending():
    context = torch.multiprocessing.get_context("spawn")
    inbox, outbox = context.Queue(), context.Queue()
    child = context.Process(target=_add_one, args=(inbox, outbox), daemon=True)
    child.start()
    first, between, second = block(64), block(16), block(64)
    del first, second
    stitched, small = block(128), torch.empty(100, dtype=torch.uint8, device="cuda")
    for tag, tensor in enumerate((between, stitched, small, stitched[70 * MIB :])):
        inbox.put(tensor.fill_(tag))
        assert outbox.get(timeout=120) == tag + 1
        assert tensor.min() == tag + 1
    del between, stitched, small, tensor
    inbox.put(None)
    assert outbox.get(timeout=120) == "done"
    child.join()
    assert child.exitcode == 0
    torch.cuda.ipc_collect()
    flush()
    assert torch.cuda.memory_reserved() == 0


if __name__ == "__main__":
    main(globals())
