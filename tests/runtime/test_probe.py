"""The probe, in real CPU jobs. A step's loss is the sum of its parts, so it shows the grouping."""

import math
import subprocess
import sys

import pytest
from trial_jobs import ranks_of, run_script

from autotune.model.runs import TrialResult
from autotune.runtime.clock import StepClock

SETUP = """
import torch
from autotune.runtime import mark_step
def pair():
    weight = torch.nn.Parameter(torch.zeros(()))
    return weight, torch.optim.SGD([weight], lr=0.0)
w, optimizer = pair()
"""


def test_steps_are_counted_as_a_user_would(tmp_path):
    script = """
for part in (1, 2, 3):  # Accumulation.
    (w + part).backward()
optimizer.step()

class Wrapper(torch.optim.Optimizer):
    def __init__(self):
        super().__init__([w], {})
    def step(self):
        optimizer.step()
(w + 7).backward()
Wrapper().step()

scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
scaler.scale(w + 8).backward()
w.grad.fill_(float("inf"))  # The scaler skips this update.
scaler.step(optimizer)
w.grad = None

from torch.utils.checkpoint import checkpoint
checkpoint(lambda x: x + 9, w, use_reentrant=True).backward()  # It calls backward again.
optimizer.step()

output = w + 11  # As Megatron does it.
torch.autograd.Variable._execution_engine.run_backward(
    tensors=(output,), grad_tensors=(torch.ones_like(output),), keep_graph=False,
    create_graph=False, inputs=(), allow_unreachable=True, accumulate_grad=True,
)
torch.autograd.grad(w + 1000, w)  # A penalty's gradient is no loss.
optimizer.step()

v, second = pair()
while True:  # Two optimizers.
    (w + 10).backward()
    optimizer.step()
    (v + 100).backward()
    second.step()
"""
    [rank] = ranks_of(run_script(tmp_path, SETUP + script, steps=7))
    assert rank.losses == [6, 7, 8, 9, 11, 110, 110]
    assert len(rank.step_seconds) == 7
    assert rank.passes_per_step == [3, 1, 1, 1, 1, 2, 2]
    assert rank.rows_per_step == rank.elements_per_step == []  # It has no module.


def test_an_optimizer_that_updates_rarely_does_not_hold_up_the_end():
    clock = StepClock(lambda: None)
    for key in (1, 2, 1):
        clock.update(key)
        assert not clock.reached(2)
    clock.update(1)
    assert clock.reached(2)


def test_marks_replace_the_optimizer_and_a_nan_loss_survives_storage(tmp_path):
    script = """
for loss in (1.0, float("nan"), 3.0):
    for _ in range(2):
        (w + loss).backward()
        optimizer.step()
    mark_step()
"""
    result = run_script(tmp_path, SETUP + script)
    [rank] = ranks_of(TrialResult.model_validate_json(result.model_dump_json()))
    assert rank.losses[::2] == [2, 6]
    assert math.isnan(rank.losses[1])


def test_a_job_without_steps_runs_to_its_end_and_can_be_seeded(tmp_path):
    script = "import random, torch; print(random.random(), torch.rand(1).item(), hash('a'))"
    first, second = (run_script(tmp_path, script, seed=5) for _ in range(2))
    assert ranks_of(first)[0].step_seconds == []
    assert first.log_tail == second.log_tail != ""


def test_data_loader_workers_are_not_ranks_and_a_compiled_optimizer_counts(tmp_path):
    script = """
step = torch.compile(lambda: optimizer.step(), backend="eager")
for batch in torch.utils.data.DataLoader(range(100), num_workers=1):
    (w + batch).sum().backward()
    step()
"""
    [rank] = ranks_of(run_script(tmp_path, SETUP + script))
    assert rank.losses == [0, 1, 2]


def test_inspection_tells_a_leak_from_late_collection(tmp_path):
    script = """
import gc, torch
from autotune.runtime import mark_step
gc.disable()
leaked = []
while True:
    leaked.append(torch.zeros(1000))
    cycle = [torch.zeros(3000)]
    cycle.append(cycle)
    del cycle
    mark_step()
"""
    inspection = ranks_of(run_script(tmp_path, script, mode="inspect"))[0].inspection
    first, second, third = inspection.live_bytes_per_step
    assert second - first == third - second == 4000
    assert inspection.collected_bytes_per_step[1:] == [12000, 12000]
    assert inspection.pageable_upload_bytes_per_step == 0


COMPILED = """
def note(graph, _):
    print("graph of", len(graph.graph.nodes))
    return lambda *inputs: print("ran") or graph(*inputs)
@torch.compile(backend=note)
def step(x):
    (w + x).backward()
    return x * 2
whole = torch.compile(lambda x: x + 1, backend=note, fullgraph=True)
late = torch.compile(lambda x: x - 1, backend=note, fullgraph=True)
for number in range(3):
    step(whole(torch.tensor(float(number))))
    if number:
        late(w.detach())
    optimizer.step()
"""


def test_a_compiled_job_is_compiled_as_it_is_alone_even_under_inspection(tmp_path):
    result = run_script(tmp_path, SETUP + COMPILED, mode="inspect")
    alone = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, text=True)
    [rank] = ranks_of(result)
    assert rank.losses == [1, 2, 3]
    assert alone.count("graph of") == 4
    assert result.log_tail == alone.strip()
    assert "compiled" in rank.inspection.unseen


def test_a_trial_gives_up_on_a_loss_that_has_gone_bad(tmp_path):
    script = """
import itertools, sys, time, helper
for step in itertools.count(1):
    (w + (float("inf") if step == 2 or step > 3 else 1)).backward()
    time.sleep(0.02)
    mark_step()
"""
    (tmp_path / "helper.py").touch()
    script = (
        SETUP.replace("w, optimizer = pair()", "w = torch.zeros((), requires_grad=True)") + script
    )
    result = run_script(tmp_path, script, steps=5000, stop_on_bad_loss=True)
    [rank] = ranks_of(result)
    assert result.stopped_early
    assert 5 <= len(rank.losses) == len(rank.step_seconds) < 5000
    assert list(result.sources) == ["helper.py", "train.py"]
    assert result.started_at < result.ended_at


def test_settings_above_the_jobs_folder_and_a_file_of_arguments_are_its_sources(tmp_path):
    (job := tmp_path / "repository/job").mkdir(parents=True)
    names = ["../../near.yaml", "../.git", "../base.yaml", "../../far.yaml", "args.txt"]
    for name in names:
        (job / name).touch()
    opened = [names[0], *(str((job / name).resolve()) for name in names[2:4])]
    script = f"import sys; sys.argv.append('@args.txt')\n{SETUP}\nfor name in {opened}: open(name)"
    sources = run_script(job, script, steps=1).sources
    assert list(sources) == ["../../near.yaml", "../base.yaml", "args.txt", "train.py"]


def test_learning_rates_are_noted_until_they_follow_a_metric(tmp_path):
    script = """
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
for step in range(9):
    optimizer.param_groups[0]["lr"] = step / 4
    w.sum().backward(), optimizer.step(), step > 1 and plateau.step(1.0)
"""
    [rank] = ranks_of(run_script(tmp_path, SETUP + script, steps=6))
    assert rank.learning_rates == [[0], [0.25], [0.5]]


@pytest.mark.parametrize("kind", ["Adam", "Lamb"])
def test_a_step_of_keras_ends_with_its_update(tmp_path, kind):
    script = f"""
import os; os.environ |= {{"KERAS_BACKEND": "torch", "KERAS_HOME": os.getcwd()}}
import keras, torch
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
rate = keras.optimizers.schedules.PiecewiseConstantDecay([4], [0.5, 0.25])
model.compile(keras.optimizers.{kind}(rate, gradient_accumulation_steps=3), "mse")
model.fit(torch.ones(99, 8), torch.ones(99, 1), batch_size=2, steps_per_epoch=40, verbose=0)
"""
    [rank] = ranks_of(run_script(tmp_path, script, steps=3))
    assert (rank.passes_per_step, rank.rows_per_step[1:]) == ([3, 3, 3], [6, 6])
    assert rank.learning_rates == [[0.5], [0.25], [0.25]] and rank.ignores_loss_scale
    assert rank.gradients[0].kept_share == 1
    assert (8, 40, False) in rank.loop_limits.values()
