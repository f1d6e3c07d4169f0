"""Trains a small Mixtral. The batch is fixed, but each expert's share of it changes every step."""

import argparse

import torch
from transformers import AutoModelForCausalLM, MixtralConfig

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

torch.manual_seed(0)

config = MixtralConfig(
    vocab_size=32000,
    hidden_size=1024,
    intermediate_size=3584,
    num_hidden_layers=8,
    num_attention_heads=16,
    num_key_value_heads=4,
    num_local_experts=8,
    use_cache=False,
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, experts_implementation="eager"
    )
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
model.train()


for step in range(1, args.steps + 1):
    tokens = torch.randint(config.vocab_size, (16, 1024)).cuda()
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 or step == args.steps:
        peak = torch.cuda.max_memory_reserved()
        print(f"step {step} loss {loss.item():.5f} peak_reserved_bytes {peak}", flush=True)
