"""What every training script needs of an allocator."""

import multiprocessing

import pytest
import torch
from common import MIB, block, deterministic, digest, limit, main, network, train
from torch import nn


def statistics():
    tensor = block(100)
    assert torch.cuda.memory_allocated() == 100 * MIB <= torch.cuda.memory_reserved()
    if hasattr(torch.accelerator, "memory_allocated"):
        assert torch.accelerator.memory_allocated() == 100 * MIB
    assert "Allocated memory" in torch.cuda.memory_summary()
    del tensor
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0 < torch.cuda.max_memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_reserved() == 0
    assert block(0).numel() == 0


def out_of_memory():
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\."):
        block(8 << 20)
    limit(1000)
    kept, size = block(300).fill_(7), 3200
    while True:
        try:
            block(size).fill_(1)
            break
        except torch.OutOfMemoryError:
            size //= 2
    assert size == 400
    assert kept.min() == kept.max() == 7


def cudnn_benchmark():
    torch.backends.cudnn.benchmark = True
    layer, images = nn.Conv2d(16, 32, 3), torch.randn(8, 16, 64, 64)
    expected = layer(images)
    actual = layer.cuda()(images.cuda())
    actual.sum().backward()
    torch.testing.assert_close(actual.cpu(), expected, atol=0.01, rtol=0.01)


def stitching():
    first, between, second = block(64), block(16).fill_(3), block(64)
    del first, second
    reserved = torch.cuda.memory_reserved()
    stitched = block(128).fill_(5)
    assert torch.cuda.memory_reserved() == reserved
    assert stitched.cpu().unique().tolist() == [5]
    assert between.cpu().unique().tolist() == [3]


def growing_cache():
    """Sizes that keep rising beside large weights, as in generation, come from new pages."""
    weights = block(2048).fill_(9)
    cache = [block(2).fill_(layer) for layer in range(16)]
    for _ in range(300):
        for layer, old in enumerate(cache):
            cache[layer] = torch.cat([old, old[: MIB // 16]])
    assert all(kept.min() == kept.max() == layer for layer, kept in enumerate(cache))
    assert weights.min() == weights.max() == 9
    assert torch.cuda.max_memory_reserved() < 1.07 * torch.cuda.max_memory_allocated()


def weights():
    deterministic()
    model = network().cuda()
    train(model, steps=30)
    print(digest(model))


def loader():
    model = network().cuda()
    for batch in torch.utils.data.DataLoader(
        torch.ones(64, 256), batch_size=8, num_workers=2, pin_memory=True
    ):
        assert model(batch.cuda(non_blocking=True)).isfinite().all()


def fork():
    child = multiprocessing.get_context("fork").Process(target=statistics)
    child.start()
    child.join()
    assert child.exitcode == 0


if __name__ == "__main__":
    main(globals())
