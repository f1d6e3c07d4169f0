"""Small torch programs for the bundled allocator. `python scenarios.py NAME` runs one."""

import gc
import hashlib
import multiprocessing
import os
import random
import sys
import tempfile
import threading

import pytest
import torch
from torch import nn

MIB = 1 << 20
REFUSAL = "not supported by the autotune allocator|does not yet support"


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
    torch.cuda.set_per_process_memory_fraction(1000 * MIB / torch.cuda.mem_get_info()[1])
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


def streams():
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


def stitching():
    first, between, second = block(64), block(16).fill_(3), block(64)
    del first, second
    reserved = torch.cuda.memory_reserved()
    stitched = block(128).fill_(5)
    assert torch.cuda.memory_reserved() == reserved
    assert stitched.cpu().unique().tolist() == [5]
    assert between.cpu().unique().tolist() == [3]


def weights():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    model = network().cuda()
    train(model, steps=30)
    values = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    print(hashlib.sha256(values.numpy().tobytes()).hexdigest())


def graph():
    model, batch = network().cuda(), torch.randn(4096, 256, device="cuda")
    captured = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(batch)
        with torch.cuda.graph(captured):
            output = model(batch)
        for _ in range(3):
            torch.cuda.empty_cache()
            bystander = block(64).fill_(9)
            batch.normal_()
            captured.replay()
            torch.testing.assert_close(output, model(batch))
            assert bystander.min() == bystander.max() == 9
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    del captured, output
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved


def graph_refused():
    with pytest.raises(RuntimeError, match=REFUSAL), torch.cuda.graph(torch.cuda.CUDAGraph()):
        block(1)


def compiled():
    train(torch.compile(network().cuda(), dynamic=True))


def refusals():
    with pytest.raises(RuntimeError, match=REFUSAL):
        block(1).untyped_storage()._share_cuda_()
    with pytest.raises(RuntimeError, match=REFUSAL):
        torch.cuda.memory_snapshot()
    double = torch.compile(lambda x: x * 2, mode="reduce-overhead")
    with pytest.raises(RuntimeError, match=REFUSAL):
        for _ in range(3):
            double(torch.ones(8, device="cuda"))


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


def distributed():
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    with tempfile.TemporaryDirectory() as folder:
        torch.cuda.set_device(0)
        torch.distributed.init_process_group("nccl", f"file://{folder}/store", world_size=1, rank=0)
        train(nn.parallel.DistributedDataParallel(network().cuda()))
        train(FullyShardedDataParallel(network().cuda()))
        train(fully_shard(network().cuda()))
        torch.distributed.destroy_process_group()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network()

        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(max_steps=4, devices=1, barebones=True, accelerator="gpu")
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(64, 256), batch_size=8))
    assert trainer.global_step == 4


def trainer():
    import transformers

    config = transformers.GPTNeoXConfig(
        vocab_size=128, hidden_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    with tempfile.TemporaryDirectory() as folder:
        result = transformers.Trainer(
            transformers.GPTNeoXForCausalLM(config),
            transformers.TrainingArguments(folder, max_steps=4, report_to="none"),
            train_dataset=[{"input_ids": torch.arange(32), "labels": torch.arange(32)}] * 64,
        ).train()
    assert result.global_step == 4


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
    alive_at_exit = block(4)
    print(torch.cuda.get_allocator_backend())
