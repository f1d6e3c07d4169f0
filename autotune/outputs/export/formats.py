"""Writes variables in each export format. A format carries a value exactly, or refuses it."""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping

import yaml

from autotune.errors import BadInput
from autotune.model.result import Needs
from autotune.outputs.export import env_comments
from autotune.runtime.activate.hook import ALLOCATOR_VARIABLES, CONFIG_VARIABLE, FORMAT_VARIABLE
from autotune.units import nearest
from autotune.variables import VARIABLE_NAME

BUNDLE = "bundle"  # A folder, which bundle.py writes.
PARAMETER_PREFIX = "AUTOTUNE_PARAMETER_"

_CONFIGMAP = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: autotune-allocator\ndata:"
_OWN_VARIABLE = rf"(?:{'|'.join(ALLOCATOR_VARIABLES)}|{FORMAT_VARIABLE}|{PARAMETER_PREFIX}\w+)"
# The whole text of an export in any format, with no line that a user has added.
EXPORT_PATTERN = (
    "(?=(?s:.*AUTOTUNE_|.*PYTORCH_CUDA_ALLOC_CONF.*PYTORCH_ALLOC_CONF))"
    rf'(?:{_CONFIGMAP})?(?>\s*(?:#|(?:export |unset |")?{_OWN_VARIABLE}\b).*)*\Z'
)

_READ_BACK = ("env", "shell")  # By `autotune run`.
_FALLBACK = "The fallback: torch reads these two where autotune is not installed."
_BUNDLED = "Autotune's own allocator, which replaces torch's wherever autotune is installed."
_PARAMETERS = "The job's parameters. The command must use these values too."


def _env(name: str, value: str) -> str:
    # Docker keeps quotes, systemd and dotenv remove them: only values that need none are safe.
    _refuse(name, value, r"""["'`\\$#]|^ | $""", "an env file, whose readers differ on it")
    return f"{name}={value}"


def _shell(name: str, value: str) -> str:
    return f"export {name}={shlex.quote(value)}"


def _configmap(name: str, value: str) -> str:
    # Kubernetes reads more bare words as booleans than PyYAML does, so everything is quoted.
    return yaml.safe_dump({name: value}, default_style='"', width=float("inf")).rstrip("\n")


def _deepspeed(name: str, value: str) -> str:
    _refuse(name, value, r"[^\w@%+=:,./\[\]-]", ".deepspeed_env, which is pasted into a shell line")
    return f"{name}={value}"


_WRITERS: dict[str, Callable[[str, str], str]] = {
    "env": _env,
    "shell": _shell,
    "configmap": _configmap,
    "deepspeed": _deepspeed,
}
FORMATS = tuple(_WRITERS)


def check_name(format: str) -> None:
    if format not in (known := (*FORMATS, BUNDLE)):
        hint = nearest(format, known)
        raise BadInput(f"`{format}` is no export format. They are {', '.join(known)}.{hint}")


def render(
    variables: Mapping[str, str],
    format: str,
    parameters: Mapping[str, object] | None = None,
    needs: Needs | None = None,
) -> str:
    """The text of an export. A job parameter that the format cannot hold becomes a comment."""
    check_name(format)
    lines = [*_variable_lines(variables, format), *_parameter_lines(parameters or {}, format)]
    if needs and format in _READ_BACK:
        lines += env_comments.written(needs)
    if format == "deepspeed":  # Its reader fails on a comment.
        lines = [line for line in lines if not line.startswith("#")]
    if format == "configmap":
        lines = [_CONFIGMAP, *(f"  {line}" for line in lines)]
    return "".join(f"{line}\n" for line in lines)


def sets_allocator(variables: Mapping[str, str]) -> bool:
    """Whether an export chooses the allocator. That of a search on the CPU does not."""
    return any(name in variables for name in ALLOCATOR_VARIABLES)


def parameters_in(variables: Mapping[str, str]) -> dict[str, str]:
    """The job parameters among the variables of an export that has been read back."""
    ours = (name for name in variables if name.startswith(PARAMETER_PREFIX))
    return {name.removeprefix(PARAMETER_PREFIX): variables[name] for name in ours}


def _variable_lines(variables: Mapping[str, str], format: str) -> Iterator[str]:
    for comment, names in _sections(variables):
        if comment and format != "env":
            yield f"# {comment}"
        elif comment == _FALLBACK:  # Readers may take every line of an env file for KEY=value.
            yield f"#fallback={','.join(names)}"
        yield from (_line(format, name, variables[name]) for name in names)
    if format == "shell" and sets_allocator(variables) and CONFIG_VARIABLE not in variables:
        yield f"unset {CONFIG_VARIABLE}"  # Or an earlier export would stay in force.


def _parameter_lines(parameters: Mapping[str, object], format: str) -> Iterator[str]:
    if parameters and format != "env":
        yield f"# {_PARAMETERS}"
    for name, value in parameters.items():
        try:
            yield _line(format, PARAMETER_PREFIX + name, str(value))
        except BadInput:
            remark = f"# {name!a} is {value!a}, which this format cannot hold."
            yield f"#omitted={name}" if format == "env" else remark
            if format in _READ_BACK:
                yield env_comments.omitted(name, str(value))


def _sections(variables: Mapping[str, str]) -> list[tuple[str, list[str]]]:
    torchs = [n for n in variables if n in ALLOCATOR_VARIABLES and n != CONFIG_VARIABLE]
    if not (torchs and variables.get(CONFIG_VARIABLE)):
        return [("", list(variables))]
    return [(_BUNDLED, [name for name in variables if name not in torchs]), (_FALLBACK, torchs)]


def _line(format: str, name: str, value: str) -> str:
    if not VARIABLE_NAME.fullmatch(name):
        raise BadInput(f"{name!r} is not the name of an environment variable.")
    if not value.isprintable():
        raise BadInput(f"{name} holds a line break or another character that does not print.")
    return _WRITERS[format](name, value)


def _refuse(name: str, value: str, pattern: str, where: str) -> None:
    if found := re.search(pattern, value):
        raise BadInput(
            f"{name} holds `{found[0]}`, which cannot go into {where}. Use the shell format."
        )
