"""What the watcher's census adds to a failure on a card of 80 GiB."""

import pytest
from made_logs import MAIN, error, traceback
from made_traces import GIB, Job

from autotune.diagnosis import diagnose as of_trace
from autotune.runtime.watch.census import Census

FORWARD, BACKWARD = "net.py:9 forward", "/site-packages/torch/autograd/graph.py:8 backward"
GENERATE = f"{FORWARD}, transformers/generation/utils.py:5 generate"
JOIN = "transformers/trainer_pt_utils.py:nested_concat"


def census(weights=2, gradients=0, optimizer=0, stored=0, passes=1, optimizers=1, **named):
    sizes = (size * GIB for size in (weights, gradients, optimizer, stored))
    counted = Census(*sizes, 10 * stored, passes, optimizers, **named)
    return {f"census_{name}": value for name, value in counted._asdict().items()}


def failure(tmp_path, facts, stack=FORWARD, grad=1, request=4, live=78, steps=0, leak=0, load=0):
    """Diagnoses a job that failed after `steps` of 4 GiB, each of which kept `leak` more."""
    sizes = {"card": 80, "whole_card": 80, "reserved_at_failure": 79, "free_at_failure": 1}
    sizes |= {"failed_request": request, "live_at_failure": live}
    stated = {f"{name}_bytes": size * GIB for name, size in sizes.items()}
    job = Job(**facts, **stated, failed_stack=stack.replace(",", " "), failed_with_grad=grad)
    if load:
        job.touch(load * GIB)
    for _ in range(steps):
        job.allocate(leak * GIB or 512)
        job.touch(*[GIB // 8] * 32)
        job.step()
    job.allocate((live - leak * steps) * GIB)
    return of_trace(job.load(tmp_path))


@pytest.mark.parametrize(
    ("facts", "more", "culprit", "first"),
    [
        (census(), {}, "activations", "Halve the batch"),
        (census(scores_bytes=20 * GIB, logits_bytes=12 * GIB), {}, "attention", "SDPA"),
        (census(scores_bytes=8 * GIB), {}, "activations", "Halve the batch"),
        (census(logits_bytes=20 * GIB), {"stack": BACKWARD, "grad": 0}, "logits", "in chunks"),
        (census(weights=45), {}, "activations", "Halve the batch"),
        (census(weights=70), {"stack": BACKWARD, "grad": 0}, "weights", "smaller type"),
        (census(18, 18, 36), {}, "optimizer_state", "8 bits"),
        (census(passes=30), {}, "activations", "`backward()` on each"),
        (census(passes=30, optimizers=0), {}, "activations", "no_grad"),
        (census(passes=30, gradients=2), {}, "activations", "Halve the batch"),
        (census(stored=70, passes=0), {"grad": 0}, "evaluation_outputs", "`.cpu()`"),
        (census(stored=70), {"stack": BACKWARD, "grad": 0}, None, "`.cpu()`"),
        (census(0, stored=70, passes=0), {"stack": "data.py:3 load"}, None, "dataset"),
        (census(stored=70, passes=0), {"stack": GENERATE, "grad": 0}, "activations", "batch"),
        (census(passes=0), {"stack": "score.py:3 main"}, None, "Halve the batch"),
        (census(), {"request": 120, "live": 3}, None, "shapes"),
        (census(), {"live": 66, "request": 9}, "activations", "Halve the batch"),
        (census(), {"steps": 9}, "activations", "Cap the length"),
        (census(), {"steps": 9, "load": 60}, "activations", "Cap the length"),
        (census(passes=12), {"steps": 12, "leak": 6}, None, "`.item()`"),
        (census(stored=72), {"steps": 12, "leak": 6}, None, "Find the list"),
    ],
)
def test_the_census_says_what_holds_the_card(tmp_path, facts, more, culprit, first):
    answer = failure(tmp_path, facts, **more)
    assert answer.culprit == culprit
    assert first in answer.findings[0].next_step


def test_what_was_counted_is_said_where_no_kind_of_culprit_fits(tmp_path):
    answer = failure(tmp_path, census(stored=70))
    assert [one.saving_bytes for one in answer.findings[0].remedies] == [70 * GIB, None]
    assert "700 stored tensors" in answer.summary and not answer.culprit_reason


def test_gathered_predictions_come_before_their_holes_and_before_no_grad(tmp_path, diagnose):
    log = traceback([MAIN, JOIN], error("12.00 GiB", live="24.00 GiB", holes="15.00 GiB"))
    facts = {"failed_in": "evaluation"}
    watched = failure(tmp_path, facts, JOIN.replace(":", ":7 "), request=30, live=40, steps=6)
    for answer in (diagnose(log), watched):
        assert answer.culprit == "evaluation_outputs"
        assert "eval_accumulation_steps" in answer.findings[0].next_step
