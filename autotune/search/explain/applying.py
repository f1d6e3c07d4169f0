"""The export, the patch of the job's settings files, and the lines that run the job with both."""

import functools
import itertools
import operator
import os
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path

from autotune.commands import BACKGROUND
from autotune.jobfile import Job
from autotune.jobfile.placeholders import names
from autotune.jobfile.settings import patch
from autotune.jobfile.settings.settings_file import SettingsFile
from autotune.jobfile.space import locate
from autotune.model.candidate import Parameters
from autotune.model.result import Apply, Needs
from autotune.runtime.activate.hook import EXPORT_FORMAT, FORMAT_VARIABLE
from autotune.search.decide.best_setting import Decision
from autotune.search.store.folder import EXPORTS, PATCH
from autotune.search.todays_setting import TodaysSetting
from autotune.trials.secrets import LONG_VALUE, in_settings, pasteable

# After any of these, a shell goes on even if an earlier part of the line failed.
_GOES_ON = re.compile(rf";|(?<!\\)\n|\|\||{BACKGROUND.pattern}")


def exported_variables(todays_setting: TodaysSetting, decision: Decision) -> dict[str, str]:
    assert decision.winner is not None
    variables = todays_setting.environment(decision.winner.config, decision.fallback)
    return variables | {FORMAT_VARIABLE: str(EXPORT_FORMAT)}


def apply(job: Job, folder: Path, todays_setting: TodaysSetting, decision: Decision) -> Apply:
    """How to use the winner of `decision`, whose run folder is `folder`."""
    assert decision.winner is not None
    point = decision.winner.parameters or job.grid.today
    picked, variables = job.at(point), exported_variables(todays_setting, decision)
    if job.allocator_env is None:
        variables = {FORMAT_VARIABLE: variables[FORMAT_VARIABLE]}  # No allocator was searched.
    root = Path(os.path.commonpath([job.folder, *(f.path for f in job.originals.values())]))
    changes, needs = _patch(picked, root), _needs(job, point, root)
    run = _short(folder, Path.cwd())
    start = f"autotune patch {run} && " if changes else ""
    lines = [start + line for line in _commands(picked, folder)]
    own = f"{start}autotune run {run}"
    if needs.command and (needs.files or needs.env):  # `run` may refuse it without placeholders.
        lines[-1] = own
    return Apply(
        variables=variables,
        fallback=decision.fallback.text if decision.winner.bundled else None,
        needs=needs,
        patch=PATCH if changes else None,
        patch_text=changes,
        new_keys=_keys(picked, root, lambda file, key, _: key not in file.values),
        secret_keys=_keys(picked, root, lambda _, key, text: bool(in_settings(f"{key}={text}"))),
        commands=[own] if _needs_its_job_file(job, point) else lines,
    )


def patch_mode(job: Job) -> int:
    """The permissions that all of the job's settings files give others. Its owner may write."""
    modes = (file.path.stat().st_mode for file in job.originals.values() if file.path.exists())
    return functools.reduce(operator.and_, modes, 0o666) | 0o600


def warnings(applied: Apply | None) -> Iterator[str]:
    if applied and in_settings(applied.patch_text):
        yield f"{PATCH} repeats a line of a settings file that holds a secret. Do not share it."


def _patch(picked: Job, root: Path) -> str:
    """The patch of the settings files, with less context if that keeps a secret out of it."""
    pairs = [(file, file.changed(picked.real_files[n])) for n, file in picked.originals.items()]
    texts = [patch.render(pairs, root, n) for n in itertools.islice(patch.safe_contexts(pairs), 3)]
    return min(texts, key=lambda text: len(in_settings(text)))


def _needs(job: Job, point: Parameters, root: Path) -> Needs:
    picked, today = job.at(point), job.at(job.grid.today)
    env = {
        name: value
        for name, value in picked.real_env.items()
        if value != today.real_env[name] and not in_settings(f"{name}={value}")
    }
    files = {
        _from(root, job, name): {
            key: text
            for key, text in picked.real_files[name].items()
            if not in_settings(f"{key}={text}")
            # A key that the file lacks already has its parameter's first value.
            if key in file.values
            or text != today.files[name].get(key)
            or text == job.files[name][key]
        }
        for name, file in job.originals.items()
    }
    travelling = names("", {name: job.env[name] for name in env}, job.real_files)
    in_command = sorted((job.changed(point) & names(job.command or "", job.env, {})) - travelling)
    return Needs(command=in_command, env=env, files=files, folder=str(root) if files else "")


def _keys(
    picked: Job, root: Path, is_listed: Callable[[SettingsFile, str, str], bool]
) -> dict[str, list[str]]:
    """Those of the keys that the pick sets which are to be listed, by their files."""
    return {
        _from(root, picked, name): [
            k for k, v in picked.real_files[name].items() if is_listed(file, k, v)
        ]
        for name, file in picked.originals.items()
    }


def _from(root: Path, job: Job, name: str) -> str:
    """A settings file's path from `root`. A link is not followed, since it may be moved later."""
    return os.path.relpath(locate(Path(name), job.folder), root)


def _needs_its_job_file(job: Job, point: Parameters) -> bool:
    """Whether a line of its own would show a secret, lose a value or freeze a variable.

    A long value under `env` may be a secret, whatever its name. A PYTHONPATH in the line would
    replace the one that brings the allocator.
    """
    picked = job.at(point)
    line = picked.command_line or ""
    return "$" in (job.output_dir or "") or any(
        (len(value) >= LONG_VALUE and value == picked.env[name] and value not in line)
        or (picked.env[name] != job.env[name] and in_settings(f"{name}={value}"))
        or name == "PYTHONPATH"
        for name, value in picked.real_env.items()
    )


def _commands(job: Job, folder: Path) -> list[str]:
    """One line that sources the export, and one for `autotune run`."""
    real = job.real_command or "YOUR COMMAND"
    line = shlex.join(real) if isinstance(real, list) else real
    elsewhere = job.command and job.folder != Path.cwd()
    start = f"cd {_short(job.folder, Path.cwd())} && " if elsewhere else ""
    env, shell = (
        _short(folder / name, job.folder if elsewhere else Path.cwd()) for name in EXPORTS.values()
    )
    command = pasteable(line, job.real_env)
    is_plain = isinstance(real, list) or not set(command) & set("|&;<>$`\n(")
    is_plain = is_plain and "=" not in command.split()[0] and not job.real_env
    words = command if is_plain else f"bash -c {shlex.quote(command)}"
    command = words if _GOES_ON.search(command.strip()) else command
    return [f"{start}source {shell} && {command}", f"{start}autotune run {env} -- {words}"]


def _short(path: Path, start: Path) -> str:
    """The shorter way to name a path, as a word for the shell."""
    relative = os.path.relpath(path, start)
    relative = relative if relative.startswith("../") else f"./{relative}"
    return shlex.quote(min(relative, str(path), key=len))
