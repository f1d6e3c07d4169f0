"""Compares the learning rates of two runs, given as formulas of the step."""

from autotune.configs import DEFAULT, Config
from autotune.model.candidate import Candidate
from autotune.model.journal import Observation
from autotune.model.runs import RankResult, TrialResult
from autotune.search.evidence import schedules
from autotune.search.evidence.run_pair import RunPair


def run_with(rate, steps=12):
    rank = RankResult(step_seconds=[1] * steps, learning_rates=[[rate(n)] for n in range(steps)])
    result = TrialResult(name="run", config=DEFAULT, status="ok", ranks=[rank])
    asked = {"purpose": "survey", "candidates": (Candidate(Config(DEFAULT)),), "steps": steps}
    return Observation(name="run", result=result, **asked)


def difference(todays_rate, other_rate):
    return schedules.difference(RunPair(run_with(todays_rate), run_with(other_rate)))


def test_a_long_schedule_that_has_hardly_moved_yet_shows_its_length():
    def decay(length):
        return lambda n: 1 - (n / length) ** 2

    assert "schedule has another length" in difference(decay(144_000), decay(36_000))
    assert difference(decay(144_000), decay(132_000)) is None


def test_a_high_start_hides_no_small_rates_that_differ_after_it():
    said = difference(lambda n: 4e-7 if n > 3 else 1, lambda n: 1e-7 if n > 3 else 1)
    assert "rate is 1e-07 in step 12, and today's is 4e-07" in said


def test_short_cycles_that_are_read_a_part_of_a_step_apart_are_one_schedule():
    assert difference(lambda n: 1 - (n % 5 + 0.75) / 5, lambda n: 1 - n % 5 / 5) is None
