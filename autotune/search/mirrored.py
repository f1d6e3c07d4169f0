"""A result as MLflow runs: the search, then its baselines, trials and best screened settings."""

from __future__ import annotations

from autotune.configs import Config
from autotune.search import knobs, ranking
from autotune.search.result import Candidate, SearchResult
from autotune.tracking import Entry

_SCREENED = 10


def as_runs(result: SearchResult) -> list[Entry]:
    """The first is the parent."""
    entries = [_parent(result)]
    for role, baseline in result.baselines:
        if baseline:
            entries.append(_candidate(f"baseline {role}", "baseline", baseline))
    for trial in result.trials:
        tags = {"kind": trial.purpose, "evidence": "measured", "reason": trial.reason}
        metrics = _metrics(trial.model_dump())
        failed = trial.status != "ok"
        entries.append(Entry(trial.name, trial.name, _params(trial.config), metrics, tags, failed))
    best = ranking.within(result.screened, result.max_slowdown)[:_SCREENED]
    for entry in best:
        name = f"screened {entry.config.removeprefix('backend:')}"
        tags = {"kind": "screened", "evidence": "predicted"}
        entries.append(Entry(name, name, _params(entry.config), _metrics(entry.model_dump()), tags))
    return entries


def _parent(result: SearchResult) -> Entry:
    """Its winner can change when a search goes on, and MLflow's params cannot, so it is a tag."""
    tags = {"kind": "search", "evidence": result.evidence, "verdict": result.verdict.kind}
    tags["mlflow.note.content"] = "\n\n".join((result.verdict.headline, *result.verdict.details))
    tags["best"] = result.best.config if result.best else "none"
    metrics = _metrics(result.best.model_dump()) if result.best else {}
    metrics["configs_screened"] = result.configs_screened
    params = {"job": result.name, "device": result.device_name, "torch": result.torch_version}
    return Entry("", result.name, {k: v for k, v in params.items() if v}, metrics, tags)


def _candidate(name: str, kind: str, candidate: Candidate) -> Entry:
    tags = {"kind": kind, "evidence": candidate.evidence, "outcome": candidate.outcome}
    key = f"{name} {candidate.config}"
    return Entry(key, name, _params(candidate.config), _metrics(candidate.model_dump()), tags)


def _params(config: str) -> dict[str, str]:
    return {"config": config, "backend": Config(config).backend, **knobs.settings(config)}


def _metrics(figures: dict) -> dict[str, float]:
    metrics = {key: value for key, value in figures.items() if type(value) in (int, float)}
    if reserved := metrics.get("peak_reserved_bytes"):
        metrics["peak_reserved_gib"] = round(reserved / 2**30, 3)
        if requested := metrics.get("peak_requested_bytes"):
            metrics.setdefault("efficiency", requested / reserved)
    if seconds := metrics.get("step_seconds"):
        metrics["steps_per_second"] = 1 / seconds
    return metrics
