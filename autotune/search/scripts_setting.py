"""Reads what a job's scripts do with the allocator's variables, where no run can show it.

Only a statement that always runs is taken at its word. Any other use gets a warning.
"""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from warnings import catch_warnings

from autotune import commands
from autotune.errors import BadInput
from autotune.jobfile import Job
from autotune.runtime.activate.hook import ALLOCATOR_VARIABLES

_GIVES_WAY = "PYTORCH_ALLOC_CONF"  # To the other two, which an export also has.
_NAME = f"(?P<name>{'|'.join(ALLOCATOR_VARIABLES)})"
_VALUE = r"(?P<value>[^'\"$`\s}]+)"
_ENTRY = rf"(?:os\.)?environ\['{_NAME}'\] = "
_DEFAULTS = (
    rf"(?:os\.)?environ\.setdefault\('{_NAME}', '{_VALUE}'\)$",
    rf"{_ENTRY}[\w.]*get(?:env)?\('(?P=name)', '{_VALUE}'\)$",
    rf"{_ENTRY}(?<='{_GIVES_WAY}'\] = )'{_VALUE}'$",
    rf"""export {_NAME}=(?:"?\$\{{(?P=name):?-|(?<={_GIVES_WAY}=))["']?{_VALUE}[}}"']*(?:\s|$)""",
)


def with_scripts_setting(job: Job) -> tuple[Job, list[str]]:
    """The job with its scripts' defaults under `env`, and warnings on what they may do.

    Raises BadInput if a script sets a variable whatever it is given.
    """
    shell = {job.path: job.command_line or ""} | commands.shell_scripts(
        job.command or "", job.folder
    )
    python = {path: _statements(path) for path in shell if path.suffix == ".py"}
    given = {k: v for k, v in (job.allocator_env or {}).items() if k in ALLOCATOR_VARIABLES}
    warnings = []
    for path, text in shell.items():  # A shell script runs before the Python that it starts.
        for name in _overridden(text, python.get(path, [])):
            raise BadInput(
                f"{job.path}: its command or a script sets {name}, which would override the "
                "result. Move that to `env`."
            )
        for line in python.get(path) or re.findall(r"(?m)^(?!\s*#).+", text):
            if found := next(filter(None, (re.match(one, line) for one in _DEFAULTS)), None):
                given.setdefault(found["name"], found["value"])
            elif found := re.search(_NAME, line):
                warnings.append(
                    f"{path.name} uses {found['name']}, and only a run can show how. If it chooses "
                    "a setting, state that under `env`. If it overwrites the variable, the result "
                    "has no effect. With `gpus: 0`, a run on the CPU finds both."
                )
    return job.model_copy(update={"env": dict(job.env) | given}), list(dict.fromkeys(warnings))


def _statements(path: Path) -> list[str]:
    """A Python script's outermost statements, each in one spelling."""
    with suppress(SyntaxError, ValueError, RecursionError), catch_warnings(action="ignore"):
        return list(map(ast.unparse, ast.parse(path.read_bytes()).body))
    return []


def _overridden(shell: str, statements: list[str]) -> Iterator[str]:
    """Yields each variable that a script sets or unsets, without having looked at it."""
    for name in (name for name in ALLOCATOR_VARIABLES if name != _GIVES_WAY):
        for words in ([word.text for word in one] for one in commands.simple_commands(shell)):
            if any(re.search(rf"\$\{{?{name}", word) for word in words):
                break
            if any(w.startswith(f"{name}=") or (w == name and words[0] == "unset") for w in words):
                yield name
    for found in filter(None, (re.match(rf"{_ENTRY}'", one) for one in statements)):
        if found["name"] != _GIVES_WAY:
            yield found["name"]
