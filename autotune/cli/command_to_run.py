"""Gives `autotune run` a command with every value of a result, or refuses to apply a part of it."""

import contextlib
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from autotune import commands, jobfile
from autotune.cli.options import say
from autotune.errors import BadInput
from autotune.jobfile import template
from autotune.jobfile.job import OUTPUT_PLACEHOLDER
from autotune.jobfile.settings.settings_file import SettingsFile
from autotune.model.result import Needs, SearchResult
from autotune.search.store.folder import job_file_of
from autotune.trials.secrets import shown
from autotune.units import nearest
from autotune.variables import TRIAL_DIR


def for_command(
    command: list[str], parameters: Mapping[str, str], needs: Needs
) -> tuple[list[str], dict[str, str]]:
    """The user's command with the values filled in, and the job's variables to set for it."""
    used = template.PLACEHOLDER.findall(" ".join(command))
    if TRIAL_DIR in " ".join(command):
        raise BadInput(f"{TRIAL_DIR} is a trial's scratch folder. Write the real folder instead.")
    for name in used:
        if name not in parameters and (hint := nearest(name, parameters, likeness=0.8)):
            raise BadInput(f"The setting has no parameter `{name}`.{hint}")
    missing = {name: parameters.get(name, "") for name in needs.command if name not in used}
    is_unset = any(
        os.environ.get(name) != value and f"{name}={value}" not in " ".join(command)
        for name, value in needs.env.items()
    )
    if missing and (needs.files or is_unset or parameters.keys() & used):
        raise BadInput(
            f"The command uses only a part of the result, which also changes {_listed(missing)}. "
            f"Add {', '.join(f'{{{name}}}' for name in missing)}, or give no command, and the "
            "job's own runs."
        )
    meant = [name for word in command for name in template.meant_as_values(word, is_shell=True)]
    if missing and meant:
        raise BadInput(
            f"The result has no parameter `{meant[0]}`. It changes {_listed(missing)}, so write "
            f"{', '.join(f'{{{name}}}' for name in missing)} in the command."
        )
    _check_patched(command, Path.cwd(), needs)
    if parameters and not parameters.keys() & used:
        say(
            f"This setting was found for {_listed(parameters)}. A {{name}} in the command gets "
            "its value."
        )
        if missing or needs == Needs():
            return command, {}
    return template.fill(command, parameters), needs.env


def for_own_job(result: SearchResult) -> tuple[list[str], dict[str, str], Path]:
    """The job's command, variables and folder. They come from its file, since secrets do."""
    assert result.apply is not None
    job = jobfile.load(job_file_of(result, "Give a command after `--`."))
    point = job.point_with(result.apply.parameters)
    today, job = job.at(job.grid.today).real_files, job.at(point)
    if not (command := job.real_command):
        raise BadInput(f"{job.path} has no `command`. Give one after `--`.")
    if OUTPUT_PLACEHOLDER in repr((command, job.real_env)):
        raise BadInput(
            f"{job.path}: {{trial_dir}} needs `output_dir`, with no variable that is unset."
        )
    _check_patched(command, job.folder, result.apply.needs)
    for name, entries in job.real_files.items():  # The job file may have gained some since.
        changed = {key: text for key, text in entries.items() if text != today[name].get(key)}
        if not all(job.originals[name].holds(*entry) for entry in changed.items()):
            raise BadInput(f"{job.path}: for this result, {name} must have {_listed(changed)}.")
    if shown(job.command_line, job.env) != result.command:
        say(f"Warning: the command in {job.path} has changed since the search.")
    say(f"Running the command of {job.path}, in that file's folder.")
    shell = [shutil.which("bash") or "/bin/sh", "-c"]
    words = [*shell, command] if isinstance(command, str) else command
    return words, job.real_env | {"PWD": str(job.folder)}, job.folder


def _check_patched(command: str | list[str], start: Path, needs: Needs) -> None:
    """Raises BadInput unless each file that the command may read holds the result's values."""
    for name, entries in needs.files.items():
        paths = _named(name, command, start, needs) or list(_nearby(name, command, start))
        for path in paths or [Path(needs.folder, name)]:
            file = SettingsFile.read(path)
            if wrong := {key: text for key, text in entries.items() if not file.holds(key, text)}:
                short = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
                raise BadInput(
                    f"The result has not been applied: {short} must have {_listed(wrong)}. "
                    "Make that edit. For the job's own files, `autotune patch RUN` applies "
                    "the changes of best.patch."
                )


def _named(name: str, command: str | list[str], start: Path, needs: Needs) -> list[Path]:
    """The command's files that stand for the result's file `name`: by path, or else by a key."""
    lines = command, *commands.shell_scripts(command, start).values()
    paths = [one for line in lines for one in commands.settings_files(line, start) if one.is_file()]
    if same := [path for path in paths if str(path).endswith(f"/{name}")]:
        return same
    found = []
    for path in paths:
        if not any(str(path).endswith(f"/{other}") for other in needs.files):
            with contextlib.suppress(BadInput):  # It may be data.
                keys = SettingsFile.read(path).values.keys() & needs.files[name]
                found += [path] if keys or path.name == Path(name).name else []
    return found


def _nearby(name: str, command: str | list[str], start: Path) -> Iterator[Path]:
    """The copies of a file in the folders where the command runs, and above its scripts."""
    for folder, words in commands.in_folders(command, start):
        scripts = (folder / word for word in words if word.endswith((".py", ".sh")))
        for folders in ([folder], *(script.parents for script in scripts)):
            yield from [one / name for one in folders if (one / name).is_file()][:1]


def _listed(values: Mapping[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in values.items())
