"""Trains GPT-NeoX 410M, and parks its wide activations on the host through a second stream."""

import argparse
import random

import torch
from transformers import AutoModelForCausalLM, GPTNeoXConfig

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

random.seed(0)
torch.manual_seed(0)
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
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
model.train()
copier = torch.cuda.Stream()


def offload(tensor: torch.Tensor) -> torch.Tensor:
    if not (tensor.is_cuda and tensor.dim() == 3 and tensor.shape[-1] == config.intermediate_size):
        return tensor
    parked = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    copier.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(copier):
        parked.copy_(tensor, non_blocking=True)
    tensor.record_stream(copier)
    return parked


def fetch(saved: torch.Tensor) -> torch.Tensor:
    if not saved.is_pinned():
        return saved
    with torch.cuda.stream(copier):
        tensor = saved.to("cuda", non_blocking=True)
    torch.cuda.current_stream().wait_stream(copier)
    tensor.record_stream(torch.cuda.current_stream())
    return tensor


for step in range(1, args.steps + 1):
    lengths = torch.tensor([min(2048, 16 + int(random.lognormvariate(6.1, 0.7))) for _ in range(4)])
    tokens = torch.randint(config.vocab_size, (len(lengths), int(lengths.max())))
    labels = tokens.masked_fill(torch.arange(tokens.shape[1]) >= lengths[:, None], -100)
    with torch.autograd.graph.saved_tensors_hooks(offload, fetch):
        loss = model(input_ids=tokens.cuda(), labels=labels.cuda()).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 or step == args.steps:
        peak = torch.cuda.max_memory_reserved()
        print(f"step {step} loss {loss.item():.5f} peak_reserved_bytes {peak}", flush=True)
