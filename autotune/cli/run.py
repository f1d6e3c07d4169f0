"""`autotune run`: starts a command under an exported setting, in any interpreter."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from autotune import configs
from autotune.cli.options import ExperimentOption, GpuOption, JobOption, TrackingUriOption
from autotune.errors import BadInput, JobBroken
from autotune.runtime.activate import hook
from autotune.variables import ASSIGNMENT


def run(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SOURCE] [-- COMMAND...]",
            help="SOURCE is a search's run folder, its best.env or best.sh, or its MLflow run id. "
            "Leave it out with --job-name. Without COMMAND, the job file's command runs.",
        ),
    ] = None,
    job: JobOption = None,
    gpu: GpuOption = None,
    experiment: ExperimentOption = None,
    tracking_uri: TrackingUriOption = None,
) -> None:
    """Start your job with the result of a search.

    The job's own Python needs only torch, not this package.
    """
    from autotune.cli import command_to_run, result_lookup
    from autotune.outputs.export import env_file, formats
    from autotune.outputs.mlflow.fetch import is_run_id

    source, command = (None, words or []) if job or not words else (words[0], words[1:])
    result = None
    if source and not (Path(source).is_dir() or is_run_id(source)):
        variables, needs = env_file.read_export(Path(source))
        variables = env_file.checked(Path(source), variables)
        if parameters := formats.parameters_in(variables):
            result_lookup.warn_of_export(Path(source), parameters)
    else:
        result, apply = result_lookup.find_result(
            source, job, gpu, experiment, tracking_uri, command
        )
        chosen = {formats.PARAMETER_PREFIX + n: str(one) for n, one in apply.parameters.items()}
        variables, needs = apply.variables | chosen, apply.needs
    if command:
        parameters = formats.parameters_in(variables)
        command, own = command_to_run.for_command(command, parameters, needs)
    elif result:
        command, own, folder = command_to_run.for_own_job(result)
        os.chdir(folder)
    else:
        raise BadInput("Give a command too, or the run folder: autotune run RUN_FOLDER")
    env = _environment(command, own, variables, needs.env)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would too.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except (OSError, ValueError) as error:
        raise JobBroken(f"cannot start `{command[0]}`: {error}") from error


def _environment(
    command: list[str], own: dict[str, str], variables: dict[str, str], needed: dict[str, str]
) -> dict[str, str]:
    """This shell's variables, the job's and the result's. Takes `NAME=value` off `command`."""
    from autotune.outputs.export import deepspeed, formats

    while command[1:] and ASSIGNMENT.match(command[0]):  # As a shell reads it.
        name, _, value = command.pop(0).partition("=")
        if needed.get(name, value) != value:
            raise BadInput(f"The result sets {name}={needed[name]}. Leave `{name}={value}` out.")
        own = own | {name: value}
    env = os.environ | own
    if formats.sets_allocator(variables):
        variables = configs.with_cap(variables, env)
        env = {name: text for name, text in env.items() if name not in hook.ALLOCATOR_VARIABLES}
        variables |= deepspeed.forwarding(command, variables)
    env |= variables
    return hook.with_bootstrap(env) if env.get(hook.CONFIG_VARIABLE) else env
