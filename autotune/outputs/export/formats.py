"""The export formats. Each gives its readers the exact value, or refuses it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Mapping

import yaml

from autotune.errors import BadInput
from autotune.runtime.activate.hook import CONFIG_VARIABLE
from autotune.units import nearest
from autotune.variables import VARIABLE_NAME


def _env(variables: Mapping[str, str]) -> str:
    # Docker keeps quotes, systemd and dotenv remove them: only values that need none are safe.
    _refuse(variables, r"""["'`\\$#]|^ | $""", "an env file, whose readers differ on it")
    return _bare(variables)


def _shell(variables: Mapping[str, str]) -> str:
    lines = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
    if CONFIG_VARIABLE not in variables:  # Or an export sourced earlier would stay in force.
        lines.append(f"unset {CONFIG_VARIABLE}\n")
    return "".join(lines)


def _configmap(variables: Mapping[str, str]) -> str:
    head = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: autotune-allocator\ndata:\n"
    # Kubernetes reads more bare words as booleans than PyYAML does, so everything is quoted.
    data = yaml.safe_dump(dict(variables), default_style='"', sort_keys=False, width=float("inf"))
    return head + "".join(f"  {line}\n" for line in data.splitlines())


def _deepspeed(variables: Mapping[str, str]) -> str:
    _refuse(variables, r"[^\w@%+=:,./\[\]-]", ".deepspeed_env, which is pasted into a shell line")
    return _bare(variables)


_WRITERS: dict[str, Callable[[Mapping[str, str]], str]] = {
    "env": _env,
    "shell": _shell,
    "configmap": _configmap,
    "deepspeed": _deepspeed,
}
FORMATS = tuple(_WRITERS)


def render(variables: Mapping[str, str], format: str) -> str:
    if format not in _WRITERS:
        hint = nearest(format, FORMATS)
        raise BadInput(f"`{format}` is no export format. They are {', '.join(FORMATS)}.{hint}")
    for name, value in variables.items():
        if not VARIABLE_NAME.fullmatch(name):
            raise BadInput(f"{name!r} is not the name of an environment variable.")
        if not value.isprintable():
            raise BadInput(f"{name} holds a line break or another character that does not print.")
    return _WRITERS[format](variables)


def _bare(variables: Mapping[str, str]) -> str:
    return "".join(f"{name}={value}\n" for name, value in variables.items())


def _refuse(variables: Mapping[str, str], pattern: str, where: str) -> None:
    for name, value in variables.items():
        if found := re.search(pattern, value):
            raise BadInput(
                f"{name} holds `{found[0]}`, which cannot go into {where}. Use the shell format."
            )
