"""Trains GPT-NeoX 1.4B from random weights on samples of 512 tokens, in micro-batches."""

import argparse

import torch
from transformers import AutoModelForCausalLM, GPTNeoXConfig

TOKENS = 512


def build():
    torch.manual_seed(0)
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
    return model.train(), torch.optim.AdamW(model.parameters(), lr=1e-5)


def train_step(model, optimizer, batch, accumulate):
    tokens = torch.randint(model.config.vocab_size, (batch * accumulate, TOKENS)).cuda()
    total = 0
    for part in tokens.split(batch):
        loss = model(input_ids=part, labels=part).loss / accumulate
        loss.backward()
        total += loss.detach()
    optimizer.step()
    optimizer.zero_grad()
    return total


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--accumulate", type=int, default=8)
    parser.add_argument("--checkpointing", action="store_true")
    args = parser.parse_args()

    model, optimizer = build()
    if args.checkpointing:
        model.gradient_checkpointing_enable()
    for step in range(1, args.steps + 1):
        loss = train_step(model, optimizer, args.batch, args.accumulate)
        if step % 10 == 0 or step == args.steps:
            peak = torch.cuda.max_memory_reserved()
            print(f"step {step} loss {loss.item():.5f} peak_reserved_bytes {peak}", flush=True)


if __name__ == "__main__":
    main()
