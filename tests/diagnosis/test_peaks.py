"""Findings that look at steps, each with a control that differs in its cause alone."""

import random

import pytest
from made_traces import GIB, MIB, RECORDED, Job, event, freed, oom, segment, snapshot

from autotune import traces
from autotune.diagnosis import diagnose

A, B = 64 * GIB, 32 * GIB


def job_with(folder, before_step=lambda job, step: None, batch=lambda step: GIB, **metadata):
    job = Job(**metadata)
    job.allocate(4 * GIB, source="train.py:5 load")
    for step in range(30):
        before_step(job, step)
        job.touch(*[batch(step) // 8] * 8, source="train.py:20 forward")
        job.step()
    return diagnose(job.load(folder))


def found(diagnosis):
    return {finding.kind: finding for finding in diagnosis.findings}


def at_step(number, *sizes_bytes, source=""):
    return lambda job, step: step == number and job.touch(*sizes_bytes, source=source)


@pytest.mark.parametrize(
    ("work", "metadata", "said"),
    [
        (at_step(20, 3 * GIB, source="train.py:41 score"), {}, "after step 20, in work that"),
        (at_step(20, *[GIB // 2] * 6), {}, "after step 20, in work that"),
        (at_step(20, 3 * GIB), {"evaluations": "10 20", "steps_before": 5}, "25, in an evaluation"),
        (at_step(20, 3 * GIB), {"saves": "20"}, "in a save"),
        (at_step(0, 3 * GIB), {}, "before the first step, in loading"),
    ],
    ids=["by its lines", "by its requests", "evaluation", "save", "loading"],
)
def test_a_peak_outside_the_steps_is_the_cause(tmp_path, work, metadata, said):
    findings = found(job_with(tmp_path, work, **metadata))
    assert said in findings["peak_outside_steps"].message
    assert findings["peak_outside_steps"].figures["step_peak_bytes"] == 5 * GIB
    assert "varying_peak" not in findings


@pytest.mark.parametrize("long_step", [0, 20])
def test_a_long_batch_is_no_evaluation_even_next_to_one(tmp_path, long_step):
    def batch(step):
        return GIB * (3 if step == long_step else 1)

    small = at_step(20, MIB, source="train.py:41 score")
    assert "peak_outside_steps" not in found(job_with(tmp_path, small, batch, evaluations="20"))


def test_peaks_vary_unless_the_longest_batch_keeps_coming(tmp_path):
    for seed in range(5):
        generator = random.Random(seed)
        sizes = [int(generator.lognormvariate(0, 0.5) * GIB) for _ in range(30)]
        diagnosis = job_with(tmp_path, batch=sizes.__getitem__)
        highest_bytes = found(diagnosis)["varying_peak"].figures["highest_bytes"]
        assert highest_bytes == pytest.approx(4 * GIB + max(sizes[1:]), abs=8)
        assert diagnosis.seen.step_peak_spread > 0.05
        capped = [min(size, GIB) for size in sizes]
        assert "varying_peak" not in found(job_with(tmp_path, batch=capped.__getitem__))
    assert list(found(job_with(tmp_path, lambda job, step: job.allocate(64 * MIB)))) == ["growth"]


def test_flushes_have_a_cost_and_one_flush_is_no_finding(tmp_path):
    figures = found(job_with(tmp_path, lambda job, step: job.empty_cache()))["flushes"].figures
    assert figures["flushes"] == 30
    assert figures["predicted_slowdown"] > 0.01
    assert found(job_with(tmp_path, lambda job, step: step == 20 and job.empty_cache())) == {}


def test_a_snapshot_shows_flushes_by_its_segments(tmp_path):
    history, notes = [], []
    for time_us in range(1000, 9000, 1000):
        history += [event(action, A, GIB, time_us=time_us) for action in ("segment_alloc", "alloc")]
        history += [*freed(A, GIB), event("segment_free", A, GIB)]
        notes.append({"name": "Optimizer.step#SGD", "stage": "END", "time_us": time_us + 500})
    path = snapshot(tmp_path, [], history, external_annotations=notes)
    assert "8 times in 8 steps" in found(diagnose(traces.load(path)))["flushes"].message


def test_what_was_seen_is_said(tmp_path):
    answers = [
        job_with(tmp_path, **stated).seen
        for stated in ({}, {"evaluations": "3", "saves": ""}, {"evaluations": "3", "saves": "30"})
    ]
    assert [(seen.evaluation, seen.save, seen.complete) for seen in answers] == [
        (None, None, False),
        (True, False, False),
        (True, True, True),
    ]
    assert ["may need more" in seen.message for seen in answers] == [True, True, False]


def test_every_figure_is_for_the_card_that_the_trace_names(tmp_path):
    def concatenate(job, step):
        kept = []
        for count in range(1, 22) if step == 29 else ():
            kept.append(job.allocate(250 * count * MIB, source="train.py:41 evaluate"))
            job.free(*kept[-2:-1])
        job.free(*kept[-1:])

    diagnosis = job_with(tmp_path, concatenate, card_bytes=16 * GIB)
    assert diagnosis.peak_reserved_bytes <= diagnosis.available_bytes
    assert diagnosis.max_gain <= found(diagnosis)["card_full"].figures["max_gain"]
    assert "smaller batch" not in " ".join(finding.next_step for finding in diagnosis.findings)


def test_where_nothing_can_fit_no_allocator_is_advised(tmp_path):
    earlier = [event("segment_alloc", B, 2 * GIB), event("alloc", B, 2 * GIB), *freed(B, 2 * GIB)]
    last = [event(action, A, 7 * GIB) for action in ("segment_alloc", "alloc")]
    frames = [{"filename": "train.py", "line": 3, "name": "main"}]
    history = [*earlier, event("segment_free", B, 2 * GIB), *last]
    history.append(oom(2 * GIB, 100 * MIB) | {"frames": frames})
    diagnosis = diagnose(traces.load(snapshot(tmp_path, [segment(A, 7 * GIB)], history)))
    assert list(found(diagnosis)) == ["card_full", "out_of_memory"]
    assert (diagnosis.missing_bytes, diagnosis.winnable_bytes) == (2 * GIB - 100 * MIB, 0)
    assert "search" not in str(diagnosis.findings)
    assert "failed at train.py:3 main" in diagnosis.findings[1].message


def test_a_neighbour_is_blamed_and_not_the_job(tmp_path):
    figures = {"whole_card_bytes": 80 * GIB, "card_bytes": 4 * GIB, "failed_request_bytes": GIB}
    job = Job(**figures, live_at_failure_bytes=4 * GIB, reserved_at_failure_bytes=4 * GIB)
    job.allocate(4 * GIB)
    assert list(found(diagnose(job.load(tmp_path)))) == ["other_process", "out_of_memory"]


def test_a_neighbour_that_came_later_leaves_the_earlier_peak_as_what_the_job_needs(tmp_path):
    figures = {"whole_card_bytes": 80 * GIB, "card_bytes": 4 * GIB, "failed_request_bytes": GIB}
    job = Job(**figures, live_at_failure_bytes=4 * GIB, reserved_at_failure_bytes=4 * GIB)
    job.touch(9 * GIB)
    job.allocate(4 * GIB)
    diagnosis = diagnose(job.load(tmp_path))
    assert "Tensors need 9.00 GiB" in diagnosis.summary
    assert "with more room, tensors held 9.00 GiB" in found(diagnosis)["other_process"].message


def test_a_history_of_one_event_cannot_tell_holes_from_cache(tmp_path):
    final = [segment(A, GIB), segment(B, -GIB)]
    path = snapshot(tmp_path, final, [event("free_completed", B, 20 * MIB)])
    diagnosis = diagnose(traces.load(path))
    assert (list(found(diagnosis)), diagnosis.predictions) == (["no_history"], [])


def test_the_peak_of_a_recorded_job_is_split_as_its_parameters_say():
    weights_bytes = 2 * 1_414_647_808  # GPT-NeoX 1.4B in bfloat16, under AdamW.
    diagnosis = diagnose(traces.load(RECORDED / "neox_1b4_full.csv.xz"))
    assert diagnosis.uses.weights_bytes == pytest.approx(weights_bytes, rel=0.03)
    assert diagnosis.uses.optimizer_bytes == pytest.approx(2 * weights_bytes, rel=0.03)
    assert sum(vars(diagnosis.uses).values()) == diagnosis.peak_requested_bytes
