"""Trains a compiled GPT-2, and now and then evaluates it and saves it over out/model.pt."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--first-eval", type=int, default=30)
parser.add_argument("--eval-every", type=int, default=100)
parser.add_argument("--layers", type=int, default=12)
parser.add_argument("--batch", type=int, default=12)
parser.add_argument("--length", type=int, default=1024)
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()

VOCABULARY, WIDTH, HEADS = 50304, 768, 12
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        query, key, value = self.attend(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(heads.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.zeros(args.length, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(args.layers)), nn.LayerNorm(WIDTH))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            hidden = self.blocks(self.tokens(tokens[:, :-1]) + self.positions)
            logits = functional.linear(hidden, self.tokens.weight)
            return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def batch(rows):
    return torch.randint(VOCABULARY, (rows, args.length + 1), device=device)


@torch.no_grad()
def evaluate():
    model.eval()
    with torch.compiler.set_stance("force_eager"):  # Too short to repay a second compilation.
        loss = sum(model(batch(args.batch * 3 // 2)) for _ in range(4)) / 4
    model.train()
    return loss.item()


with torch.device(device):
    model = Model()
for block in model.blocks[:-1]:
    block.compile()  # The blocks share one graph, so compiling takes seconds.
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

for step in range(1, args.steps + 1):
    loss = model(batch(args.batch))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step in range(args.first_eval, args.steps + 1, args.eval_every):
        print(f"step {step} loss {loss.item():.5f} evaluation {evaluate():.5f}", flush=True)
        args.out.mkdir(exist_ok=True)
        torch.save(model.state_dict(), args.out / "model.pt")
print(f"peak_reserved_bytes {torch.cuda.max_memory_reserved()}")
