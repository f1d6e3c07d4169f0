"""The sampler and the decision over job parameters, on the jobs of benchmarks/point_rates.py."""

import importlib
from dataclasses import replace
from pathlib import Path

import pytest

from autotune.search.points import decision
from autotune.search.points.evidence import Evidence, Sighting, usual_step_seconds


@pytest.fixture(scope="module")
def bench():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        return importlib.import_module("point_rates")


@pytest.mark.parametrize(
    ("limit_gib", "best"), [(14, ("8", "on")), (20, ("8", "off")), (45, ("32", "off"))]
)
@pytest.mark.parametrize("slots", [1, 3])
def test_finds_the_best_point_of_the_measured_table(bench, limit_gib, best, slots):
    trials = bench.Trials(bench.neox(limit_gib), "quiet", seed=0)
    assert tuple(dict(bench.ours(trials, 15, slots)).values()) == best


def test_beats_random_points_and_doubling_on_made_up_jobs(bench):
    jobs = [bench.made_up(seed) for seed in range(15)]
    ours, *rivals = (
        bench.rates(method, jobs, "quiet", 15)
        for method in (bench.ours, bench.at_random, bench.doubling)
    )
    assert ours.close >= 0.8
    assert all(ours.speed > rival.speed + 0.03 for rival in rivals)


def test_larger_is_not_taken_to_be_faster(bench):
    job = bench.neox(45)
    job = replace(job, seconds={point: 1 / seconds for point, seconds in job.seconds.items()})
    assert dict(bench.ours(bench.Trials(job, "quiet", 0), 8)) == dict(job.best)
    assert dict(job.best)["batch"] == "1"


def test_a_value_that_always_crashes_is_given_up(bench):
    job = bench.neox(45)
    job = replace(
        job, seconds={p: s for p, s in job.seconds.items() if ("checkpointing", "on") in p}
    )
    trials = bench.Trials(job, "quiet", 0)
    assert bench.ours(trials, 8) == job.best
    assert sum(run.ending == "failed" for run in trials.evidence.sightings) <= 3


def test_the_least_memory_wins_among_the_fastest_that_leave_their_headroom(bench):
    grid = bench.neox(20).grid
    today, fast, lean, risky, wrong = grid.points[:5]
    runs = (
        Sighting(today, step_seconds=2, peak_bytes=10),
        Sighting(fast, step_seconds=1, peak_bytes=90),
        Sighting(lean, step_seconds=1.009, peak_bytes=50),
        Sighting(risky, step_seconds=0.5, peak_bytes=95, headroom_bytes=10),
        Sighting(wrong, "wrong_loss", step_seconds=0.1, peak_bytes=10),
    )
    evidence = Evidence(grid, runs, limit_bytes=100, max_slowdown=0.01)
    assert decision.pick(evidence).point == lean
    assert decision.pick(replace(evidence, max_slowdown=0)).point == fast
    assert decision.pick(replace(evidence, sightings=runs[3:])).point == risky
    assert decision.pick(replace(evidence, limit_bytes=5)) is None
    assert [tried.point for tried in decision.front(evidence)] == [today, lean, fast, risky]
    assert decision.repeats(evidence) == [fast, lean]
    gain = decision.speedup(evidence, fast)
    assert gain.low < gain.estimate == pytest.approx(2) and gain.high > 2


def test_a_save_does_not_drown_the_step_time_but_a_recurring_stall_counts():
    assert usual_step_seconds([9, 2, *[1] * 9, 30, *[1] * 4]) == 1
    assert usual_step_seconds([9, 2, *[1, 1, 1, 9] * 4]) == 3
    assert usual_step_seconds([]) is None
