"""Programs that need more than their share of the card. Run them with `spill:2GiB`."""

import io

import pytest
import streams
import torch
from common import MIB, block, deterministic, digest, flush, limit, main, network

from autotune.runtime.activate import adapter


def on_the_host():
    return adapter.spilled_bytes(0)[0]


def shortfall():
    limit(256)
    kept, split = block(160).fill_(1), block(160).fill_(2)
    assert (on_the_host(), torch.cuda.memory_reserved()) == (64 * MIB, 256 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match="Spilled to the host: 64"):
        block(4096)
    del kept
    again = block(128)
    assert on_the_host() == 64 * MIB
    assert again.copy_(split[32 * MIB :]).min() == 2
    del split
    assert on_the_host() == 0


def copies():
    """The driver's copies and fills, over a tensor that is partly on the host."""
    limit(64)
    source = torch.randint(0, 256, (128 * MIB,), dtype=torch.uint8)
    for host in (source, source.pin_memory()):
        split = block(128).copy_(host, non_blocking=True)
        assert on_the_host() == 64 * MIB
        assert torch.equal(split.cpu(), source)
        assert torch.equal(split.clone().cpu(), source)
        assert torch.equal(split[100 * MIB :].cpu(), source[100 * MIB :])
        assert not split.zero_().cpu().any()
        del split


def large_pages():
    """A large tensor gets host pages above `page_size`, which smaller ones then share."""
    limit(64)
    for sizes in ([1600], [70, 300, 34, 900, 200]):
        tensors = [block(mib).fill_(number) for number, mib in enumerate(sizes, 1)]
        assert on_the_host() == (sum(sizes) - 64) * MIB
        assert all((each.cpu() == number).all() for number, each in enumerate(tensors, 1))
        del tensors


def stress():
    limit(48)
    streams.stress()
    assert adapter.spilled_bytes(0)[1] > 0


def weights():
    """Prints the weights after a run with room, and after one whose optimizer is on the host."""
    deterministic()
    for squeezed in (False, True):
        model = network().cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(12):
            loss = model(torch.randn(500 + 3777 * (step % 5), 256, device="cuda")).square().mean()
            loss.backward()
            if squeezed and step == 0:
                flush()
                limit(torch.cuda.memory_reserved() // MIB + 1)
                ballast = []
                while not on_the_host():
                    ballast.append(block(2))
            optimizer.step()
            optimizer.zero_grad()
            if squeezed and step == 0:
                ballast.clear()
                assert on_the_host() >= 15 * MIB
            if squeezed and step == 6:
                model, optimizer = _through_a_checkpoint(model, optimizer)
        print(digest(model))
        del model, optimizer, loss


def _through_a_checkpoint(model, optimizer):
    file = io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    file.seek(0)
    with torch.random.fork_rng():
        model = network().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for part, state in zip((model, optimizer), torch.load(file), strict=True):
        part.load_state_dict(state)
    return model, optimizer


if __name__ == "__main__":
    main(globals())
