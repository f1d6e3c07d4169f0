"""`autotune export`."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import TrackingUriOption
from autotune.errors import BadInput
from autotune.files import write_atomic


def export(
    source: Annotated[str, typer.Argument(metavar="RUN_FOLDER|MLFLOW_RUN_ID")],
    form: Annotated[
        str, typer.Option("--format", metavar="FORMAT", help="env, shell, configmap or deepspeed.")
    ] = "env",
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write here, not to stdout.")
    ] = None,
    tracking_uri: TrackingUriOption = None,
) -> None:
    """Write the winning setting in the form that your launcher reads."""
    from autotune.outputs.export import render

    text = render(_variables(source, tracking_uri), form.lower())
    if out:
        write_atomic(out, text)
    else:
        print(text, end="")


def _variables(source: str, tracking_uri: str | None) -> dict[str, str]:
    from autotune.outputs import mlflow as tracking
    from autotune.search.folder import DEFAULT_ROOT, RESULT, RunFolder

    if re.fullmatch(r"[0-9a-f]{32}", source) and not Path(source).exists():
        with tempfile.TemporaryDirectory() as scratch:
            uri = tracking.choose_uri(tracking_uri, DEFAULT_ROOT)
            fetched = tracking.download(uri, source, RESULT, Path(scratch))
            result = RunFolder(fetched.parent).result()
    else:
        result = RunFolder(Path(source)).result()
    if result.apply is None:
        raise BadInput(f"The search {source} found nothing that fits, and has no export.")
    return result.apply.variables
