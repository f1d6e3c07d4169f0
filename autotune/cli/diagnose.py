"""`autotune diagnose`: why memory ran out, and where it goes."""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Column, Table

from autotune.cli.options import CapacityOption, DeviceOption, JsonOption, parse_capacity, say
from autotune.errors import BadInput
from autotune.units import format_size

if TYPE_CHECKING:
    from autotune.diagnosis import Answer, Diagnosis

_LISTED = 5


def diagnose(
    inputs: Annotated[
        list[Path],
        typer.Argument(
            metavar="INPUT...",
            allow_dash=True,
            readable=False,
            help="A log with an out-of-memory error (- for standard input), a trace, a snapshot, "
            "or a folder from `autotune record` or AUTOTUNE_WATCH.",
        ),
    ],
    capacity: CapacityOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Explain why a job ran out of memory, or where its memory goes. Needs no GPU."""
    from autotune.diagnosis.inputs import Reader
    from autotune.doctor import prices

    reader = Reader(parse_capacity(capacity), device, prices.load())
    if Path("-") in inputs and sys.stdin and sys.stdin.isatty():
        say("Paste the error, then press Enter and Ctrl-D.")
    answers, errors = [], []
    for path in dict.fromkeys(inputs):
        try:
            answers.append((path, reader.answer(path)))
        except BadInput as error:
            errors.append(str(error))
    answers.sort(key=lambda entry: -entry[1].winnable_bytes)

    # Lines are not wrapped, so that a command in one can be copied.
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    if as_json:
        for path, answer in answers:
            print(json.dumps(answer.to_json() | {"input": str(path)}))
    elif len(inputs) == 1:
        for _, answer in answers:
            _print(console, answer)
    elif answers:
        _print_ranking(console, answers)
    if errors:
        raise BadInput("\n".join(errors))


def _print_ranking(console: Console, answers: list[tuple[Path, Answer]]) -> None:
    row = "{:>12}  {:>11}  {:>11}  {}".format
    console.print(row("Could be won", "Available", "Misses by", "Input: findings"), style="bold")
    for path, answer in answers:
        sizes = (answer.winnable_bytes, answer.available_bytes, answer.missing_bytes)
        kinds = ", ".join(_title(finding.kind).lower() for finding in answer.findings) or "none"
        console.print(row(*(format_size(n) if n else "-" for n in sizes), f"{path}: {kinds}"))
    console.print("\nDiagnose one of them alone for its details.")


def _print(console: Console, answer: Answer) -> None:
    from autotune.diagnosis import Brief, Diagnosis

    device = f"{answer.device}: " if isinstance(answer, Diagnosis) and answer.device else ""
    console.print(device + answer.summary, style="bold")
    for finding in answer.findings:
        console.print(f"\n{_title(finding.kind)}", style="bold yellow")
        console.print(f"{finding.message}\nNext: {finding.next_step}")
    if not answer.findings:
        console.print("\nNo cause stands out.")
    if isinstance(answer, Brief):
        console.print(f"\n{answer.unknown}")
    if isinstance(answer, Diagnosis):
        _print_details(console, answer)


def _title(kind: str) -> str:
    return kind.replace("_", " ").capitalize()


def _print_details(console: Console, result: Diagnosis) -> None:
    console.print(f"\n{result.seen.message}")
    for title, rows in _sections(result).items():
        if rows:
            table = Table(
                Column(justify="right", min_width=11, no_wrap=True),
                Column(overflow="fold"),
                box=None,
                show_header=False,
            )
            for size_bytes, label in rows:
                table.add_row(format_size(size_bytes), label)
            console.print(f"\n{title}", style="bold")
            console.print(table, soft_wrap=False)


def _sections(result: Diagnosis) -> dict[str, list[tuple[int, str]]]:
    split, uses = result.split, result.uses
    return {
        f"Reserved under {result.config} ({result.evidence})": [
            (split.live_bytes, "live tensors"),
            (split.pending_bytes, "freed, pending on other streams"),
            (split.rounding_bytes, "rounding"),
            (split.holes_bytes, "holes"),
        ],
        "What each allocator would reserve (predicted)": [
            (one.peak_reserved_bytes, one.config + ("" if one.fits else " (does not fit)"))
            for one in result.predictions
        ],
        "What the tensors at the peak are, going by their lifetimes": [
            (uses.weights_bytes, "weights, and all else made before training"),
            (uses.optimizer_bytes, "optimizer state, and gradients that are never freed"),
            (uses.gradients_bytes, "gradients"),
            (uses.activations_bytes, "activations and temporaries"),
        ]
        if uses
        else [],
        "Largest tensors at the peak": [
            (group.total_bytes, group.label) for group in result.largest_at_peak[:_LISTED]
        ],
        "Largest temporary of a step": _temporaries(result)[:_LISTED],
    }


def _temporaries(result: Diagnosis) -> list[tuple[int, str]]:
    """One row for each source line, or for each size where the trace has no lines."""
    sizes = defaultdict(list)
    for one in (one for step in result.temporaries for one in step.largest[:1]):
        sizes[one.source, 0 if one.source else one.total_bytes].append(one.total_bytes)
    rows = []
    for (source, _), seen in sizes.items():
        label = "at most, " * (min(seen) < max(seen))
        label += f"in {len(seen)} of {len(result.temporaries)} steps"
        rows.append((max(seen), f"{label}, from {source}" if source else label))
    return sorted(rows, reverse=True)
