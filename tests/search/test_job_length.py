"""The length of a job, from where its loops stood after 40 steps. Today's steps have 8 passes."""

import re

import pytest

from autotune.configs import DEFAULT, Config
from autotune.model.candidate import Candidate
from autotune.model.journal import Observation
from autotune.model.runs import RankResult, TrialResult
from autotune.search.evidence import job_length, resume_position, schedules
from autotune.search.evidence.run_pair import RunPair

TEN_EPOCHS = 0, 10, True


def run(limits, means=(), passes=8, **fields):
    rank = RankResult(
        step_seconds=[1] * 40,
        passes_per_step=[passes] * 40,
        rows_per_step=[8] * 40,
        epoch_steps_by_loader=[100],
        loop_limits={f"train.py:{line}": one for line, one in enumerate(limits)},
        mean_rates_ahead=means,
        **fields,
    )
    result = TrialResult(name="", config=DEFAULT, status="ok", ranks=[rank])
    candidates = (Candidate(Config(DEFAULT)),)
    return Observation(name="", purpose="survey", candidates=candidates, steps=40, result=result)


@pytest.mark.parametrize(
    ("today", "other", "said"),
    [
        ([(320, 1600, True)], [(40, 1600, True)], "more steps .* micro-batches up to 1,600"),
        ([(320, 1600, True)], [(40, 200, True)], None),
        ([(40, 800, False)], [(40, 160, False)], "fewer steps .* up to 160, and today up to 800"),
        ([(0, 5, True)], [(0, 40, True)], "more steps .* up to 40, and today up to 5"),
        ([TEN_EPOCHS, (320, 10**6, False)], [TEN_EPOCHS, (40, 10**6, False)], None),
        ([(320, 800, False), (320, 4000, False)], [(40, 100, False), (40, 4000, False)], "4,000"),
        ([TEN_EPOCHS, (1, 2, False)], [TEN_EPOCHS, (0, 1, False)], None),
        ([(90, 512, False)], [(500, 512, False)], None),
    ],
    ids=[
        "same",
        "derived",
        "steps",
        "epochs",
        "never reached",
        "in an epoch",
        "accumulation",
        "a length",
    ],
)
def test_the_first_limit_must_come_after_as_many_steps(today, other, said):
    found = job_length.difference(RunPair(run(today), run(other, passes=1)))
    assert re.search(said, found) if said else found is None


@pytest.mark.parametrize(
    ("epoch", "skipped", "said"),
    [(1, 50, None), (8, 50, "stands at 8 of 10, and today at 1"), (1, 0, "0 batches .* where 50")],
)
def test_a_resumed_job_must_stand_where_todays_does(epoch, skipped, said):
    today = run([(1, 10, True)], skipped_batches=400)
    other = run([(epoch, 10, True)], passes=1, skipped_batches=skipped)
    found = resume_position.difference(RunPair(today, other))
    assert re.search(said, found) if said else found is None


@pytest.mark.parametrize("loads_state", [False, True])
def test_a_fresh_job_may_read_some_batches_ahead(loads_state):
    today, other = (run([], (), n, skipped_batches=32, loads_state=loads_state) for n in (8, 1))
    assert bool(resume_position.difference(RunPair(today, other))) == loads_state


@pytest.mark.parametrize(("epochs", "differs"), [(1, False), (10, True)])
def test_a_schedule_is_not_compared_far_beyond_the_jobs_end(epochs, differs):
    limits = [(0, epochs, True)]
    found = schedules.difference(RunPair(run(limits, [1, 1, 1, 1]), run(limits, [1, 1, 0.8, 0.4])))
    assert bool(found) == differs
