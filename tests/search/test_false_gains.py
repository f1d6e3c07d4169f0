"""Real jobs that look faster than they are, or slower, searched on the CPU."""

import json
from pathlib import Path

import pytest
from stand_in_gpu import Local
from trial_jobs import PYTHON

from autotune.errors import BadInput

START = """
import sys, time, torch
from autotune.runtime import mark_step
model, value = torch.nn.Linear(8, 1), sys.argv[1]
def step(seconds, batch=4, passes=1):
    time.sleep(seconds)
    for _ in range(passes):
        model(torch.ones(batch, 8)).sum().backward()
    mark_step()
for n in range(10**6):
"""


@pytest.fixture
def search_of(search, tmp_path):
    def run(step, values, trials=2, **more):
        (tmp_path / "train.py").write_text(f"{START}    {step}")
        keys = {"command": f"{PYTHON} train.py {{v}}", "parameters": {"v": values}, "gpus": 0}
        keys |= {"samples_per_step": 4, "budget": {"trials": trials}} | more
        return search(Local(), "".join(f"{k}: {json.dumps(v)}\n" for k, v in keys.items()))

    return run


def test_a_batch_that_the_script_overrides_is_named(search_of):
    with pytest.raises(BadInput, match="`batch` did not take effect"):
        search_of(
            "step(0.003 * int(value), batch=2, passes=int(value))",
            None,
            command=f"{PYTHON} train.py {{accumulate}} {{batch}}",
            parameters={"batch": [2, 8], "accumulate": "8 / batch"},
            samples_per_step="batch * accumulate",
            steps=6,
        )


def test_a_loader_that_delivers_in_bursts_is_no_faster(search_of):
    result = search_of("step(0.01 + 0.03 * int(value) * (n % int(value) == 0))", [1, 16])
    assert (result.verdict.kind, result.best.parameters) == ("keep", {"v": 1})
    slower, faster = sorted(point.samples_per_second for point in result.tuning.points)
    assert faster < 1.5 * slower


def test_a_point_that_starts_slowly_wins(search_of):
    step = "step((0.25 if n < 8 else 0.02) if value == 'compiled' else 0.1)"
    result = search_of(step, ["eager", "compiled"], steps=20)
    assert (result.best.parameters, result.unproven) == ({"v": "compiled"}, False)
    assert any("may not fit on your GPU" in warning for warning in result.warnings)


def test_a_point_that_quits_is_rejected(search_of):
    step = "step(0.03) if value == 'a' else sys.exit() if n == 4 else step(0.001)"
    result = search_of(step, ["a", "b"], steps=12)
    assert result.best.parameters == {"v": "a"}
    assert "Rejected: v=b. The job ended after 4 of 12 steps" in result.verdict.details[-1]


def test_a_point_that_stops_training_is_rejected(search_of):
    step = "step(0.03) if value == 'a' or n < 3 else (model(torch.ones(4, 8)), step(0, passes=0))"
    result = search_of(step, ["a", "b"], steps=12)
    assert result.best.parameters == {"v": "a"}
    assert any("no backward pass in 75% of its steps" in line for line in result.verdict.details)


def test_a_lone_evaluation_of_a_model_of_one_layer_is_set_aside_and_named(search_of):
    step = "n == 10 and (model.eval(), time.sleep(0.6), model.train()); step(0.02)"
    result = search_of(step, ["a", "b"], trials=1, steps=12)
    assert result.best.step_seconds < 0.06 and result.time_use.aside_share > 0.5
    assert any("leave out the steps that held an evaluation" in s for s in result.verdict.details)


def test_rollouts_under_eval_count(search_of):
    step = "n % 4 or (model.eval(), time.sleep(0.4 / int(value)), model.train()); step(0.02)"
    result = search_of(step, [1, 8], steps=14)
    assert result.best.parameters == {"v": 8} and result.time_use.counts_phases
    assert max(point.step_seconds for point in result.tuning.points) > 0.11


def test_batches_that_were_queued_during_a_slow_start_hide_no_slow_loader(search_of):
    slow = "collate_fn=lambda rows: time.sleep(0.1) or rows"
    loader = f"torch.utils.data.DataLoader(range(99), num_workers=2, prefetch_factor=8, {slow})"
    step = f"for _ in {loader}: step(0.005 if n else 1); n = 1"
    result = search_of(step, ["a", "b"], trials=1, steps=12)
    assert result.best.step_seconds > 0.049 and result.time_use.loader_share > 0.5
    assert '"epoch_steps":99.0' in Path(result.run_folder, "journal.jsonl").read_text()


def test_workers_that_restart_just_after_a_trials_end_count(search_of):
    slow = "worker_init_fn=lambda _: time.sleep(1.6)"
    step = f"for _ in torch.utils.data.DataLoader(range(16), num_workers=1, {slow}): step(0.005)"
    result = search_of(step, ["a", "b"], trials=1, steps=12)
    assert result.best.step_seconds > 0.1 and result.time_use.loader_share > 0.5


def test_a_queue_that_the_jobs_own_thread_filled_hides_no_slow_loader(search_of):
    loader = "torch.utils.data.DataLoader(range(9999), collate_fn=lambda _: time.sleep(0.05))"
    start = f"threading.Thread(target=lambda: [ahead.put(b) for b in {loader}]).start()"
    step = f"""if not n: import queue, threading; ahead = queue.Queue(64); {start}
    ahead.get(), step(0.005 if n else 1)"""
    assert 0.049 < search_of(step, ["a", "b"], trials=1, steps=12).best.step_seconds < 0.1


def test_a_point_whose_accumulation_changes_the_schedule_is_rejected(search_of):
    update = "torch.optim.SGD(model.parameters(), torch.tensor(min(n / (8 * passes), 1.0))).step()"
    step = f"passes = int(value); {update}; step(0.01 * passes, 4 // passes, passes)"
    result = search_of(step, [4, 1], steps=12)
    assert result.best.parameters == {"v": 4}
    assert (
        "Rejected: v=1. Its learning rate is 1 in step 9, and today's is 0.25"
        in (result.verdict.details[-1])
    )


def test_an_evaluation_at_an_epochs_end_counts_though_no_survey_reaches_it(search_of):
    epoch = "[step(0.04 / int(value)) for _ in torch.utils.data.DataLoader(range(12))]"
    result = search_of(f"{epoch}; model.eval(); time.sleep(0.6); model.train()", [1, 8], 4, steps=8)
    assert [run.steps for run in result.trials] == [8, 8, 27, 27]
    assert result.best.step_seconds > 0.05 and result.time_use.counts_phases


@pytest.mark.parametrize(("start", "repeats"), [("0", True), ("info() and info().id", False)])
def test_workers_that_each_read_a_whole_stream_are_no_gain(search_of, start, repeats):
    step = f"""from torch.utils.data import DataLoader, IterableDataset, get_worker_info as info
    class Stream(IterableDataset):
        def __iter__(self):
            for n in range(({start}) or 0, 999): yield time.sleep(0.08) or torch.ones(1)
    for _ in DataLoader(Stream(), num_workers=int(value)): step(0.02)"""
    result = search_of(step, [0, 2], steps=10)
    (point,) = (one for one in result.tuning.points if one.parameters == {"v": 2})
    assert ("Its 2 workers never look at" in point.reason) == repeats
    assert (point.samples_per_second is None) == repeats


def accumulating(samples, drop_last=False, divisor="16 // batch", then="pass"):
    """Epochs of `samples`, in steps of 16 samples that also end with the epoch."""
    return f"""batch = int(value); data = torch.ones({samples}, 8)
    loader = torch.utils.data.DataLoader(data, batch, drop_last={drop_last})
    second = torch.utils.data.DataLoader(torch.ones(32, 8), 2)
    more = (rows for _ in range(99) for rows in second)
    for count, rows in enumerate(loader, 1):
        time.sleep(0.01); ((model(rows).mean() * 0 + 1) / ({divisor})).backward()
        {then}
        if count % (16 // batch) == 0 or count == len(loader): mark_step()"""


@pytest.mark.parametrize(("samples", "batch"), [("100 * batch", 2), ("1600", 16), ("33", 16)])
def test_an_epoch_of_so_many_batches_keeps_todays_batch(search_of, samples, batch):
    result = search_of(accumulating(samples), [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert result.best.parameters == {"v": batch}
    said = "Rejected: v=16. A DataLoader lasts for 100 steps, and today for 12"
    assert any(said in line for line in result.verdict.details) == (batch == 2)
    assert not any("drop_last" in warning for warning in result.warnings)


def test_the_samples_that_a_larger_batch_drops_from_an_epoch_are_said(search_of):
    job = accumulating(46, drop_last=True)
    result = search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert any(
        "leaves out 30% of an epoch's samples, and today 0%" in warning
        for warning in result.warnings
    )


@pytest.mark.parametrize(
    ("then", "batch"), [("next(more)", 2), ("with torch.no_grad(): model(next(more))", 16)]
)
def test_a_second_loader_must_follow_the_batch_unless_it_only_evaluates(search_of, then, batch):
    job = accumulating(1600, then=then)
    result = search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert result.best.parameters == {"v": batch}


@pytest.mark.parametrize("divisor", ["1", "16 // batch"])
def test_what_else_may_follow_the_micro_batches_is_said(search_of, divisor):
    job = accumulating(1600, divisor=divisor)
    result = search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert any("now trains on 8 times as many samples" in line for line in result.verdict.details)
    assert any("loss is 0.125 times today's" in one for one in result.warnings) == (divisor == "1")


def test_a_step_that_is_larger_than_the_data_is_named_as_such(search_of):
    job = """for rows in torch.utils.data.DataLoader(torch.ones(24, 8), int(value)):
        step(0.001, len(rows))"""
    with pytest.raises(BadInput, match="should have 32 samples, and a whole epoch gave it 24"):
        search_of(job, [4, 32], steps=8, samples_per_step="v")
