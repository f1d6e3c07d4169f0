"""Fine-tunes GPT-NeoX-20B (random weights) with LoRA and recomputation."""

import argparse
import random

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GPTNeoXConfig

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=18)
args = parser.parse_args()

random.seed(0)
torch.manual_seed(0)
# cuDNN attention builds a plan for each new sequence length, which is slow.
torch.backends.cuda.enable_cudnn_sdp(False)

config = GPTNeoXConfig(
    vocab_size=50432,
    hidden_size=6144,
    intermediate_size=24576,
    num_hidden_layers=44,
    num_attention_heads=64,
    use_cache=False,
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
model = get_peft_model(model, LoraConfig(r=16, target_modules=["query_key_value", "dense"]))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
model.train()


for step in range(1, args.steps + 1):
    lengths = torch.tensor([min(2048, 16 + int(random.lognormvariate(6.1, 0.7))) for _ in range(4)])
    tokens = torch.randint(config.vocab_size, (len(lengths), int(lengths.max())))
    labels = tokens.masked_fill(torch.arange(tokens.shape[1]) >= lengths[:, None], -100)
    loss = model(input_ids=tokens.cuda(), labels=labels.cuda()).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 or step == args.steps:
        peak = torch.cuda.max_memory_reserved()
        print(f"step {step} loss {loss.item():.5f} peak_reserved_bytes {peak}", flush=True)
