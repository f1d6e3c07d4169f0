"""`autotune run`: starts a command under an exported setting, in any interpreter."""

from __future__ import annotations

import os
import shlex
import signal
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli import exported
from autotune.cli.options import TrackingUriOption, say
from autotune.errors import BadInput, JobBroken
from autotune.runtime.activate import hook


def run(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="[SOURCE] -- COMMAND...",
            help="SOURCE is best.env, best.sh, a run folder or an MLflow run id. --job needs none.",
        ),
    ],
    job: exported.JobOption = None,
    gpu: exported.GpuOption = None,
    experiment: exported.ExperimentOption = None,
    tracking_uri: TrackingUriOption = None,
) -> None:
    """Run a command under an exported setting, even where this package is not installed."""
    from autotune.outputs.export import PARAMETER_PREFIX, deepspeed, parameters_in, read_env_file
    from autotune.outputs.mlflow.fetch import is_run_id

    source, command = (None, words) if job else (words[0], words[1:])
    if not command:
        raise BadInput("Give a command too: autotune run best.env -- python train.py")
    if source and not (Path(source).is_dir() or is_run_id(source)):
        variables = read_env_file(Path(source))
    else:
        apply = exported.find(source, job, gpu, experiment, tracking_uri)
        chosen = {PARAMETER_PREFIX + name: str(value) for name, value in apply.parameters.items()}
        variables = apply.variables | chosen
    _check(source or f"The result for {job}", variables)
    if parameters := parameters_in(variables):
        command = _with_parameters(command, parameters)
    env = {k: v for k, v in os.environ.items() if k not in hook.ALLOCATOR_VARIABLES} | variables
    env |= deepspeed.forwarding(command, variables)
    if env.get(hook.CONFIG_VARIABLE):
        env = hook.with_bootstrap(env)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would too.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except (OSError, ValueError) as error:
        raise JobBroken(f"cannot start `{command[0]}`: {error}") from error


def _with_parameters(command: list[str], parameters: dict[str, str]) -> list[str]:
    from autotune.jobfile import template
    from autotune.units import nearest

    for name in template.PLACEHOLDER.findall(" ".join(command)):
        if name not in parameters and (hint := nearest(name, parameters, likeness=0.8)):
            raise BadInput(f"The setting has no parameter `{name}`.{hint}")
    try:
        filled = template.fill(command, parameters)
    except template.Unquotable as error:
        raise BadInput(str(error)) from None
    if filled == command:
        chosen = " ".join(f"{name}={shlex.quote(value)}" for name, value in parameters.items())
        say(f"This setting was found for {chosen}. A {{name}} in the command gets its value.")
    return filled


def _check(source: str, variables: dict[str, str]) -> None:
    from autotune import configs

    names = [name for name in hook.ALLOCATOR_VARIABLES if name in variables]
    if not names:
        raise BadInput(f"{source}: it sets none of {', '.join(hook.ALLOCATOR_VARIABLES)}.")
    for name in filter(variables.get, names):
        try:
            config = configs.parse(variables[name])
        except BadInput as error:
            raise BadInput(f"{source}, {name}: {error}") from error
        if config.bundled != (name == hook.CONFIG_VARIABLE):
            right = hook.CONFIG_VARIABLE if config.bundled else hook.ALLOCATOR_VARIABLES[0]
            raise BadInput(f"{source}, {name}: the {config.backend} backend belongs in {right}.")
        # Our parser forgives letter case and spaces, and torch's does not.
        variables[name] = configs.environment(config)[name]
