"""What predicted and measured searches both do with a trace: diagnose it, screen it, pick."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import optuna

from autotune import configs, replay
from autotune.diagnosis import diagnose
from autotune.jobfile import Job, Space
from autotune.model.result import Judged, Outcome, Screened
from autotune.runtime.activate.hook import EXPORT_FORMAT, FORMAT_VARIABLE
from autotune.search import ranking
from autotune.search.folder import RunFolder
from autotune.search.replays import Replays
from autotune.search.runs import Runs
from autotune.search.screening import Screening
from autotune.traces import Trace

_PROGRESS_SECONDS = 5.0


@dataclass
class Search:
    """One search under way, and what its stages have found so far."""

    job: Job
    folder: RunFolder
    runs: Runs
    say: Callable[[str], None]
    current: str
    traces: list[Trace] = field(default_factory=list)  # The worst rank first.
    torch_version: str | None = None
    diagnosis: dict = field(default_factory=dict)
    screened: dict[str, Screened] = field(default_factory=dict)
    resumed_replays: int = 0
    studies: list[optuna.Study] = field(default_factory=list)
    candidates: dict[str, Judged] = field(default_factory=dict)
    best: str | None = None
    fallback: str = configs.DEFAULT
    warnings: list[str] = field(default_factory=list)

    @property
    def baselines(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.current, configs.DEFAULT, configs.EXPANDABLE)))

    def exported_variables(self) -> dict[str, str]:
        best = configs.Config(self.best or self.current)
        variables = configs.environment(best, configs.Config(self.fallback))
        return variables | {FORMAT_VARIABLE: str(EXPORT_FORMAT)}


def explain(search: Search, inspection: dict | None = None) -> list[str]:
    """Diagnoses the worst rank, and returns the kinds of the findings."""
    found = diagnose(search.traces[0], inspection, search.job.memory_limit)
    if not search.diagnosis:
        for finding in found.findings:
            if finding.kind in ("card_full", "growth", "pending_frees"):
                search.say(finding.message)
    search.diagnosis = found.to_json()
    return [finding.kind for finding in found.findings]


def screen(search: Search, space: Space, capacity_bytes: int | None) -> None:
    budget = search.job.budget.replays
    said_at = time.monotonic()

    def keep_going(count: int) -> bool:
        nonlocal said_at
        if time.monotonic() - said_at > _PROGRESS_SECONDS:
            said_at = time.monotonic()
            search.say(f"Screened {count} of at most {budget}.")
        return search.runs.seconds_left() > 0

    search.say(f"Screening up to {budget} configurations on {search.traces[0].events:,} events.")
    replays = Replays(search.traces, capacity_bytes, search.folder)
    screening = Screening(space, replays.get, budget, keep_going)
    try:
        screening.run(search.baselines, search.job.max_slowdown)
    finally:
        replays.save()
    search.screened = screening.screened
    search.resumed_replays = len(replays.resumed & set(search.screened))
    search.studies.append(screening.study)
    for config in search.baselines:
        entry = search.screened.get(config)
        unknown = Judged(config=config, evidence="predicted", outcome="baseline")
        search.candidates[config] = predicted(entry, "baseline") if entry else unknown
    if search.runs.seconds_left() <= 0:
        search.warnings.append("`budget.time` ran out during screening. Run again to go on.")


def pick_from_screening(search: Search) -> None:
    baselines = [search.screened[c] for c in search.baselines if c in search.screened]
    limit = ranking.slowdown_limit(search.job.max_slowdown, baselines)
    allowed = ranking.within(list(search.screened.values()), limit)
    ours = [entry for entry in allowed if configs.Config(entry.config).bundled]
    contenders = [entry for entry in allowed if entry.config in search.baselines]
    contenders += [entry for entry in allowed if not configs.Config(entry.config).bundled]
    contenders += [ranking.best_bargain(ours)] if ours else []
    sizes = {entry.config: entry.peak_reserved_bytes for entry in contenders}
    search.best = ranking.choose(sizes, search.job.min_gain)
    if search.best is None:
        return
    torch_only = {c: size for c, size in sizes.items() if not configs.Config(c).bundled}
    search.fallback = ranking.choose(torch_only, 0) or configs.EXPANDABLE
    search.candidates.setdefault(search.best, predicted(search.screened[search.best], "accepted"))
    search.candidates.setdefault(
        search.fallback, predicted(search.screened[search.fallback], "larger")
    )
    smallest = ranking.best_bargain(ranking.within(list(search.screened.values()), float("inf")))
    is_smaller = smallest.peak_reserved_bytes < sizes[search.best] * (1 - ranking.WORTH_A_RUN)
    if is_smaller and ranking.slowdown(smallest) > limit:
        search.candidates[smallest.config] = predicted(smallest, "slow")


def predicted(entry: Screened, outcome: Outcome) -> Judged:
    candidate = Judged(config=entry.config, evidence="predicted", outcome=outcome)
    candidate.peak_requested_bytes = entry.peak_requested_bytes
    if entry.oom:
        candidate.outcome, candidate.reason = "oom", "It runs out of memory in replay."
        return candidate
    if outcome == "slow":
        candidate.reason = (
            f"Its driver calls would take {ranking.slowdown(entry):.1%} of step time."
        )
    candidate.peak_reserved_bytes = candidate.predicted_reserved_bytes = entry.peak_reserved_bytes
    candidate.efficiency = entry.peak_requested_bytes / max(entry.peak_reserved_bytes, 1)
    candidate.predicted_slowdown = entry.predicted_slowdown
    return candidate


def smallest_limit_bytes(traces: Sequence[Trace], space: Space) -> int:
    """A memory limit at which a search finds something: these are always screened."""
    firsts = (config for branch in space.branches for config in branch.first(1))
    parsed = [configs.Config(text) for text in dict.fromkeys((configs.EXPANDABLE, *firsts))]
    return min(
        max(replay.smallest_capacity(trace, config) for trace in traces)
        for config in parsed
        if config.replayable
    )
