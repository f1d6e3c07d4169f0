"""Trains GPT-NeoX 1.4B from random weights. One batch in fifty is four times the usual length."""

import argparse

import torch
from transformers import AutoModelForCausalLM, GPTNeoXConfig

PERIOD, SAMPLES, USUAL_TOKENS, LONG_TOKENS = 50, 32, 128, 512


class Training:
    def __init__(self) -> None:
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
            self.model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)

    def step(self, long: bool) -> torch.Tensor:
        shape = (SAMPLES, LONG_TOKENS if long else USUAL_TOKENS)
        tokens = torch.randint(self.model.config.vocab_size, shape, device="cuda")
        loss = self.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    training = Training()
    for step in range(1, parser.parse_args().steps + 1):
        loss = training.step(long=step % PERIOD == 20)
        if step % 10 == 0:
            print(f"step {step} loss {loss.item():.5f}", flush=True)
