"""The census of real tensors on the CPU. Each has a process of its own, since it sees them all."""

import json
import subprocess
import sys

import pytest

from autotune.runtime.watch.census import Census

LAYER = 4 * (256 * 256 + 256)
BATCH = 4 * 100 * 256
SCRIPT = """
import gc, json, weakref, torch
from torch.utils.checkpoint import checkpoint
from autotune.runtime.watch.census import take
gc.disable()
def count():
    return take(torch, torch.device("cpu"))
def batch():
    return torch.ones(100, 256)
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256))
found = {}

with torch.no_grad():
    outputs = [model(batch()) for _ in range(40)]
found["outputs"] = count()
last = weakref.ref(outputs[-1])
outputs = [model(batch()) for _ in range(30)] + [torch.nn.Linear(256, 1)(batch()) for _ in range(3)]
assert last() is None, "the census kept a tensor"
found["graphs"] = count()
del outputs

optimizer = torch.optim.Adam(model.parameters())
loss = sum(model(batch()).sum() for _ in range(9))
found["summed"] = count()
loss.backward(), optimizer.step()
data, odd = torch.ones(1000, 256), [torch.eye(3).to_sparse(), torch.ones(9, device="meta")]
loss = model(data[:100]).sum()
found["dataset"] = count()
del data
def attend(rows):
    return (rows @ rows.mT).softmax(-1) @ rows
hidden = checkpoint(attend, attend(model(torch.ones(3, 50, 256))), use_reentrant=False)
loss = torch.nn.functional.cross_entropy(hidden.softmax(-1)[0], torch.zeros(50).long())
found["attention"] = count()
loss.backward()
found["after backward"] = count()
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found():
    printed = subprocess.run([sys.executable, "-c", SCRIPT], check=True, stdout=subprocess.PIPE)
    return {name: Census(*values) for name, values in json.loads(printed.stdout).items()}


def test_outputs_are_stored_tensors_but_for_those_that_a_pass_may_need(found):
    assert found["outputs"] == Census(2 * LAYER, 0, 0, 24 * BATCH, 24, passes=0, optimizers=0)


def test_graphs_are_counted_whether_they_are_listed_or_added_up(found):
    assert (found["graphs"].passes, found["graphs"].optimizers) == (30, 0)
    assert (found["summed"].passes, found["summed"].optimizers) == (9, 1)


def test_beside_a_graph_one_large_tensor_is_stored(found):
    steps_bytes = 4 * 4
    assert found["dataset"] == Census(
        2 * LAYER, 2 * LAYER, 4 * LAYER + steps_bytes, 10 * BATCH, 1, passes=1, optimizers=1
    )


def test_scores_and_logits_count_while_a_graph_holds_them(found):
    assert found["attention"][-2:] == (4 * 3 * 50 * 50, 4 * 50 * 256)
    assert found["after backward"][-2:] == (0, 0)
