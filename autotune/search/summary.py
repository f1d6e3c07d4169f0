"""Gathers what a search found into its result."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from autotune.configs import DEFAULT, EXPANDABLE, Config
from autotune.model.result import Apply, Baselines, Judged, SearchResult, Verdict
from autotune.search import caveats, knobs, ranking, stages, verdict
from autotune.search.folder import EXPORTS, TRACES
from autotune.search.stages import Search
from autotune.search.standing import Standing
from autotune.trials.secrets import redact
from autotune.variables import TRIAL_DIR


def summarise(search: Search, standing: Standing | None) -> SearchResult:
    job, worst = search.job, search.traces[0]
    candidates = search.candidates | (_settled(search, standing) if standing else {})
    best = candidates[search.best] if search.best else None
    measured = standing if standing and (best is None or best.evidence == "measured") else None
    trials = [run.summary() for run in search.runs.done]
    result = SearchResult(
        evidence="measured" if measured else "predicted",
        verdict=Verdict(kind="keep", headline=""),
        best=best,
        baselines=Baselines(
            default=candidates[DEFAULT],
            expandable=candidates[EXPANDABLE],
            current=None if search.current in (DEFAULT, EXPANDABLE) else candidates[search.current],
        ),
        finalists=[c for config, c in candidates.items() if config not in search.baselines],
        warnings=[*search.warnings, *(_caveats(search, measured, best) if best else [])],
        apply=_apply(search) if best else None,
        name=job.name,
        job_file=str(job.path),
        run_folder=str(search.folder.path),
        command=job.command_line and redact(job.command_line, job.env),
        device_name=worst.device_name or None,
        torch_version=search.torch_version,
        gpus=job.gpus if standing else 0,
        max_slowdown=job.max_slowdown,
        min_gain=job.min_gain,
        memory_limit_bytes=job.memory_limit,
        smallest_limit_bytes=None if best else _smallest_limit_bytes(search),
        seeded=measured.seeded if measured else None,
        steps_seen=max(trial.steps for trial in trials) if trials else worst.steps,
        resumed_trials=search.resumed_replays + search.runs.resumed,
        traces=[_in_folder(search, trace.path) for trace in search.traces],
        diagnosis=search.diagnosis,
        trials=trials,
        knobs=knobs.effects(search.screened.values()),
        configs_screened=len(search.screened),
        screened=sorted(search.screened.values(), key=lambda e: (e.oom, ranking.preference(e))),
    )
    result.verdict = verdict.judge(result, search.current)
    return result


def _settled(search: Search, standing: Standing) -> dict[str, Judged]:
    """Only what is smaller than the winner stays an open question."""
    plan = standing.plan
    sizes = standing.sizes("baseline", "accepted", "undecided", "slow")
    winner = ranking.without_host_options(search.best or "")
    winner = winner if winner in sizes else search.best or ""
    for config, candidate in standing.candidates.items():
        if config == search.best or candidate.outcome not in ("undecided", "accepted"):
            continue
        pair = {c: sizes[c] for c in (winner, config) if c in sizes}
        if candidate.outcome == "undecided" and ranking.choose(pair, plan.min_gain) == config:
            candidate.runs_to_settle = standing.runs_to_settle(config)
            candidate.reason = "Its runs did not rule out a slowdown."
        elif config in plan.baselines:
            candidate.outcome = "baseline"
        else:
            candidate.outcome = "larger"
            if config in plan.variants:
                candidate.reason = "It was not shown to be faster."
            elif sizes.get(config, 0) < sizes.get(winner, 0):
                candidate.reason = "It saves less than `min_gain`."
    return standing.candidates


def _caveats(search: Search, standing: Standing | None, best: Judged) -> list[str]:
    if standing:
        return list(caveats.of_measurement(search, standing, best))
    return list(caveats.of_prediction(search, best))


def _smallest_limit_bytes(search: Search) -> int | None:
    """None where replay cannot say: the trace is cut short, or the job fails after it."""
    if search.traces[0].failed_request_bytes or not all(e.oom for e in search.screened.values()):
        return None
    space = search.job.space.for_torch(search.torch_version)
    return stages.smallest_limit_bytes(search.traces, space)


def _in_folder(search: Search, trace: Path) -> str:
    recorded = search.runs.results("record")
    return str(trace.relative_to(search.folder.path)) if recorded else f"{TRACES}/{trace.name}"


def _apply(search: Search) -> Apply:
    job = search.job
    command = redact(job.command_line or "python train.py", job.env).replace(TRIAL_DIR, "output")
    elsewhere = job.command and job.folder != Path.cwd()
    start = f"cd {shlex.quote(_short(job.folder, Path.cwd()))} && " if elsewhere else ""
    env, shell = (
        shlex.quote(_short(search.folder.path / name, job.folder if elsewhere else Path.cwd()))
        for name in EXPORTS.values()
    )
    is_plain = isinstance(job.command, list) or not set(command) & set("|&;<>$`\n(")
    is_plain = is_plain and "=" not in command.split()[0]
    words = command if is_plain else f"sh -c {shlex.quote(command)}"
    return Apply(
        variables=search.exported_variables(),
        fallback=search.fallback if Config(search.best or DEFAULT).bundled else None,
        commands=[f"{start}source {shell} && {command}", f"{start}autotune run {env} -- {words}"],
    )


def _short(path: Path, start: Path) -> str:
    relative = os.path.relpath(path, start)
    return min(relative if relative.startswith("../") else f"./{relative}", str(path), key=len)
