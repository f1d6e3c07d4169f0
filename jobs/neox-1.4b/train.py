"""Trains GPT-NeoX 1.4B from random weights, on batches padded to their longest sample."""

import argparse
import random

import torch
from transformers import AutoModelForCausalLM, GPTNeoXConfig

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=60)
args = parser.parse_args()

random.seed(0)
torch.manual_seed(0)
# cuDNN attention builds a plan for each new sequence length, which is slow.
torch.backends.cuda.enable_cudnn_sdp(False)

config = GPTNeoXConfig(
    vocab_size=50304,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=24,
    num_attention_heads=16,
    use_cache=False,
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
model.train()


for step in range(1, args.steps + 1):
    lengths = torch.tensor([min(2048, 16 + int(random.lognormvariate(5.9, 0.7))) for _ in range(8)])
    tokens = torch.randint(config.vocab_size, (len(lengths), int(lengths.max())))
    labels = tokens.masked_fill(torch.arange(tokens.shape[1]) >= lengths[:, None], -100)
    loss = model(input_ids=tokens.cuda(), labels=labels.cuda()).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 or step == args.steps:
        peak = torch.cuda.max_memory_reserved()
        print(f"step {step} loss {loss.item():.5f} peak_reserved_bytes {peak}", flush=True)
