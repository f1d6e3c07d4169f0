"""The table at the end of a search."""

from __future__ import annotations

import shlex
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from autotune.model.result import Judged, SearchResult
from autotune.search.folder import REPORT
from autotune.units import format_size

_NO_FIGURE = {"oom": "does not fit", "unsupported": "unsupported", "failed": "failed"}


def show(result: SearchResult) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(f"\n{result.verdict.headline}", style="bold")
    console.print(_table(result))
    if result.best:
        console.print(f"Winner: {result.best.config}")
    for line in result.verdict.details:
        console.print(f"- {line}")
    console.print(f"- {_coverage(result)}")
    for line in result.warnings:
        console.print(f"Warning: {line}", style="yellow")
    folder = Path(result.run_folder)
    folder = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    console.print(f"\nReport: {folder / REPORT}")
    if result.mlflow.run_id:
        console.print(f"MLflow: autotune ui {shlex.quote(str(folder))}")
    if result.apply and result.verdict.kind != "keep":
        console.print(f"Next:   {result.apply.commands[0]}", style="bold")


def _table(result: SearchResult) -> Table:
    table = Table("", box=box.SIMPLE, pad_edge=False, collapse_padding=True)
    for title in ("Reserved", "Efficiency", "Step time", "In allocator", "Evidence"):
        table.add_column(title, justify="right")
    for label, candidate in (*result.baselines, ("winner", result.best)):
        if candidate:
            table.add_row(label, *_cells(candidate), style="bold" if label == "winner" else None)
    return table


def _cells(candidate: Judged) -> list[str]:
    reserved, ratio = candidate.peak_reserved_bytes, candidate.time_ratio
    is_measured = candidate.evidence == "measured"
    share = candidate.allocator_share if is_measured else candidate.predicted_slowdown
    speed = f"{candidate.step_seconds * 1000:.4g} ms" if candidate.step_seconds else "-"
    if ratio and ratio.low == ratio.high:
        speed += ", fastest"
    elif ratio:
        speed = f"{ratio.estimate - 1:+.1%} ±{(ratio.high - ratio.low) / 2:.1%}"
    return [
        _NO_FIGURE.get(candidate.outcome) or (format_size(reserved) if reserved else "-"),
        f"{candidate.efficiency:.2%}" if candidate.efficiency else "-",
        speed,
        "-" if share is None else f"{share:.2%}",
        candidate.evidence,
    ]


def _coverage(result: SearchResult) -> str:
    seen = f"Steps seen: {result.steps_seen}. Configurations screened: {result.configs_screened}"
    if result.evidence == "predicted":
        return f"{seen}. Nothing was timed on a GPU."
    return f"{seen}. Runs: {len(result.trials)}. Intervals are {result.confidence:.0%}."
