"""`autotune diagnose`: where the memory of a trace goes."""

from __future__ import annotations

import json
from collections import Counter
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table

from autotune import traces
from autotune.cli.options import (
    CapacityOption,
    DeviceOption,
    JsonOption,
    TraceArgument,
    parse_capacity,
)
from autotune.units import format_size

if TYPE_CHECKING:
    from autotune.diagnosis import Diagnosis

_LISTED = 5


def diagnose(
    trace: TraceArgument,
    capacity: CapacityOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Explain the memory of a trace or snapshot: fragmentation, growth, a full card."""
    from autotune import diagnosis

    capacity_bytes = parse_capacity(capacity)
    loaded = traces.load(trace, device, need_history=False)
    result = diagnosis.diagnose(loaded, capacity_bytes=capacity_bytes)
    if as_json:
        print(json.dumps(result.to_json()))
    else:
        _print(Console(markup=False, emoji=False, highlight=False), result)


def _print(console: Console, result: Diagnosis) -> None:
    console.print((f"{result.device}: " if result.device else "") + result.summary, style="bold")
    for finding in result.findings:
        console.print(f"\n{finding.kind.replace('_', ' ').capitalize()}", style="bold yellow")
        console.print(f"{finding.message}\nNext: {finding.next_step}")
    if not result.findings:
        console.print("\nNo cause stands out.")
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
            console.print(table)


def _sections(result: Diagnosis) -> dict[str, list[tuple[int, str]]]:
    split = result.split
    temporaries = Counter(one for step in result.temporaries for one in step.largest[:1])
    largest_first = sorted(temporaries.items(), key=lambda entry: -entry[0].total_bytes)
    return {
        f"Reserved under {result.config} ({result.evidence})": [
            (split.live_bytes, "live tensors"),
            (split.pending_bytes, "freed, pending on other streams"),
            (split.rounding_bytes, "rounding"),
            (split.holes_bytes, "holes"),
        ],
        "What each allocator would reserve (predicted)": [
            (prediction.peak_reserved_bytes, prediction.config) for prediction in result.predictions
        ],
        "Largest tensors at the peak": [
            (group.total_bytes, group.label) for group in result.largest_at_peak[:_LISTED]
        ],
        "Largest temporary of a step": [
            (one.total_bytes, f"in {steps} of {len(result.temporaries)} steps {one.source}")
            for one, steps in largest_first[:_LISTED]
        ],
    }
