"""Trains GPT-NeoX 410M from random weights with Hugging Face's Trainer."""

import random

import torch
from transformers import (
    AutoModelForCausalLM,
    GPTNeoXConfig,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(args.seed)
# cuDNN attention builds a plan for each new sequence length, which is slow.
torch.backends.cuda.enable_cudnn_sdp(False)

config = GPTNeoXConfig(
    vocab_size=50304,
    hidden_size=1024,
    intermediate_size=4096,
    num_hidden_layers=24,
    num_attention_heads=16,
    use_cache=False,
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config)
lengths = [min(2048, 16 + int(random.lognormvariate(5.9, 0.7))) for _ in range(2000)]
samples = [torch.randint(config.vocab_size, (length,)) for length in lengths]


def collate(batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    labels = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


trainer = Trainer(model=model, args=args, train_dataset=samples, data_collator=collate)
trainer.train()
trainer.save_model()
