"""Culprits of real failures on a real card, from the watcher's snapshot and from the traceback."""

import os
import subprocess
import sys

import pytest

from autotune import api
from autotune.runtime.activate import hook

pytestmark = pytest.mark.gpu

JOB = """\
import shutil, traceback, torch
card_bytes = torch.cuda.get_device_properties(0).total_memory
torch.cuda.set_per_process_memory_fraction((2 << 30) / card_bytes)
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(12))).cuda()
optimizer = torch.optim.AdamW(model.parameters())
def ones(*shape):
    return torch.ones(*shape, device="cuda")
def evaluate_config(*batches):
    for rows in batches:
        model(ones(rows, 256)).sum().backward()
        optimizer.step()
def first_step():
    weights = [ones(25_000_000).requires_grad_() for _ in range(8)]
    sum(one.sum() for one in weights).backward()
    torch.optim.AdamW(weights).step()
def outputs():
    with torch.no_grad():
        return [model(ones(10_000, 256)) for _ in range(1000)]
def attention():
    rows = model(ones(8, 2_000, 256))
    for _ in range(1000):
        rows = (rows @ rows.mT).softmax(-1) @ rows
def logits():
    head = torch.nn.Linear(256, 50_000).cuda()
    loss = torch.nn.functional.cross_entropy(head(model(ones(4_000, 256))), ones(4_000).long())
    loss.backward()
def failing(name, call):
    try:
        call()
    except torch.OutOfMemoryError:
        open(f"{name}.log", "w").write(traceback.format_exc())
    shutil.copy("watch/rank-0.pickle", name)
"""
# Each process fails three times at most, since the watcher then begins to skip snapshots.
PILING_UP = """\
failing("summed", lambda: sum(model(ones(2_000, 256)).sum() for _ in range(1000)))
failing("outputs", outputs)
"""
IN_THE_GRAPH = """\
failing("attention", attention)
failing("logits", logits)
"""
IN_ONE_PASS = """\
failing("named", lambda: evaluate_config(*[64] * 6, 300_000))
evaluate_config(64, 64)
failing("graph", lambda: model.eval()(ones(300_000, 256)))
model.train()
evaluate_config(64, 64)
failing("state", first_step)
"""


def watch(tmp_path, failures):
    (tmp_path / "train.py").write_text(JOB + failures)
    env = hook.with_bootstrap(os.environ | {hook.WATCH_VARIABLE: "watch"})
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_what_piles_up_before_the_first_step_is_counted(tmp_path):
    watch(tmp_path, PILING_UP)
    assert "passes through the same weights" in api.diagnose(tmp_path / "summed").culprit_reason
    assert api.diagnose(tmp_path / "outputs").culprit == "evaluation_outputs"


def test_scores_and_logits_are_named_by_what_the_graph_holds(tmp_path):
    watch(tmp_path, IN_THE_GRAPH)
    for name in ("attention", "logits"):
        assert api.diagnose(tmp_path / name).culprit == name


def test_real_failures_get_their_culprits(tmp_path):
    watch(tmp_path, IN_ONE_PASS)
    named, graph, state = (api.diagnose(tmp_path / name) for name in ("named", "graph", "state"))
    assert named.culprit == "activations"
    assert "peak_outside_steps" not in [finding.kind for finding in named.findings]
    assert "keeps its graph" in graph.culprit_reason
    assert state.culprit == api.diagnose(tmp_path / "state.log").culprit == "optimizer_state"
