"""`autotune verify`."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import JsonOption, RayAddressOption, TrackingUriOption, say
from autotune.errors import JobBroken
from autotune.units import format_size


def verify(
    source: Annotated[str, typer.Argument(metavar="RUN_FOLDER|RUN_ID")],
    job: Annotated[
        Path | None, typer.Option(metavar="JOB.yaml", help="The job file, if it has moved.")
    ] = None,
    as_json: JsonOption = False,
    ray_address: RayAddressOption = None,
    tracking_uri: TrackingUriOption = None,
) -> None:
    """Check an export again, and fail if it has become worse."""
    from autotune import api
    from autotune.outputs.mlflow import choose_uri, fetch
    from autotune.search.store.folder import DEFAULT_ROOT

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(source)
        if fetch.is_run_id(source):
            folder = fetch.fetch_run(source, choose_uri(tracking_uri, DEFAULT_ROOT), Path(scratch))
        found = api.verify(folder, job=job, ray_address=ray_address, progress=say)
    if as_json:
        print(found.model_dump_json())
    else:
        print(found.now.config)
        for label, candidate in (("Before", found.before), ("Now", found.now)):
            reserved = candidate.peak_reserved_bytes
            figure = f"{format_size(reserved)} reserved" if reserved else candidate.outcome
            print(f"{label + ':':8}{figure} ({candidate.evidence})")
        print("A regression." if found.regressions else found.unchecked or "No regression.")
    if found.regressions:
        raise JobBroken(" ".join((*found.regressions, "Search again.")))
    if not found.ok:
        raise JobBroken("Torch has changed since the search, and that could not be checked.")
