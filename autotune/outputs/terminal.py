"""The table at the end of a search."""

from __future__ import annotations

import shlex
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from autotune.model.result import Judged, SearchResult
from autotune.outputs import points_table
from autotune.units import format_size

_NO_FIGURE = {"oom": "does not fit", "unsupported": "unsupported", "failed": "failed"}


def show(result: SearchResult) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(f"\n{result.verdict.headline}", style="bold")
    if result.tuning:
        _say_next(console, result)
        console.print(points_table.table(result.tuning))
    else:
        console.print(_table(result))
        if result.best:
            console.print(f"Winner: {result.best.config}{' (unproven)' * result.unproven}")
    for line in result.verdict.details:
        console.print(f"- {line}")
    console.print(f"- {_coverage(result)}")
    for line in result.warnings:
        console.print(f"Warning: {line}", style="yellow")
    folder = Path(result.run_folder)
    folder = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    console.print(f"\nReport: {folder / 'report.html'}")
    if result.mlflow.run_id:
        console.print(f"MLflow: autotune ui {shlex.quote(str(folder))}")
    if not result.tuning:
        _say_next(console, result)


def _say_next(console: Console, result: SearchResult) -> None:
    if result.apply and result.verdict.kind != "keep":
        line = result.apply.whole_command or result.apply.commands[0]
        console.print(f"Next:   {line}", style="bold")


def _table(result: SearchResult) -> Table:
    table = Table("", box=box.SIMPLE, pad_edge=False, collapse_padding=True)
    for title in ("Reserved", "Efficiency", "Peak is", "Step time", "Slowdown"):
        table.add_column(title, justify="right")
    for label, candidate in (*result.baselines, ("winner", result.best)):
        if candidate:
            table.add_row(label, *_cells(candidate), style="bold" if label == "winner" else None)
    return table


def _cells(candidate: Judged) -> list[str]:
    reserved, ratio = candidate.peak_reserved_bytes, candidate.time_ratio
    share = candidate.predicted_slowdown if candidate.evidence == "predicted" else None
    speed = f"{candidate.step_seconds * 1000:.4g} ms" if candidate.step_seconds else "-"
    against = "-"
    if ratio:
        spread = (ratio.high - ratio.low) / 2
        against = f"{ratio.estimate - 1:+z.1%} ±{spread:.1%}" if spread else "fastest"
    return [
        _NO_FIGURE.get(candidate.outcome) or (format_size(reserved) if reserved else "-"),
        f"{candidate.efficiency:.2%}" if candidate.efficiency else "-",
        candidate.evidence,
        speed,
        against if candidate.step_seconds or share is None else f"{share:+.2%} predicted",
    ]


def _coverage(result: SearchResult) -> str:
    seen = f"Settings replayed: {result.configs_screened}"
    if result.evidence == "predicted" and not result.tuning:
        return f"{seen}. Nothing was timed on a GPU."
    runs = f"Runs: {len(result.trials)}, of up to {result.steps_seen} steps"
    return f"{seen}. {runs}. Intervals are {result.confidence:.0%} or wider."
