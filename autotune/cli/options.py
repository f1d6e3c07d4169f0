"""What several commands share: options, and the way progress is told."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from autotune.errors import BadInput
from autotune.units import parse_size

TraceArgument = Annotated[
    Path, typer.Argument(metavar="TRACE", help="A CSV trace or a torch memory snapshot.")
]
CapacityOption = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The memory of the card, such as 40GiB.")
]
DeviceOption = Annotated[
    int | None, typer.Option(metavar="N", help="The GPU of a snapshot. Default: the fullest.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON alone on stdout.")]
RayAddressOption = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Run trials on this Ray cluster.")
]
TrackingUriOption = Annotated[
    str | None, typer.Option(metavar="URI", help="Use this MLflow server, not a local SQLite file.")
]


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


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
