"""What a default search picks for each trace, without a GPU.

Usage: python benchmarks/trace_efficiency.py TRACE ...
"""

import sys
import tempfile
from pathlib import Path

import examples

print("| Trace | Default | Expandable | Pick | Its slowdown | Its setting |")
print("|---|--:|--:|--:|--:|---|")
for trace in map(Path, sys.argv[1:]):
    with tempfile.TemporaryDirectory() as folder:
        result = examples.screen(trace.resolve(), Path(folder)).model_dump()
    best, baselines = result["best"], result["baselines"]
    shares = [
        f"{one['efficiency']:.2%}" for one in (baselines["default"], baselines["expandable"], best)
    ]
    cells = [trace.name.partition(".csv")[0], *shares, f"{best['predicted_slowdown']:.2%}"]
    print("|", " | ".join(cells), f"| `{best['config']}` |", flush=True)
