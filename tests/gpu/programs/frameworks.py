"""The libraries that people train with."""

import tempfile

import torch
from common import main, network, train
from torch import nn


def compiled():
    train(torch.compile(network().cuda(), dynamic=True))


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
    main(globals())
