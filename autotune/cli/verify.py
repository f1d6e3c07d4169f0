"""`autotune verify`: checks that a search's result still holds."""

from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import JsonOption, RayAddressOption, TrackingUriOption, say, show
from autotune.errors import JobBroken
from autotune.units import format_size


def verify(
    source: Annotated[
        str, typer.Argument(metavar="RUN", help="A search's run folder, or its MLflow run id.")
    ],
    job: Annotated[
        Path | None,
        typer.Option(
            "--job-file", "--job", metavar="JOB.yaml", help="The job file, if it has moved."
        ),
    ] = None,
    as_json: JsonOption = False,
    ray_address: RayAddressOption = None,
    tracking_uri: TrackingUriOption = None,
) -> None:
    """Check that a search's result still holds.

    It exits with 4 if the job has become larger or slower, as it may after an upgrade.
    """
    from autotune import api
    from autotune.outputs.settings import spell

    found = api.verify(
        source, job=job, ray_address=ray_address, tracking_uri=tracking_uri, progress=say
    )
    if as_json:
        print(found.model_dump_json())
    else:
        show(" ".join(filter(None, (found.now.config, spell(found.now.parameters)))))
        if gain := found.speedup:
            interval = f"{gain.low:.2f} to {gain.high:.2f}"
            print(f"{gain.estimate:.2f} times as fast as the job's first values ({interval}).")
        for label, candidate in (("Before", found.before), ("Now", found.now)):
            reserved = candidate.peak_reserved_bytes
            figure = f"{format_size(reserved)} reserved" if reserved else candidate.outcome
            if spilled := candidate.peak_spilled_bytes:
                figure += f", {format_size(spilled)} spilled"
            if candidate.step_seconds:
                speed = f"{candidate.step_seconds * 1000:.4g} ms a step"
                figure = f"{figure}, {speed}" if reserved else speed
            print(f"{label + ':':8}{figure} ({candidate.evidence})")
        if found.covered:
            show(found.covered)
        passed = "No regression in what could be compared." if found.unchecked else "No regression."
        show(f"{'A regression.' if found.regressions else passed} {found.unchecked or ''}".strip())
    if found.regressions:
        raise JobBroken(" ".join((*found.regressions, "Search again.")))
    if not found.ok:
        raise JobBroken("Torch has changed since the search, and that could not be checked.")
