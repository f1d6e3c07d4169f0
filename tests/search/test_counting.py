"""The one step time, the interval on a speed-up, and the count of work."""

import numpy as np
import pytest

from autotune.configs import DEFAULT, Config
from autotune.jobfile import Job
from autotune.model.candidate import Candidate
from autotune.model.journal import Observation
from autotune.model.runs import RankResult, TrialResult
from autotune.search.evidence import counted_work, ignored_parameters, phases, speedup, step_time
from autotune.search.evidence.run_pair import RunPair
from autotune.search.evidence.same_training import difference, other_rows
from autotune.search.explain.time_use import time_use

KEYS = {"command": "{batch} {accumulate}", "samples_per_step": "batch * accumulate"}
VALUES = {"parameters": {"batch": ["2", "8"], "accumulate": "32 / batch"}}
JOB = Job.model_validate(KEYS | VALUES)


def run(point=(), **fields):
    result = TrialResult(name="", config=DEFAULT, status="ok", ranks=[RankResult(**fields)])
    candidates = (Candidate(Config(DEFAULT), point),)
    return Observation(name="", purpose="survey", candidates=candidates, steps=40, result=result)


@pytest.mark.parametrize(
    ("seconds", "fields", "expected"),
    [
        ([9, 2, *[1] * 38], {}, 1),
        ([*[25] * 8, *[1] * 32], {}, 1),
        ([*[3] * 28, *[1] * 12], {}, 1),
        ([9, 9, 9, 1, 9, 9, *[1] * 34], {}, 1),
        ([*[1] * 20, 39, *[1] * 19], {}, 2),
        ([*[1] * 20, 39, *[1] * 19], {"phase_steps": [20]}, 1),
        ([2] * 40, {"phase_steps": list(range(1, 40))}, 2),
        *(([1 + 3 * n * (step % n == 0) for step in range(40)], {}, 4) for n in (2, 4, 16)),
        ([1, 1, 0.25] * 13, {"rows_per_step": [32, 32, 8] * 13}, 1),
        ([1, 1.75] * 20, {"rows_per_step": [32, 56] * 20, "passes_per_step": [4, 7] * 20}, 1),
        # Graphs, whose rows are nodes, with a short last batch.
        (
            [1, 0.25] * 20,
            {"rows_per_step": [*range(40)], "loaded_samples_per_step": [8, 2] * 20},
            1,
        ),
        # No loader, and rows that are no samples: the sequence comes first, or all is in one row.
        ([1, 0.25] * 20, {"rows_per_step": [20, 19] * 20, "elements_per_step": [640, 160] * 20}, 1),
        ([1, 1, 0.2] * 13, {"rows_per_step": [1] * 39, "elements_per_step": [11, 9, 2] * 13}, 1),
        ([1] * 40, {"rows_per_step": [8] * 40, "elements_per_step": [9, 4, 9, 9, 4] * 8}, 1),
        # A penalty that passes each batch through the model again is a cost, and no more samples.
        ([1, 1, 4] * 14, {"rows_per_step": [8, 8, 16] * 14, "passes_per_step": [4, 4, 8] * 14}, 2),
        ([1, 0.5] * 20, {"rows_per_step": [8, 4] * 20, "worker_seconds_per_step": [[3] * 40]}, 4),
        ([1] * 40, {"worker_seconds_per_step": [[3] * 40], "restart_seconds": 1}, 4),
        ([1] * 40, {"worker_seconds_per_step": [[1.8, 0] * 20, [0, 1.8] * 20]}, 1),  # In turn.
        ([5], {}, 5),
    ],
)
def test_step_time(seconds, fields, expected):
    assert step_time.timed(run(step_seconds=seconds, **fields)).step_seconds == pytest.approx(
        expected
    )


def speed(*runs):
    timed = [step_time.timed(run(step_seconds=list(seconds))) for seconds in runs]
    return speedup.Speed(1, timed, timed)


@pytest.mark.parametrize(("pick_ms", "is_shown"), [(326, True), (550, False)])
def test_one_slow_process_hides_a_small_gain_but_not_a_twofold_one(pick_ms, is_shown):
    def checked(survey_ms, repeat_ms):
        both = speed([repeat_ms] * 10, [survey_ms] * 10)
        return speedup.Speed(1, both.runs[:1], both.runs)

    gain = speedup.over(checked(pick_ms, pick_ms), checked(950, 674))
    assert (gain.low > 1) == is_shown and gain.high > 950 / pick_ms


def test_batches_of_changing_length_widen_no_interval_but_a_lone_stall_does():
    lengths = np.random.default_rng(0).lognormal(0, 0.4, 40)
    gain = speedup.over(speed(lengths, lengths), speed(1.1 * lengths, 1.1 * lengths))
    assert 1.04 < gain.low < gain.estimate == pytest.approx(1.1)
    stalled = [*[1] * 32, 30, *[1] * 7]
    assert speedup.over(speed([1] * 40), speed(stalled)).low < 1


def test_long_batches_at_the_start_are_no_warm_up():
    lengths = list(range(400, 0, -10))
    timed = step_time.timed(run(step_seconds=[20 + n for n in lengths], elements_per_step=lengths))
    assert timed.steps[0] == 2 and timed.is_sorted


def test_a_point_that_met_only_the_short_ones_of_sorted_batches_is_not_shown_to_be_faster():
    def of(lengths):
        timed = step_time.timed(run(step_seconds=lengths, elements_per_step=lengths))
        return speedup.Speed(1, [timed] * 2, [timed] * 2)

    gain = speedup.over(of(list(range(100, 140))), of([100, 200, 300, 400] * 10))
    assert gain.low < 1 < 2 < gain.estimate


@pytest.mark.parametrize(
    ("inputs", "loaded", "took_effect"),
    [([900, 16], 32, True), ([900, 16], 0, True), ([900, 4], 32, False), ([900, 16], 8, False)],
)
def test_the_batch_may_follow_a_whole_graph_among_the_arguments(inputs, loaded, took_effect):
    today, other = counted(0, 16, 32, 14400), counted(1, 4, 8, 3600)
    for one, sizes, samples in ((today, [900, 4], 32), (other, inputs, loaded)):
        one.result.ranks[0].largest_inputs = sizes
        one.result.ranks[0].loaded_samples_per_step = [samples] * 6
    assert (ignored_parameters.contradiction(JOB, today, other) is None) == took_effect


@pytest.mark.parametrize(("loaded", "took_effect"), [(32, True), (24, False)])
def test_the_loader_tells_closely_what_rows_of_changing_number_cannot(loaded, took_effect):
    today, other = counted(0, 16, PADDED, PADDED), counted(1, 4, PADDED, PADDED)
    today.result.ranks[0].loaded_samples_per_step = [32] * 6
    other.result.ranks[0].loaded_samples_per_step = [loaded] * 6
    assert (ignored_parameters.contradiction(JOB, today, other) is None) == took_effect
    other.result.ranks[0].epoch_steps_by_loader = [1]
    assert took_effect or "whole epoch gave it 24" in ignored_parameters.contradiction(
        JOB, today, other
    )


def test_a_stall_that_a_smaller_batch_has_not_reached_yet_is_within_the_interval():
    """An epoch has 256 samples, and its workers take 1.5 s to start."""
    small, large = (
        step_time.timed(run(step_seconds=[each + 1.5 * (n * size % 256 == 0) for n in range(40)]))
        for size, each in ((4, 0.024), (32, 0.052))
    )
    small, large = speedup.Speed(4, [small], [small]), speedup.Speed(32, [large], [large])
    truth = (64 * 0.024 + 1.5) / (8 * 0.052 + 1.5)
    assert speedup.over(large, small).high > truth
    assert speedup.over(small, large).low < 1 / truth


def test_a_gain_that_slower_saves_would_undo_is_not_shown():
    def saving(each, save):
        seconds = [each + save * (n % 10 == 9) for n in range(40)]
        timed = step_time.timed(run(step_seconds=seconds, phase_steps=[9, 19, 29, 39]))
        return speedup.Speed(1, [timed] * 2, [timed] * 2)

    assert speedup.over(saving(0.04, 1), saving(0.06, 0.05)).low < 65 / 140
    gain = speedup.over(saving(0.04, 1), saving(0.06, 1))
    assert 1.1 < gain.low < 160 / 140 < gain.estimate


@pytest.mark.parametrize(
    ("steps", "period", "recur"),
    [([20], 20, False), ([3], 37, False), ([2, 4, 8, 16], 24, False), ([10, 20, 30], 10, True)],
)
def test_how_often_a_job_evaluates_is_read_from_when_it_did(steps, period, recur):
    made = run(step_seconds=[1 + 60 * (n in steps) for n in range(40)], phase_steps=steps)
    assert step_time.timed(made).with_phases().step_seconds == pytest.approx(1 + 60 / period)
    assert phases.recur(made) == recur


@pytest.mark.parametrize(
    ("costs", "each"),
    [
        ({25: 30, 50: 2}, 2),
        ({10: 30, 20: 2, 30: 2, 40: 2}, 2),
        ({25: 30}, 30),
        ({25: 30, 45: 2}, 30),  # The second is no return of the first.
    ],
)
def test_what_only_the_first_evaluation_pays_is_warm_up(costs, each):
    made = run(step_seconds=[1 + costs.get(n, 0) for n in range(60)], phase_steps=list(costs))
    assert step_time.timed(made, 40).aside_seconds == pytest.approx(each)


def test_a_point_that_met_more_saves_by_chance_keeps_its_gain():
    def saving(each, steps):
        made = run(step_seconds=[each + (n in steps) for n in range(40)], phase_steps=steps)
        return speedup.Speed(1, *[[step_time.timed(made)] * 2] * 2)

    assert speedup.over(saving(0.03, [12, 20, 31]), saving(0.07, [25])).low > 1.2


def test_evaluations_that_only_a_larger_batch_met_are_within_the_interval():
    """An epoch has 256 samples, and an evaluation of 1.5 s follows it."""
    ends = list(range(8, 40, 8))
    large = run(step_seconds=[0.052 + 1.5 * (n in ends) for n in range(40)], phase_steps=ends)
    small, large = ([step_time.timed(one)] for one in (run(step_seconds=[0.024] * 40), large))
    gain = speedup.over(speedup.Speed(32, large, large), speedup.Speed(4, small, small))
    assert 1 < gain.low < 1.1 * (64 * 0.024 + 1.5) / (8 * 0.052 + 1.5) < gain.estimate


@pytest.mark.parametrize(("cold_steps", "least"), [(4, 0.8), (2, 4)])
def test_a_cache_that_only_a_larger_batch_has_filled_is_within_the_interval(cold_steps, least):
    """A sample takes 1 ms, and 4 ms more until it is cached."""
    large = run(step_seconds=[0.128 * (1 + 4 * (n < cold_steps)) for n in range(40)])
    small, large = ([step_time.timed(one)] * 2 for one in (run(step_seconds=[0.04] * 40), large))
    gain = speedup.over(speedup.Speed(128, large, large), speedup.Speed(8, small, small))
    assert least < gain.low < least + 1 and (gain.low < 1) == (cold_steps == 4)


def test_shorter_samples_are_told_from_a_gain():
    today = counted(0, 16, 32, 3200)
    assert counted_work.elements_share(JOB, today, counted(1, 4, 32, 800)) == 0.25
    for same in counted(1, 4, 32, 3200), counted(1, 4, 32, PADDED), counted(1, 4, 8, 3200):
        assert counted_work.elements_share(JOB, today, same) is None


def counted(point, passes, rows, elements):
    def each(count):
        return count if isinstance(count, list) else [count] * 6

    lists = {"passes": passes, "rows": rows, "elements": elements}
    return run(JOB.grid.points[point], **{f"{k}_per_step": each(v) for k, v in lists.items()})


PADDED = [100, 130, 90, 160, 110, 120]


@pytest.mark.parametrize(
    ("today", "other", "named"),
    [
        ((16, 32, 320), (4, 32, 320), None),
        ((16, 32, 320), (4, [32, 32, 8] * 2, [320, 320, 80] * 2), None),
        ((16, 32, PADDED), (4, 32, [2 * n for n in PADDED]), None),
        ((16, 16, PADDED), (4, 4, PADDED[::-1]), None),  # Packed into one row.
        ((16, 1600, 3200), (4, 400, 3200), None),  # The sequence comes first.
        ((16, PADDED, [2 * n for n in PADDED]), (4, PADDED, [8 * n for n in PADDED]), None),
        ((16, PADDED, [2 * n for n in PADDED]), (4, PADDED, [6 * n for n in PADDED]), "`batch`"),
        ((1, 100, 200), (1, 100, 800), "`accumulate` did"),  # The sequence comes first here too.
        ((16, 32, 320), (4, 8, 80), "`batch` did"),
        ((16, 32, PADDED), (4, 8, PADDED), "`batch` did"),
        ((16, 16, PADDED), (4, 4, [n // 4 for n in PADDED]), "`batch` did"),
        ((16, 32, 320), (16, 128, 1280), "`accumulate` did"),
    ],
)
def test_counted_work_is_held_against_samples_per_step(today, other, named):
    said = ignored_parameters.contradiction(JOB, counted(0, *today), counted(1, *other))
    assert said.startswith(named) if named else said is None


def test_an_assumed_value_is_left_out_today_and_held_against_the_counted_work():
    keys = {"command": ["t", "{batch}", "--every", "{accumulate}"], "assumed": ["accumulate"]}
    job = Job.model_validate(
        KEYS | keys | {"parameters": {"batch": ["4", "2"], "accumulate": "4 / batch"}}
    )
    today, other = job.grid.points
    assert [job.at(p).command for p in (today, other)] == [["t", "4"], ["t", "2", "--every", "2"]]

    def said(rows):
        runs = (
            run(p, rows_per_step=[n] * 6, elements_per_step=[n] * 6)
            for p, n in ((today, rows), (other, 4))
        )
        return ignored_parameters.contradiction(job, *runs)

    assert said(4) is None
    assert "assumed to be 1 today, and the job as it is trains on 32 rows" in said(32)
    assert "could not be counted" in said(0)


def test_stalls_of_very_different_lengths_still_give_an_interval():
    seconds = [1.0] * 40
    seconds[8::10] = 3, 60, 3, 60
    uneven, even = (step_time.timed(run(step_seconds=one)) for one in (seconds, [1.0] * 40))
    gain = speedup.over(speedup.Speed(1, [even], [even]), speedup.Speed(1, [uneven], [uneven]))
    assert 0 < gain.low < gain.estimate < gain.high


@pytest.mark.parametrize(
    ("passes", "rows", "elements", "is_doubted"),
    [(16, 32, 320, False), (8, 16, 160, True), (16, 16, 320, False), (16, 64, 640, False)],
)
def test_stated_samples_are_held_against_rows_that_are_known_to_be_samples(
    passes, rows, elements, is_doubted
):
    said = ignored_parameters.unconfirmed_samples(JOB, [counted(0, passes, rows, elements)])
    assert ("gives 32, but 16 rows entered" in said) if is_doubted else said is None


def test_the_bursts_of_a_slow_loader_widen_no_interval():
    """As on an H200, where 4 workers needed 200 ms for a batch and 12 needed 70."""

    def loading(need, seconds):
        made = run(step_seconds=seconds, worker_seconds_per_step=[[need] * 40])
        return speedup.Speed(1, *[[step_time.timed(made)] * 2] * 2)

    few = loading(0.2, [0.03 + 0.64 * (n > 8 and n % 4 == 1) for n in range(40)])
    many = loading(0.07, [0.03 + 0.25 * (n in (25, 37)) for n in range(40)])
    gain = speedup.over(many, few)
    assert 2.2 < gain.low < gain.estimate == pytest.approx(0.2 / 0.07)


def test_a_lone_evaluation_counts_for_no_more_than_a_warm_one_took():
    made = step_time.timed(
        run(step_seconds=[1 + 50 * (n == 25) for n in range(40)], phase_steps=[25])
    )
    assert [made.with_phases(most).step_seconds for most in (5, 99)] == pytest.approx([1.2, 3])


def test_rows_that_equal_one_batch_size_by_chance_are_no_samples():
    """The sequence comes first, and is 8 long."""
    runs = [counted(0, 16, 128, 256), counted(1, 4, 32, 256)]
    job = Job.model_validate(KEYS | {"samples_per_step": "batch * accumulate * 3"} | VALUES)
    assert ignored_parameters.unconfirmed_samples(job, runs) is None


def test_the_micro_batch_is_the_parameter_that_a_pass_follows():
    """The model is called eight times in a pass, so today's rows are just the accumulation."""
    runs = [counted(0, 16, 256, 2560), counted(1, 4, 256, 2560)]
    assert counted_work.batch_parameter(JOB, runs) == "batch"


@pytest.mark.parametrize(
    ("fields", "idle"),
    [({}, 0.2), ({"worker_seconds_per_step": [[2] * 40]}, 0.6), ({"phase_steps": [5]}, None)],
)
def test_the_gpus_share_is_that_of_the_training_steps_at_their_true_pace(fields, idle):
    seconds = [1 + 20 * (n in fields.get("phase_steps", ())) for n in range(40)]
    made = run(step_seconds=seconds, **fields)
    made.result.gpu_busy_share = 0.8
    assert time_use([made], False).gpu_idle_share == pytest.approx(idle)


def test_a_schedule_that_moves_with_each_pass_is_the_same_schedule():
    today, other = counted(0, 16, 32, 320), counted(1, 4, 32, 320)
    for one, passes in ((today, 16), (other, 4)):
        one.result.ranks[0].learning_rates = [[min((n - 1 / passes) / 3, 1)] for n in range(1, 7)]
    assert difference(today, other, True) is None


def test_cycles_that_differ_by_a_step_are_the_same_schedule():
    today, other = counted(0, 16, 32, 320), counted(1, 4, 32, 320)
    for one, cycle in ((today, 7), (other, 8)):
        one.result.ranks[0].learning_rates = [[1 - n % cycle / cycle] for n in range(40)]
    assert difference(today, other, True) is None


def test_the_rate_of_each_group_is_compared():
    today, other = counted(0, 16, 32, 320), counted(1, 4, 32, 320)
    for one, rate in ((today, 0.01), (other, 0.04)):
        one.result.ranks[0].learning_rates = [[1.0, rate]] * 6
    assert "is 0.04 in step 1, and today's is 0.01" in difference(today, other, True)


def test_a_schedule_that_differs_only_after_a_shared_warm_up_is_another():
    today, other = counted(0, 16, 32, 320), counted(1, 4, 32, 320)
    for one, end in ((today, 1200), (other, 400)):
        rates = [min(n / 100, (end - n) / (end - 100)) for n in range(203)]
        one.result.ranks[0].learning_rates = [[rate] for rate in rates]
    assert "in step 203" in difference(today, other, True)


@pytest.mark.parametrize(
    ("period", "seconds", "said"), [(20, 9, True), (20, 1.1, False), (5, 9, False)]
)
def test_dear_evaluations_that_follow_the_micro_batches_are_no_gain(period, seconds, said):
    today, other = counted(0, 16, 32, 320), counted(1, 4, 32, 320)
    for one, every in ((today, 5), (other, period)):
        rank = one.result.ranks[0]
        rank.phase_steps = list(range(every, 40, every))
        rank.step_seconds = [seconds if n in rank.phase_steps else 1 for n in range(40)]
    assert ("in 1 of 40 steps, and today's in 7" in str(difference(today, other, True))) == said


def test_an_evaluation_that_recurs_counts_though_the_warm_up_outlasts_it():
    seconds = [41 if n == 20 else 1.1 if n < 22 else 1 for n in range(40)]
    timed = step_time.timed(run(step_seconds=seconds, phase_steps=[20]))
    assert timed.steps[0] == 22 and timed.with_phases().step_seconds == pytest.approx(3)


@pytest.mark.parametrize(
    ("todays", "ours", "is_longer"), [(8, 32, True), (35, 40, True), (8, 9, False), (8, 20, False)]
)
def test_a_length_in_micro_batches_is_another_training(todays, ours, is_longer):
    today, other = counted(0, 16, 32, 320), counted(1, 4, 32, 320)
    for one, steps in ((today, todays), (other, ours)):
        one.result.ranks[0].step_seconds = [1] * steps
        one.result.ranks[0].elements_per_step = [320] * steps
    assert (f"ends after {todays}" in str(difference(today, other, True))) == is_longer
    today.result.ranks[0].elements_per_step[-1] += 320 * (ours - todays)  # Leftovers.
    assert difference(today, other, True) is None


@pytest.mark.parametrize("passes", [[16, 16, 16, 20, 16, 16], [16, 30] * 3])
def test_leftovers_that_join_the_next_step_do_not_fault_the_stated_samples(passes):
    uneven = counted(0, passes, [2 * n for n in passes], [20 * n for n in passes])
    assert ignored_parameters.unconfirmed_samples(JOB, [uneven]) is None
    assert ignored_parameters.contradiction(JOB, uneven, counted(1, 4, 32, 320)) is None


@pytest.mark.parametrize(("rows", "passes"), [([8, 8, 8, 2], [4, 4, 4, 1]), ([14, 8], [7, 4])])
def test_an_evaluation_is_spread_over_the_samples_of_its_epoch(rows, passes):
    epoch = [rows[0] / 8 + 5, *(n / 8 for n in rows[1:])]
    timed = step_time.timed(
        run(
            step_seconds=[1] * len(rows) + epoch * 9,
            rows_per_step=[8] * len(rows) + rows * 9,
            passes_per_step=[4] * len(rows) + passes * 9,
            phase_steps=[len(rows) * n for n in range(1, 10)],
        )
    )
    assert 8 / timed.with_phases().step_seconds == pytest.approx(sum(rows) / sum(epoch), rel=0.02)


def test_an_accumulation_that_ramps_up_does_not_bear_out_the_stated_samples():
    job = Job.model_validate(KEYS | {"samples_per_step": "32"} | VALUES)
    passes = [1, 1, 2, 4, 6, 7]
    ramp = counted(0, passes, [2 * n for n in passes], [20 * n for n in passes])
    assert "gives 32, but 8 rows entered" in ignored_parameters.unconfirmed_samples(job, [ramp])


@pytest.mark.parametrize(
    ("epochs", "share", "samples"),
    [
        ((60, 80), 0.75, 24),  # More padding, so fewer samples.
        ((60, 48), 1.2, 40),
        ((60, 61), 0.98, 32),  # Rounding.
        ((60, 80), 1, 32),  # The rows say otherwise.
        ((60, 240), 0.4, 32),  # As many batches as today: the sampler sets its own length.
        ((3, 2), 1.5, 32),
    ],
)
def test_an_epochs_length_tells_the_samples_under_a_budget_of_tokens(epochs, share, samples):
    rows = [round(share * count) for count in PADDED]
    today, other = counted(0, 16, PADDED, PADDED), counted(1, 4, rows, PADDED)
    for run, steps in zip((today, other), epochs, strict=True):
        run.result.ranks[0].epoch_steps_by_loader = [steps] if steps else []
    assert counted_work.samples_of(JOB, today, other) == samples
    other.result.ranks[0].loaded_samples_per_step = [32, 4] * 3
    assert counted_work.samples_of(JOB, today, other) == 32


@pytest.mark.parametrize(("share", "differs"), [(1.05, False), (1.25, True), (4, False)])
def test_a_budget_of_tokens_that_holds_more_rows_is_seen_without_an_epoch(share, differs):
    rows = [round(share * count) for count in PADDED]
    today, other = counted(0, 16, PADDED, PADDED), counted(1, 4, rows, PADDED)
    assert bool(other_rows(RunPair(today, other))) == differs


def test_a_loaders_bursts_are_no_stalls_that_another_point_has_yet_to_reach():
    fields = {"step_seconds": [1, 1, 1, 7] * 3 + [1] * 3, "worker_seconds_per_step": [[2.5] * 15]}
    bursts = step_time.timed(run(**fields))
    assert bursts.is_loader_bound
    assert speedup.unreached_stalls(speed([1] * 15), speedup.Speed(1, [bursts], [bursts])) == 0
