"""`autotune run`: starts a command under an exported setting, in any interpreter."""

from __future__ import annotations

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from autotune.errors import BadInput, JobBroken
from autotune.runtime.activate import hook


def run(
    envfile: Annotated[Path, typer.Argument(help="best.env or best.sh from a search.")],
    command: Annotated[list[str], typer.Argument(help="The command, after `--`.")],
) -> None:
    """Run a command under an exported setting, even where this package is not installed."""
    from autotune.outputs.export import read_env_file

    variables = read_env_file(envfile)
    _check(envfile, variables)
    env = {k: v for k, v in os.environ.items() if k not in hook.ALLOCATOR_VARIABLES} | variables
    if env.get(hook.CONFIG_VARIABLE):
        env = hook.with_bootstrap(env)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would too.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except (OSError, ValueError) as error:
        raise JobBroken(f"cannot start `{command[0]}`: {error}") from error


def _check(envfile: Path, variables: dict[str, str]) -> None:
    from autotune import configs

    names = [name for name in hook.ALLOCATOR_VARIABLES if name in variables]
    if not names:
        raise BadInput(f"{envfile}: it sets none of {', '.join(hook.ALLOCATOR_VARIABLES)}.")
    for name in filter(variables.get, names):
        try:
            config = configs.parse(variables[name])
        except BadInput as error:
            raise BadInput(f"{envfile}, {name}: {error}") from error
        if config.bundled != (name == hook.CONFIG_VARIABLE):
            right = hook.CONFIG_VARIABLE if config.bundled else hook.ALLOCATOR_VARIABLES[0]
            raise BadInput(f"{envfile}, {name}: the {config.backend} backend belongs in {right}.")
        # Our parser forgives letter case and spaces, and torch's does not.
        variables[name] = configs.environment(config)[name]
