"""Real jobs that train otherwise with another micro-batch, searched on the CPU."""

import re

import pytest

from autotune.errors import BadInput


def rejections(search_of, job, count):
    """Adds the values below `count` one at a time, and returns why each was rejected, if it was."""
    for known in range(2, count + 1):
        points = search_of(job, list(range(known)), known, steps=12).tuning.points
    assert len(points) == count
    return {one.parameters["v"]: one.reason for one in points if one.samples_per_second is None}


def test_a_point_whose_accumulation_changes_the_schedule_is_rejected(search_of):
    job = """passes = 1 if int(value) else 4
    torch.optim.SGD(model.parameters(), torch.tensor(min(n / (8 * passes), 1.0))).step()
    step(0.01 * passes, 4 // passes, passes)"""
    said = rejections(search_of, job, 2)
    assert "Its learning rate is 1 in step 9, and today's is 0.25" in said[1]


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


@pytest.mark.parametrize(("samples", "batch"), [("100 * batch", 2), ("33", 16)])
def test_an_epoch_of_so_many_batches_keeps_todays_batch(search_of, samples, batch):
    result = search_of(accumulating(samples), [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert result.best.parameters == {"v": batch}
    said = "Rejected: v=16. A DataLoader lasts for 100 steps, and today for 12"
    assert any(said in line for line in result.verdict.details) == (batch == 2)
    assert not any("drop_last" in warning for warning in result.warnings)


LOAD = "(a := torch.optim.SGD([model.bias])).load_state_dict(a.state_dict() | {'state': {0: {}}})"
READ_PAST = "loader = iter(loader); [next(loader) for _ in range({})]"
LEFT_OUT = "loader = torch.utils.data.DataLoader(data[{} * batch :], batch)"


@pytest.mark.parametrize(
    ("resume", "said"),
    [
        (
            f"{LOAD}; {READ_PAST.format(40)}",
            "skips 40 batches before its first step, where 5 would",
        ),
        (f"{LOAD}; {READ_PAST.format('640 // batch')}", ""),
        (f"{LOAD}; list(zip(range(40), loader))", ""),
        (LEFT_OUT.format(40), "lasts for 60 steps, and today for 95, so an epoch is other work"),
    ],
    ids=[
        "reads past micro-batches",
        "reads past samples",
        "looks first",
        "leaves out micro-batches",
    ],
)
def test_a_job_must_resume_at_the_same_place_in_its_data(search_of, resume, said):
    job = accumulating(1600).replace("\n    for count", f"\n    {resume}\n    for count")
    result = search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert result.best.parameters == {"v": 2 if said else 16}
    assert said in " ".join(result.verdict.details)


@pytest.mark.parametrize(
    ("scores", "said"),
    [
        ("(y @ torch.cat([y, y]).T).log_softmax(-1)", "against 32 of its micro-batch, and today's"),
        ("(y @ y.T).sigmoid()", "against 16 of its micro-batch, and today's against 2"),
        ("torch.stack([row.max().exp().log().abs() for row in y @ y.T])", "against 16 of its"),
        ("(y @ ones).mean() + (y @ ones[:, :2]).mean()", ""),
    ],
    ids=["softmax", "pairs", "a loop over pairs", "layers as wide as each batch"],
)
def test_a_loss_that_compares_samples_keeps_the_batch(search_of, scores, said):
    job = f"""batch, ones = int(value), torch.ones(model.out_features, 16)
    for _ in range(16 // batch):
        time.sleep(0.01); y = model(torch.ones(batch, 8))
        loss = ({scores}).mean() + (y @ ones).log_softmax(-1).mean()
        (loss * batch / 16 if batch < 16 else loss).backward()
    mark_step()"""
    result = search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert result.best.parameters == {"v": 2 if said else 16}
    assert said in " ".join(result.verdict.details)


@pytest.mark.parametrize(
    ("start", "said"),
    [("n * passes + k >= 48", "same for 12 of 12 steps, and today's for 6"), ("n >= 6", "")],
)
def test_a_second_loss_must_set_in_at_the_same_step(search_of, start, said):
    job = f"""batch = int(value); passes = 16 // batch
    for k in range(passes):
        time.sleep(0.01); (model(torch.ones(batch, 8)).mean() / passes).backward()
        if {start}: (model.bias.sum() / passes).backward()
    mark_step()"""
    result = search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert result.best.parameters == {"v": 2 if said else 16}
    assert said in " ".join(result.verdict.details)


@pytest.mark.parametrize(("bad", "batch"), [(0.06, 2), (0.001, 8)])
def test_a_larger_batch_must_not_skip_more_samples(search_of, bad, batch):
    job = f"""batch = int(value)
    if not n: mark_step()
    for rows in torch.rand(64, 8).split(batch):
        if rows[:, 0].min() > {bad}: time.sleep(0.003); (model(rows).mean() * batch).backward()
    mark_step()"""
    result = search_of(job, [2, 8], steps=16, max_steps=16, samples_per_step=64)
    assert result.best.parameters == {"v": batch}
    assert ("skips a micro-batch" in " ".join(result.verdict.details)) == (batch == 2)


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


@pytest.mark.parametrize(
    ("divisor", "factors"), [("1", ["0.125"]), ("16 // batch", []), ("(16 // batch) ** 2", ["8"])]
)
def test_a_loss_that_follows_the_micro_batches_keeps_the_batch(search_of, divisor, factors):
    job = accumulating(1600, divisor=divisor)
    result = search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)
    details = " ".join(result.verdict.details)
    assert re.findall(r"Rejected: v=16. A step's summed loss is (\S+) times", details) == factors
    assert ("now trains on 8 times as many samples" in details) == (not factors)


UNDIVIDED, DIVIDED = "loss.backward()", "(loss * batch / 16).backward()"
CLIP = "torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)"
OWN_CLIP = "[one.grad.clamp_(-20, 20) for one in model.parameters()]"  # It acts only today.
AVERAGE = "[weight.grad.mul_(batch / 16) for weight in model.parameters()]"


@pytest.mark.parametrize(
    ("optimizer", "backward", "before_update", "said"),
    [
        ("SGD(weights, 1e-3)", UNDIVIDED, f"{AVERAGE}; {CLIP}", ""),
        ("SGD(weights, 1e-3)", DIVIDED, AVERAGE, "gradient is 8 times"),
        ("AdamW(weights)", UNDIVIDED, "pass", ""),
        ("AdamW(weights)", UNDIVIDED, CLIP, "summed loss"),
        ("AdamW(weights)", "(loss * (9 + n)).backward()", OWN_CLIP, "summed loss"),
    ],
)
def test_other_gradients_keep_the_batch_if_they_change_the_updates(
    search_of, optimizer, backward, before_update, said
):
    job = f"""batch, weights = int(value), model.parameters()
    if not n: optimizer = torch.optim.{optimizer}
    for _ in range(16 // batch):
        time.sleep(0.01); loss = model(torch.ones(batch, 8)).mean() + 100; {backward}
    {before_update}; optimizer.step(); optimizer.zero_grad()"""
    result = search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert result.best.parameters == {"v": 2 if said else 16}
    assert said in result.verdict.details[-1]


BY_HAND = "[one.grad.clamp_(-0.01, 0.01) for one in model.parameters()]"
SET_ASIDE = "total += model.weight.grad; model.zero_grad()"
BY_GRAD = "total += torch.autograd.grad(loss, model.weight)[0]"


@pytest.mark.parametrize(
    ("each_pass", "said"),
    [
        (f"{DIVIDED}; {BY_HAND}; total = model.weight.grad", "clears, clips or scales"),
        (f"{DIVIDED}; {SET_ASIDE}", ""),
        (BY_GRAD, "summed loss is 0.125 times"),
    ],
)
def test_gradients_that_the_job_handles_itself_are_compared(search_of, each_pass, said):
    job = f"""batch, total = int(value), 0
    if not n: optimizer = torch.optim.SGD([model.weight], 1e-3)
    for _ in range(16 // batch):
        time.sleep(0.01); loss = model(torch.ones(batch, 8)).mean() + 100; {each_pass}
    model.weight.grad = total; optimizer.step(); model.zero_grad()"""
    result = search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert result.best.parameters == {"v": 2 if said else 16}
    assert said in result.verdict.details[-1]


@pytest.mark.parametrize(("interval", "batch"), [("8", 2), ("40", 2), ("48 // batch", 16)])
def test_an_average_with_an_interval_must_move_in_as_many_steps(search_of, interval, batch):
    job = f"""batch = int(value)
    if not n: optimizer, it = torch.optim.AdamW(model.parameters()), 0
    if not n: ema = model.weight.detach().clone()
    for _ in range(16 // batch):
        time.sleep(0.01); (model(torch.ones(batch, 8)).mean() * batch / 16).backward(); it += 1
        if it % ({interval}) == 0: ema.lerp_(model.weight.data, 0.1)
    optimizer.step(); optimizer.zero_grad()"""
    result = search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert result.best.parameters == {"v": batch}
    assert ("(an EMA) moves in fewer of its" in result.verdict.details[-1]) == (batch == 2)


def test_a_copy_that_is_taken_at_uneven_times_is_not_compared(search_of):
    job = """batch = int(value)
    if not n: optimizer, best = torch.optim.AdamW(model.parameters()), model.weight.detach().clone()
    for _ in range(16 // batch): time.sleep(0.01); model(torch.ones(batch, 8)).mean().backward()
    optimizer.step(); optimizer.zero_grad()
    if n in {2: (2, 3, 4, 5, 11), 16: (3, 4, 11)}[batch]: best.copy_(model.weight.data)"""
    result = search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert result.best.parameters == {"v": 16}


@pytest.mark.parametrize("indent", ["    ", ""], ids=["each micro-batch", "each step"])
def test_an_average_of_the_weights_must_be_updated_as_often(search_of, indent):
    job = f"""batch = int(value)
    if not n: optimizer, ema = torch.optim.AdamW(model.parameters()), model.weight.detach().clone()
    for _ in range(16 // batch):
        time.sleep(0.01); (model(torch.ones(batch, 8)).mean() * batch / 16).backward()
    {indent}ema = ema * 0.999 + model.weight.data * 0.001
    optimizer.step(); optimizer.zero_grad()"""
    result = search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert result.best.parameters == {"v": 2 if indent else 16}
    assert ("(an EMA) with each micro-batch" in result.verdict.details[-1]) == bool(indent)


@pytest.mark.parametrize(
    ("loss", "is_rejected"),
    [("task * batch / 16 + router / 100", True), ("task + router / 100", False)],
)
def test_each_term_must_keep_its_part_of_the_loss(search_of, loss, is_rejected):
    job = f"""batch = int(value)
    if not n:
        optimizer = torch.optim.AdamW(model.parameters())
        model.register_forward_hook(lambda _, __, y: dict(a=y.mean() + 100, aux=y.mean() + 9))
    for _ in range(16 // batch):
        time.sleep(0.01); task, router = model(torch.ones(batch, 8)).values(); ({loss}).backward()
    optimizer.step(); optimizer.zero_grad()"""
    result = search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert result.best.parameters == {"v": 2 if is_rejected else 16}
    assert ("`aux` adds 0.125 times as much" in result.verdict.details[-1]) == is_rejected


def test_a_second_optimizers_gradients_count_too(search_of):
    job = """batch = int(value)
    if not n: first, second = (torch.optim.AdamW([weight]) for weight in model.parameters())
    for _ in range(16 // batch):
        second.zero_grad(); (model(torch.ones(batch, 8)).mean() * batch / 16).backward()
    first.step(); second.step(); first.zero_grad()"""
    result = search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert "and 12% of today's" in result.verdict.details[-1]


def test_a_loss_that_follows_an_ignored_parameter_names_that_parameter(search_of):
    job = """batch, passes, loss = (2, 8, 1) if value == "2" else (16, 2, 16)
    for _ in range(passes): (model(torch.ones(batch, 8)).mean() * 0 + loss).backward()
    mark_step()"""
    with pytest.raises(BadInput, match="did not take effect"):
        search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)


def test_what_is_left_of_a_short_epoch_may_change_the_samples_of_a_step(search_of):
    job = accumulating(40).replace(" or count == len(loader)", "")
    result = search_of(job, [4, 16], steps=12, max_steps=12, samples_per_step=16)
    assert any("13.3 samples on average, and today 19.3" in one for one in result.warnings)


def test_a_new_micro_batch_is_seen_where_every_other_step_is_short(search_of):
    result = search_of(accumulating(20), [4, 16], steps=12, max_steps=12, samples_per_step=16)
    assert any("The micro-batch changes" in line for line in result.verdict.details)
    assert not any("on average" in warning for warning in result.warnings)


def test_a_derived_limit_brings_a_word_on_what_else_counts_micro_batches(search_of):
    job = """batch = int(value)
    for it in range(1, 10**6):
        time.sleep(0.01); model(torch.ones(batch, 8)).sum().backward()
        if it % (16 // batch) == 0: mark_step()
        if it == 3200 // batch: break"""
    result = search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert result.best.parameters == {"v": 16}
    assert "such as a schedule's milestones" in " ".join(result.verdict.details)


@pytest.mark.parametrize(
    ("resumed_at", "end", "batch"),
    [
        (0, "it == iters", 2),
        (800, "it == iters", 2),
        (0, "it * batch == iters", 16),
        (0, "n == 50 or it == iters", 16),
    ],
)
def test_a_later_limit_that_counts_micro_batches_keeps_the_batch(search_of, resumed_at, end, batch):
    job = f"""batch, iters = int(value), 1600
    for it in range({resumed_at} + 1, 10**6):
        time.sleep(0.01); model(torch.ones(batch, 8)).sum().backward()
        if it % (16 // batch) == 0: n += 1; mark_step()
        if {end}: break"""
    result = search_of(job, [2, 16], steps=12, max_steps=12, samples_per_step=16)
    assert result.best.parameters == {"v": batch}
    said = r"Rejected: v=16. .* would train for more steps .*train.py:15:12 counts .* up to 1,600"
    details = " ".join(result.verdict.details)
    assert bool(re.search(said, details)) == (batch == 2)
    assert ("`$((800 + {left}))`" in details) == bool(resumed_at)
    assert "times as many samples" not in details


SCHEDULES = {
    "warm-up": [
        f"LambdaLR(sgd, lambda k: min(k / 50, max(1 - k / {n}, 0)))" for n in (404, 1604, 401)
    ],
    "sequence": [
        f"SequentialLR(sgd, [LinearLR(sgd, 0.1, 1, 50), StepLR(sgd, {n})], [50])"
        for n in (400, 100)
    ],
    "each pass": [f"MultiStepLR(sgd, [{n}, 2 * {n}])" for n in (400, 400, 100)],
}


@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_schedule_is_compared_beyond_the_trial(search_of, kind):
    """The first schedule is today's, the second has another length, and a third has the same."""
    job = f"""from torch.optim.lr_scheduler import *; passes = 1 if int(value) else 4
    if not n: sgd = torch.optim.SGD(model.parameters()); rates = eval({SCHEDULES[kind]}[int(value)])
    sgd.step(); step(0.01 * passes, 4 // passes, passes)
    for _ in range({"passes" if kind == "each pass" else 1}): rates.step()"""
    said = rejections(search_of, job, len(SCHEDULES[kind]))
    assert list(said) == [1] and "times today's on average" in said[1]


@pytest.mark.parametrize(("stop", "batch"), [("400", 2), ("24", 2), ("800 // batch", 16)])
def test_an_epoch_that_a_slice_cuts_must_have_as_many_steps(search_of, stop, batch):
    job = f"""import itertools; batch = int(value)
    for it, rows in enumerate(iter(epoch := itertools.islice(iter(int, 1), {stop})), 1):
        time.sleep(0.01); model(torch.ones(batch, 8)).sum().backward()
        if it % (16 // batch) == 0: mark_step()"""
    result = search_of(job, [2, 16], steps=14, max_steps=14, samples_per_step=16)
    assert result.best.parameters == {"v": batch}
    assert (f"cuts its data after {stop} micro" in result.verdict.details[-1]) == (batch == 2)


@pytest.mark.parametrize("items", ["1000", "1000 // max(workers, 1)", "0, 1000, max(workers, 1)"])
def test_workers_must_not_multiply_an_epoch(search_of, items):
    job = f"""import itertools; workers = int(value)
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            getattr(torch.utils.data.get_worker_info(), "seed", 0)
            return itertools.islice(itertools.repeat(torch.ones(8)), {items})
    for rows in torch.utils.data.DataLoader(Stream(), 4, num_workers=workers):
        model(rows).sum().backward(); mark_step()"""
    said = " ".join(search_of(job, [0, 2], steps=12, max_steps=12).verdict.details)
    assert ("at 2,000 items, and today's at 1,000" in said) == (items == "1000")
