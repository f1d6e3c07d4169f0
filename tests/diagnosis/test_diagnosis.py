import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from made_traces import GIB, MIB, RECORDED, Job, event, oom, segment, snapshot

from autotune import api, traces
from autotune.diagnosis import diagnose


def found(trace, *arguments, **options):
    findings = diagnose(trace, *arguments, **options).to_json()["findings"]
    return {finding["kind"]: finding for finding in findings}


def training(folder, each_step=lambda job, step: None, steps=20, **metadata):
    """Weights, optimizer state that appears in the first step, and activations."""
    job = Job(**metadata)
    job.allocate(GIB, source="model.py:3 __init__")
    for step in range(steps):
        job.touch(256 * MIB, 128 * MIB, source="model.py:9 forward")
        if step == 0:
            job.allocate(GIB)
        each_step(job, step)
        job.step()
    return job.load(folder)


def leak(job, step):
    job.allocate(16 * MIB, source="train.py:40 main")


def test_a_healthy_job_has_no_finding_and_its_tensors_are_listed(tmp_path):
    diagnosis = diagnose(training(tmp_path, card_bytes=80 * GIB))
    assert diagnosis.findings == []
    assert [(group.label, group.total_bytes) for group in diagnosis.largest_at_peak] == [
        ("1 from model.py:3 __init__", GIB),
        ("1 of 1.00 GiB", GIB),
        ("2 from model.py:9 forward", 384 * MIB),
    ]
    assert [one.total_bytes for one in diagnosis.temporaries[5].largest] == [256 * MIB, 128 * MIB]


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("gpt2_fixed", set()),
        ("lstm_varlen", {"fragmentation", "varying_peak"}),
        ("neox_1b4_full", {"fragmentation", "varying_peak"}),
        ("resnet_multiscale", {"fragmentation"}),
        ("neox_410m_offload", {"pending_frees"}),
    ],
)
def test_recorded_jobs(name, kinds):
    diagnosis = diagnose(traces.load(RECORDED / f"{name}.csv.xz"))
    assert {finding.kind for finding in diagnosis.findings} == kinds
    assert sum(vars(diagnosis.split).values()) == diagnosis.peak_reserved_bytes


@pytest.mark.parametrize("gib", [12.4, 13])
def test_the_free_setting_comes_before_a_smaller_batch_where_it_makes_the_job_fit(gib):
    trace = traces.load(RECORDED.parents[2] / "jobs/offload/trace.csv.xz")
    first, second, *_ = diagnose(trace, capacity_bytes=int(gib * GIB)).findings
    assert "expandable_segments:True` first" in first.next_step and second.kind == "card_full"


def test_a_nearly_full_card_bounds_the_gain(tmp_path):
    job = Job(card_bytes=int(79.3 * GIB))
    job.allocate(int(74.8 * GIB))
    assert "leaves 5% at most" in found(job.load(tmp_path))["card_full"]["message"]
    assert found(job.load(tmp_path), capacity_bytes=140 * GIB) == {}


@pytest.mark.parametrize(("request_gib", "cause"), [(3, "fragmentation"), (5, "card_full")])
def test_a_failed_request_is_blamed_on_holes_only_if_they_would_have_held_it(
    tmp_path, request_gib, cause
):
    final = [segment(64 * GIB, -2 * GIB, 4 * GIB, -2 * GIB)]
    history = [event("alloc", 66 * GIB, 4 * GIB), oom(request_gib * GIB, 10 * MIB)]
    kinds = found(traces.load(snapshot(tmp_path, final, history))).keys()
    assert next(iter(kinds)) == cause
    assert "out_of_memory" in kinds


@pytest.mark.parametrize("lag", [0, 8])
def test_frees_behind_a_slow_stream(tmp_path, lag):
    job, waiting = Job(), []
    for _ in range(30):
        waiting.append(job.allocate(256 * MIB))
        job.defer(waiting[-1])
        if len(waiting) > lag:
            job.free(waiting.pop(0))
        job.step()
    findings = found(job.load(tmp_path))
    assert {kind: f["pending_bytes"] for kind, f in findings.items()} == (
        {"pending_frees": lag * 256 * MIB} if lag else {}
    )


@pytest.mark.parametrize("steps", [5, 20])
def test_growth_has_a_rate_a_source_and_a_deadline(tmp_path, steps):
    trace = training(tmp_path, leak, steps)
    growth = found(trace, capacity_bytes=trace.peak_requested_bytes + 1600 * MIB)["growth"]
    assert (growth["bytes_per_step"], growth["steps_until_full"]) == (16 * MIB, 100)
    assert "train.py:40" in growth["message"]


def test_a_short_trace_says_that_growth_went_unchecked(tmp_path):
    diagnosis = diagnose(training(tmp_path, leak, steps=4))
    assert diagnosis.findings == []
    assert "Growth was not checked" in diagnosis.summary


def keeping(count, size_of):
    """Each step makes a tensor, and only the last `count` are kept."""
    kept = []

    def each_step(job, step):
        job.touch(size_of(step), size_of(step))
        kept.append(job.allocate(size_of(step)))
        if len(kept) > count:
            job.free(kept.pop(0))

    return each_step


def random_sizes(seed):
    sizes = random.Random(seed).choices(range(MIB, 500 * MIB), k=100)
    return sizes.__getitem__


@pytest.mark.parametrize("steps", [5, 8, 12, 40])
def test_variable_lengths_are_no_leak(tmp_path, steps):
    for seed in range(30):
        for count in (1, 2, 3):
            trace = training(tmp_path, keeping(count, random_sizes(seed)), steps)
            assert "growth" not in found(trace), (seed, count)


def test_sorted_lengths_a_window_that_fills_and_loss_values_are_no_leak(tmp_path):
    for each_step in (
        keeping(1, lambda step: (step + 1) * 10 * MIB),
        keeping(8, lambda step: 50 * MIB),
        lambda job, step: job.allocate(4),
    ):
        assert "growth" not in found(training(tmp_path, each_step))


def test_less_regular_leaks_are_found(tmp_path):
    history = []

    def concatenate(job, step):
        history.append(job.allocate((step + 1) * 16 * MIB))
        job.free(*history[-2:-1])

    outputs = keeping(1, random_sizes(0))
    for each_step in (
        concatenate,
        lambda job, step: step % 4 or job.allocate(64 * MIB),
        lambda job, step: (outputs(job, step), leak(job, step)),
    ):
        growth = found(training(tmp_path, each_step, 40))["growth"]
        assert growth["bytes_per_step"] == pytest.approx(16 * MIB, rel=0.2)


def test_the_live_probe_tells_a_leak_from_late_collection(tmp_path):
    trace = training(tmp_path, leak)
    leaking = {
        "live_bytes_per_step": [GIB + step * 16 * MIB for step in range(6)],
        "collected_bytes_per_step": [GIB, 0, 0, 0, 0, 0],
    }
    assert found(trace, leaking).keys() == {"growth"}
    assert found(trace, leaking)["growth"]["cause"] == "leak"
    cycles = {
        "live_bytes_per_step": [GIB] * 6,
        "collected_bytes_per_step": [16 * MIB] * 6,
        "collect_seconds": 0.08,
    }
    assert found(trace, cycles)["growth"]["cause"] == "late_collection"
    assert "80 ms" in found(trace, cycles)["late_collection"]["message"]


@pytest.mark.parametrize(("saving_seconds", "reported"), [(0.02, True), (0.0002, False)])
def test_pageable_transfers_are_reported_where_they_matter(tmp_path, saving_seconds, reported):
    inspection = {
        "pageable_upload_bytes_per_step": int(saving_seconds * 8e9),
        "pinning_saves_seconds_per_step": saving_seconds,
    }
    assert ("pageable_transfers" in found(training(tmp_path), inspection)) == reported


def test_the_command_prints_source_lines_as_text(tmp_path):
    trace = training(tmp_path, lambda job, step: job.allocate(GIB, source="[/red]\x1b[2J.py:1"))

    def run(*options):
        command = [sys.executable, "-m", "autotune", "diagnose", trace.path, *options]
        return subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)

    assert "[/red][2J.py:1" in run().stdout
    assert json.loads(run("--json").stdout)["peak_requested_bytes"] == trace.peak_requested_bytes


def test_a_temporary_of_changing_size_takes_one_row(tmp_path):
    def logits(job, step):
        job.free(job.allocate((1 + step) * GIB, source="loss.py:9 forward"))

    command = [sys.executable, "-P", "-m", "autotune", "diagnose", training(tmp_path, logits).path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    (row,) = printed.split("Largest temporary of a step")[1].strip().splitlines()
    assert row.strip() == "20.00 GiB  at most, in 20 of 20 steps, from loss.py:9 forward"


def test_no_saving_is_promised_from_a_setting_that_does_not_fit():
    answer = api.diagnose(RECORDED.parents[2] / "jobs/neox-fsdp", capacity="10GiB")
    assert answer.summary.startswith("The worst of 2 ranks. trace-0.csv.xz: ")
    assert not any(one.fits for one in answer.predictions) and answer.winnable_bytes == 0
    (holes,) = (one for one in answer.findings if one.kind == "fragmentation")
    assert "None of the usual" in holes.message and "expandable" not in holes.next_step


def test_an_allocator_that_misses_the_card_is_given_the_card_that_it_needs():
    path = Path(__file__).parents[2] / "jobs/lstm/trace.csv.xz"
    answer = api.diagnose(path, "13GiB")
    needed_bytes = answer.peak_reserved_bytes
    assert api.replay(path, "backend:native", needed_bytes - 2 * MIB).oom
    assert not api.replay(path, "backend:native", needed_bytes).oom
    assert 0 < answer.winnable_bytes < 2 * GIB


def test_the_free_setting_is_named_wherever_it_makes_the_job_fit():
    path = Path(__file__).parents[1] / "data/traces/gpt2_fixed.csv.xz"
    findings = {one.kind: one for one in api.diagnose(path, "27201MiB").findings}
    assert "expandable_segments:True` first" in findings["fragmentation"].next_step
