import random

import pytest

from autotune.model.runs import RankResult, TrialResult
from autotune.search.timing import Timing, allocator_share

WORK = [0.1, 0.5, 0.2, 0.9] * 10


def run(config, seconds, gpu="0"):
    rank = RankResult(step_seconds=seconds, device_uuid=gpu)
    return TrialResult(name="run", config=config, status="ok", ranks=[rank])


def runs(config, factor, seed):
    rng = random.Random(seed)
    return [run(config, [s * factor * rng.gauss(1, 0.01) for s in WORK]) for _ in range(3)]


def test_steps_of_very_different_lengths_still_give_a_narrow_interval():
    ratio = Timing(runs("a", 1, 0) + runs("b", 1.03, 1), paired=True).ratio("b", "a")
    assert 1.02 < ratio.low < 1.03 < ratio.high < 1.04


def test_warm_up_and_a_stall_are_left_out_but_a_recurring_slow_step_counts():
    base, other = runs("a", 1, 0), runs("b", 1, 1)
    other[0].ranks[0].step_seconds[0] += 60
    other[1].ranks[0].step_seconds[20] += 5
    assert Timing(base + other, True).ratio("b", "a").estimate == pytest.approx(1, abs=0.005)
    for result in other:
        result.ranks[0].step_seconds[30] += 5
    assert Timing(base + other, True).ratio("b", "a").low > 1.25


def test_a_step_that_grows_the_peak_is_left_out_of_every_run():
    base, other = runs("a", 1, 0), runs("b", 1, 1)
    for result in other:
        result.ranks[0].step_seconds[20] += 5
        result.ranks[0].reserved_bytes_per_step = [1000] * 20 + [1500] * 20
    assert Timing(base + other, True).ratio("b", "a").estimate == pytest.approx(1, abs=0.005)


def test_single_runs_and_runs_on_different_gpus_give_no_ratio():
    assert Timing([run("a", WORK), run("b", WORK)], True).ratio("b", "a") is None
    apart = [*runs("a", 1, 0), run("b", WORK, gpu="1"), run("b", WORK, gpu="1")]
    assert Timing(apart, True).ratio("b", "a") is None


def test_allocator_time_counts_the_second_half_of_the_worst_rank():
    ranks = [
        RankResult(step_seconds=[1] * 4, allocator_seconds_per_step=[0.9, 0.9, late, late])
        for late in (0.01, 0.02)
    ]
    assert allocator_share(TrialResult(name="", config="", status="ok", ranks=ranks)) == 0.02
