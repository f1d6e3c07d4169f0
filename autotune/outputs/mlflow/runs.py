"""The settings of a result as MLflow runs: the winner, the baselines, finalists and replays."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from autotune.configs import Config
from autotune.model.result import Screened, SearchResult
from autotune.outputs import settings
from autotune.outputs.mlflow.columns import Columns, metrics
from autotune.outputs.mlflow.entries import NOTE, Entry, as_markdown
from autotune.traces import Trace

_REPLAYS = 30
_FROM_THE_FRONT = 6
_TICK_SECONDS = 0.002


def of_settings(
    result: SearchResult, traces: Sequence[Trace], columns: Columns, began_at: float, now: float
) -> Iterator[Entry]:
    """MLflow lists the latest run first. So the winner starts last, and the replays first."""
    rows = settings.rows(result)
    unslowed_seconds = _unslowed_step_seconds(result, traces)
    point = result.best.parameters if result.best else {}

    def predicted(slowdown: float | None) -> dict[str, float]:
        if slowdown is None or unslowed_seconds is None:
            return {}
        return {"predicted_steps_per_second": 1 / (unslowed_seconds * (1 + slowdown))}

    for place, row in enumerate(rows):
        one, at = row.judged, now + (len(rows) - place) * _TICK_SECONDS
        kind = "finalist" if row.role == "finalist" else "baseline"
        outcome = "winner" if row.won else one.outcome
        tags = {"kind": kind, "evidence": one.evidence, "outcome": outcome, "reason": one.reason}
        figures = metrics(one.model_dump())
        yield Entry(
            key=f"{kind} {settings.identity(one.config, one.parameters)}",
            name=f"winner: {settings.family(one.config)}" if row.won else row.name,
            started_at=at,
            ended_at=at,
            status="FINISHED",
            params=columns.params(one.config, one.parameters),
            metrics=figures
            | predicted(one.predicted_slowdown if one.parameters == point else None),
            tags=tags | {NOTE: as_markdown(f"`{one.config}` {one.reason}")},
        )
    shown = {row.judged.config for row in rows if row.judged.parameters == point}
    others = [one for one in settings.fitting(result, traces) if one.config not in shown]
    for place, replay in enumerate(spanning(others), 1):
        at = began_at - place * _TICK_SECONDS
        yield Entry(
            key=f"screened {settings.identity(replay.config.removeprefix('backend:'), point)}",
            name=f"replay {place:02}",
            started_at=at,
            ended_at=at,
            status="FINISHED",
            params=columns.params(replay.config, point),
            metrics=metrics(replay.model_dump()) | predicted(replay.predicted_slowdown),
            tags={"kind": "screened", "evidence": "predicted"},
        )


def spanning(replays: Sequence[Screened]) -> list[Screened]:
    """Part of the Pareto front, then each time the replay with the least seen values of knobs."""
    left = sorted(replays, key=lambda one: one.peak_reserved_bytes)
    values = {
        one.config: [
            (Config(one.config).backend, *k) for k in settings.knobs_of(one.config).items()
        ]
        for one in left
    }
    front = settings.pareto_front(left)
    chosen = front[:: max(1, -(-len(front) // _FROM_THE_FRONT))]
    left = [one for one in left if one not in chosen]
    while left and len(chosen) < _REPLAYS:
        seen = Counter(value for one in chosen for value in values[one.config])
        novel = max(left, key=lambda one: sum(0.01 ** seen[value] for value in values[one.config]))
        chosen.append(novel)
        left.remove(novel)
    return sorted(chosen, key=lambda one: one.peak_reserved_bytes)


def _unslowed_step_seconds(result: SearchResult, traces: Sequence[Trace]) -> float | None:
    """The step time to which a predicted slowdown is added: the winner's, or else the trace's."""
    if (best := result.best) and best.step_seconds:
        return best.step_seconds / (1 + (best.predicted_slowdown or 0))
    timed = [seconds for trace in traces[:1] for seconds in trace.step_seconds if seconds]
    return statistics.fmean(timed[len(timed) // 2 :]) if timed else None
