"""`autotune search`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from autotune.errors import NothingFits

Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on stdout.")]
RayAddress = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Run trials on this Ray cluster.")
]
TrackingUri = Annotated[
    str | None, typer.Option(metavar="URI", help="Use this MLflow server, not a local SQLite file.")
]


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def search(
    job: Annotated[Path, typer.Argument(metavar="JOB.yaml")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder [autotune-runs/NAME].")
    ] = None,
    as_json: Json = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the plan and its cost, and run nothing.")
    ] = False,
    ray_address: RayAddress = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Find the configuration with the lowest peak memory. Run it again to resume."""
    from autotune import jobfile

    loaded = jobfile.load(job)

    from autotune.cli import terminal
    from autotune.search import pipeline, preview

    if dry_run:
        plan = preview.preview(loaded, out, ray_address, tracking_uri)
        print(json.dumps(plan.model_dump()) if as_json else "\n".join(plan.lines()))
        return
    result = pipeline.run_search(loaded, out, ray_address, tracking_uri, say)
    if as_json:
        print(json.dumps(result.model_dump()))
    else:
        terminal.show(result)
    if result.best is None:
        raise NothingFits(result.verdict.headline)
