"""Trains an LSTM language model. Steps are short, and the logits change size every step."""

import argparse
import random

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=90)
args = parser.parse_args()

random.seed(0)
torch.manual_seed(0)

VOCABULARY, WIDTH, BATCH = 32000, 1024, 48
with torch.device("cuda"):
    embedding = nn.Embedding(VOCABULARY, WIDTH)
    lstm = nn.LSTM(WIDTH, WIDTH, num_layers=3)
    head = nn.Linear(WIDTH, VOCABULARY)
optimizer = torch.optim.Adam(nn.ModuleList([embedding, lstm, head]).parameters(), lr=1e-4)


for step in range(1, args.steps + 1):
    length = min(512, 16 + int(random.lognormvariate(5.2, 0.45)))
    tokens = torch.randint(VOCABULARY, (length + 1, BATCH)).cuda()
    states, _ = lstm(embedding(tokens[:-1]))
    loss = nn.functional.cross_entropy(head(states).flatten(0, 1), tokens[1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 or step == args.steps:
        peak = torch.cuda.max_memory_reserved()
        print(f"step {step} loss {loss.item():.5f} peak_reserved_bytes {peak}", flush=True)
