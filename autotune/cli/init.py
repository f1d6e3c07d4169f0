"""`autotune init`."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from autotune.errors import BadInput
from autotune.files import write_atomic

_DEFAULTS = """
# These are the defaults.
# steps: 40            # optimizer steps in each run
# space: default       # or torch, pinned, a path, or inline
# max_slowdown: 1%     # against the fastest baseline that fits
# min_gain: 0.5%       # what a bundled backend must save over torch's best
# budget: {replays: 300, trials: 15, time: 30m}

# To tune for a smaller card:
# memory_limit: 40GiB
"""


def init(
    command: Annotated[list[str], typer.Argument(help="The training command, after `--`.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The job file.")] = Path("job.yaml"),
) -> None:
    """Write a job file for a training command."""
    import yaml

    from autotune.jobfile import starter

    if os.path.lexists(out):
        raise BadInput(f"{out} exists already. Choose another file with --out.")
    fields, notes = starter.fields(command, Path.cwd(), out.absolute().parent)
    text = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=float("inf"))
    write_atomic(out, text + _DEFAULTS)
    print("\n".join((f"Wrote {out}.", *notes, f"Next: autotune search {shlex.quote(str(out))}")))
