"""`autotune record`: a trace for each rank of a command."""

import shlex
import time
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import say
from autotune.errors import JobBroken


def record(
    command: Annotated[list[str], typer.Argument(help="The job's command, after `--`.")],
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="End the job after N steps. Default: at its end."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: autotune-traces/DATE-TIME.")
    ] = None,
) -> None:
    """Run a job as it is, and write a trace of each rank's allocations."""
    from autotune.traces import recording

    folder = out or Path("autotune-traces", time.strftime("%Y%m%d-%H%M%S"))
    outcome = recording.record(command, folder, steps)
    for trace in outcome.traces:
        early = f" It ends early: {trace.problem}." if trace.problem else ""
        say(f"Wrote {trace.path}. Steps seen: {trace.steps:,}.{early}")
    if outcome.traces:
        say(f"Next: autotune diagnose {shlex.quote(str(folder))}")
    if outcome.interrupted:
        raise KeyboardInterrupt
    if outcome.exit_code:
        raise JobBroken(f"the command failed with exit code {outcome.exit_code}.")
