"""`autotune replay`: what each configuration would reserve for a trace."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from autotune import configs, traces
from autotune import replay as replaying
from autotune.doctor import prices
from autotune.errors import BadInput
from autotune.units import format_size, parse_size

TraceArgument = Annotated[
    Path, typer.Argument(metavar="TRACE", help="A CSV trace or a torch memory snapshot.")
]
CapacityOption = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The memory of the card, such as 40GiB.")
]
DeviceOption = Annotated[
    int | None, typer.Option(metavar="N", help="The GPU of a snapshot. Default: the fullest.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]


def replay(
    trace: TraceArgument,
    config: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CONF",
            help="A configuration; repeat it to compare several. "
            "Default: torch's default, expandable segments and backend:vmm.",
        ),
    ] = None,
    capacity: CapacityOption = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Predict the memory that configurations would reserve for a trace. Needs no GPU."""
    texts = config or list(replaying.USUAL_CONFIGS)
    capacity_bytes = parse_capacity(capacity)
    for text in texts:  # Before a long file is read.
        replaying.check_replayable(configs.parse(text))
    loaded = traces.load(trace, device)
    parsed = [configs.parse(text, loaded.torch_version) for text in texts]
    results = [replaying.replay(loaded, one, capacity_bytes, prices.load()) for one in parsed]
    if as_json:
        for text, result in zip(texts, results, strict=True):
            print(json.dumps(result.to_json() | {"config": text, "canonical": result.config}))
    else:
        _print_table(loaded, results)


def parse_capacity(text: str | None) -> int | None:
    if text is None:
        return None
    try:
        capacity_bytes = parse_size(text)
    except BadInput as error:
        raise BadInput(f"--capacity: {error}") from None
    if capacity_bytes < 1 << 20:
        raise BadInput(f"--capacity: `{text}` is less than 1 MiB. Give a unit, as in 40GiB.")
    return capacity_bytes


def _print_table(trace: traces.Trace, results: list[replaying.ReplayResult]) -> None:
    figures = ("Reserved", "Efficiency", "Slowdown", "Retries")
    table = Table(
        Column("Configuration", overflow="fold"),
        *(Column(name, justify="right", no_wrap=True) for name in figures),
        box=None,
        pad_edge=False,
    )
    for result in results:
        slowdown = result.predicted_slowdown
        table.add_row(
            Text(result.config),
            "out of memory" if result.oom else format_size(result.peak_reserved_bytes),
            "-" if result.oom else f"{result.efficiency:.1%}",
            "-" if slowdown is None else f"{slowdown:.2%}",
            str(result.retries),
        )
    print(
        f"{trace.events:,} events in {trace.steps:,} steps request "
        f"{format_size(trace.peak_requested_bytes)} at their peak. Predicted:"
    )
    Console(highlight=False).print(table)
