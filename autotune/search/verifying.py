"""Checks an export again, such as after an upgrade of torch or a change to the model."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel

from autotune import configs, jobfile, traces
from autotune.doctor import prices
from autotune.errors import BadInput
from autotune.jobfile import Job
from autotune.jobfile.job import config_in
from autotune.model.result import Evidence, Judged
from autotune.outputs import export
from autotune.search import pipeline, ranking
from autotune.search.folder import EXPORTS, RunFolder
from autotune.search.replays import worst_rank
from autotune.search.runs import Runs
from autotune.search.stages import predicted
from autotune.search.standing import REJECTED, Plan, Standing
from autotune.search.verdict import name
from autotune.trials.ray.cluster import Cluster
from autotune.units import format_size

_GROWTH_ALLOWED = 0.01
_ROUNDS = 2


class Verification(BaseModel):
    ok: bool
    evidence: Evidence
    regressions: list[str]
    before: Judged
    now: Judged
    rival: Judged  # The best baseline of the search, as it does now.


def verify(
    folder: RunFolder,
    job_file: Path | None = None,
    ray_address: str | None = None,
    say: pipeline.Say = lambda _line: None,
    cluster: Callable[[], Cluster] | None = None,
) -> Verification:
    result = folder.result()
    if result.best is None:
        raise BadInput(f"The search in {folder.path} found nothing that fits, and has no export.")
    job = jobfile.load(job_file or result.job_file)
    variables = export.read_env_file(folder.path / EXPORTS["env"])
    config = config_in(variables, str(folder.path / EXPORTS["env"])).text
    usable = [c for c in result.baselines.all() if c.outcome == "baseline" and c.efficiency]
    rival = min(usable, key=lambda c: c.peak_reserved_bytes or 0, default=None)
    pair = config, rival.config if rival else configs.EXPANDABLE
    if pipeline.mode_of(job, bool(ray_address or cluster)) == "measure":
        pipeline.check(job, "measure")
        make = cluster or (lambda: Cluster(ray_address, job.gpus))
        now, other = _measure(job, folder, pair, export.render(variables, "shell"), make, say)
    else:
        now, other = _predict(job, pair)
    regressions = _regressions(result.best, now, other, result.seeded is not False)
    return Verification(
        ok=not regressions,
        evidence=now.evidence,
        regressions=regressions,
        before=result.best,
        now=now,
        rival=other,
    )


def _measure(
    job: Job,
    folder: RunFolder,
    pair: tuple[str, str],
    script: str,
    cluster: Callable[[], Cluster],
    say: pipeline.Say,
) -> tuple[Judged, Judged]:
    config, rival = pair
    order = list(dict.fromkeys(pair)) * _ROUNDS
    job = job.model_copy(update={"budget": job.budget.model_copy(update={"trials": len(order)})})
    scratch = RunFolder(folder.path / "verify")
    with folder.locked():
        shutil.rmtree(scratch.path, ignore_errors=True)
        with Runs(job, scratch, cluster, say) as runs:
            results = list(runs.start("confirm", [order], {config: script}))
    plan = Plan((rival,), max_slowdown=job.max_slowdown, memory_limit_bytes=job.memory_limit)
    candidates = Standing(plan, results).candidates
    return candidates[config], candidates[rival]


def _predict(job: Job, pair: tuple[str, str]) -> tuple[Judged, Judged]:
    if job.trace is None:
        raise BadInput(f"{job.path}: without a GPU, verifying needs a `trace`.")
    trace = traces.load(job.trace)
    texts = [configs.parse(text, trace.torch_version).text for text in pair]
    stored_prices = prices.load()
    ours, theirs = (worst_rank([trace], text, job.memory_limit, stored_prices) for text in texts)
    now = predicted(ours, "accepted")
    if ranking.slowdown(ours) > ranking.slowdown_limit(job.max_slowdown, [theirs]):
        now = predicted(ours, "slow")
    return now, predicted(theirs, "baseline")


def _regressions(before: Judged, now: Judged, rival: Judged, seeded: bool) -> list[str]:
    found = [now.reason] if now.outcome in REJECTED else []
    was, size = before.peak_reserved_bytes or 0, now.peak_reserved_bytes or 0
    # Peaks compare only between runs of the same steps; otherwise efficiency does.
    if seeded and before.evidence == now.evidence:
        if size > was * (1 + _GROWTH_ALLOWED):
            found.append(f"Peak reserved rose from {format_size(was)} to {format_size(size)}.")
    elif _less_efficient(now, before):
        found.append(f"Efficiency fell from {before.efficiency:.1%} to {now.efficiency:.1%}.")
    if rival.outcome not in REJECTED and _less_efficient(now, rival):
        found.append(f"It now wastes more memory than {name(rival.config)}.")
    return found


def _less_efficient(one: Judged, other: Judged) -> bool:
    return (one.efficiency or 1) * (1 + _GROWTH_ALLOWED) < (other.efficiency or 0)
