"""`autotune verify`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import JsonOption, RayAddressOption, say
from autotune.errors import JobBroken
from autotune.units import format_size


def verify(
    folder: Annotated[Path, typer.Argument(metavar="RUN_FOLDER")],
    job: Annotated[
        Path | None, typer.Option(metavar="JOB.yaml", help="The job file, if it has moved.")
    ] = None,
    as_json: JsonOption = False,
    ray_address: RayAddressOption = None,
) -> None:
    """Check an export again, and fail if it has become worse."""
    from autotune import api

    found = api.verify(folder, job=job, ray_address=ray_address, progress=say)
    if as_json:
        print(found.model_dump_json())
    else:
        print(found.now.config)
        for label, candidate in (("Before", found.before), ("Now", found.now)):
            reserved = candidate.peak_reserved_bytes
            figure = f"{format_size(reserved)} reserved" if reserved else candidate.outcome
            print(f"{label + ':':8}{figure} ({candidate.evidence})")
        print("A regression." if found.regressions else "No regression.")
    if found.regressions:
        raise JobBroken(" ".join((*found.regressions, "Search again.")))
