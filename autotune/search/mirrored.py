"""A result as MLflow runs: the search, its candidates, trials and best screened settings."""

from __future__ import annotations

from autotune.configs import Config
from autotune.model.result import Judged, SearchResult
from autotune.outputs.mlflow import Entry
from autotune.search import knobs, ranking

_SCREENED = 10


def as_runs(result: SearchResult) -> list[Entry]:
    """The first is the parent."""
    entries = [_parent(result)]
    for role, baseline in result.baselines:
        if baseline:
            entries.append(_candidate("baseline", role, baseline, result))
    for finalist in result.finalists:
        label = finalist.config.removeprefix("backend:")
        entries.append(_candidate("finalist", label, finalist, result))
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


def _candidate(kind: str, label: str, candidate: Judged, result: SearchResult) -> Entry:
    outcome = "winner" if candidate == result.best else candidate.outcome
    tags = {"kind": kind, "evidence": candidate.evidence, "outcome": outcome}
    params, metrics = _params(candidate.config), _metrics(candidate.model_dump())
    return Entry(f"{kind} {candidate.config}", f"{kind} {label}", params, metrics, tags)


def _params(config: str) -> dict[str, str]:
    return {"config": config, "backend": Config(config).backend, **knobs.settings(config)}


def _metrics(figures: dict) -> dict[str, float]:
    """MLflow plots the first by default, and would round an efficiency of 0.9996 to 1."""
    metrics = {}
    if reserved := figures["peak_reserved_bytes"]:
        metrics["peak_reserved_gib"] = round(reserved / 2**30, 3)
        if requested := figures["peak_requested_bytes"]:
            metrics["efficiency_percent"] = round(100 * requested / reserved, 3)
    if seconds := figures.get("step_seconds"):
        metrics["steps_per_second"] = 1 / seconds
    numbers = (key for key, value in figures.items() if type(value) in (int, float))
    return metrics | {key: figures[key] for key in numbers if key != "efficiency"}
