"""Reads `best.env` or `best.sh` as people save and edit them. It runs no shell.

python-dotenv parses the lines of an env file. A line in the shell's syntax goes to shlex, since
dotenv takes backslashes out of single quotes, and cannot join quoted parts.
"""

import io
import re
import shlex
from pathlib import Path

from dotenv.parser import parse_stream

from autotune import configs
from autotune.errors import BadInput, check_format
from autotune.files import read_text
from autotune.model.result import Needs
from autotune.outputs.export import env_comments
from autotune.outputs.export.formats import PARAMETER_PREFIX
from autotune.runtime.activate.hook import (
    ALLOCATOR_VARIABLES,
    CONFIG_VARIABLE,
    EXPORT_FORMAT,
    FORMAT_VARIABLE,
)
from autotune.units import nearest
from autotune.variables import VARIABLE_NAME

LIMIT_BYTES = 64 << 10

_UNSET = re.compile(r"unset\s+(\w+)", re.IGNORECASE)
_SHELL = re.compile(r"""(?:export\s+|(?=\w+\s*=\s*['"]))(\w+)\s*=(.*)""", re.IGNORECASE)
_QUOTED = re.compile(r"""("(?:[^"\\]|\\.)*")|'[^']*'|\\.""")
_TYPOGRAPHIC_QUOTES = re.compile("[^=]*=\\s*[\u2018\u2019\u201c\u201d]")


def read_env_file(path: Path) -> dict[str, str]:
    variables: dict[str, str] = {}
    for number, line in enumerate(read_text(path, LIMIT_BYTES).split("\n"), 1):
        try:
            _read_line(line.strip(), variables)
        except ValueError as error:
            raise BadInput(f"{path}, line {number}: {error}") from error
    if not variables:
        raise BadInput(f"{path}: it sets no variable. Give the best.env or best.sh of a search.")
    check_format(variables.get(FORMAT_VARIABLE, 1), EXPORT_FORMAT, str(path))
    return variables


def read_export(path: Path) -> tuple[dict[str, str], Needs]:
    """The variables, with the parameters that only a comment could hold, and the export's needs."""
    omitted, needs = env_comments.read(read_text(path, LIMIT_BYTES))
    return {PARAMETER_PREFIX + n: text for n, text in omitted.items()} | read_env_file(path), needs


def checked(source: Path, variables: dict[str, str]) -> dict[str, str]:
    """Checks the allocator variables, and returns the export with them as torch spells them."""
    names = [name for name in ALLOCATOR_VARIABLES if name in variables]
    if not names and FORMAT_VARIABLE not in variables:
        raise BadInput(f"{source}: it sets none of {', '.join(ALLOCATOR_VARIABLES)}.")
    spelt = dict(variables)
    for name in filter(variables.get, names):
        try:
            config = configs.parse(variables[name])
        except BadInput as error:
            raise BadInput(f"{source}, {name}: {error}") from error
        if config.bundled != (name == CONFIG_VARIABLE):
            right = CONFIG_VARIABLE if config.bundled else ALLOCATOR_VARIABLES[0]
            raise BadInput(f"{source}, {name}: the {config.backend} backend belongs in {right}.")
        spelt[name] = configs.spelt_out(configs.environment(config))[name]
    return spelt


def _read_line(line: str, variables: dict[str, str]) -> None:
    if not line or line.startswith("#"):
        return
    if unset := _UNSET.fullmatch(line):
        variables.pop(_name(unset[1]), None)
        return
    if _TYPOGRAPHIC_QUOTES.match(line):
        raise ValueError("the value has typographic quotes. Use straight ones, or none.")
    shell = _SHELL.fullmatch(line)
    name, value = (shell[1], _shell_word(shell[2])) if shell else _bare_line(line)
    if (name := _name(name)) in variables:
        raise ValueError(f"{name} is set a second time. Keep one of the lines.")
    variables[name] = value


def _bare_line(line: str) -> tuple[str, str]:
    name, value, *_ = next(parse_stream(io.StringIO(line)))
    if name is None or value is None:
        raise ValueError("expected NAME=value or export NAME=value.")
    _refuse_expansion(value)
    return name, value


def _shell_word(text: str) -> str:
    # shlex would also start a comment at a `#` inside a word, which no shell does.
    masked = _QUOTED.sub(lambda part: "_" * len(part[0]), text)
    if comment := re.search(r"\s#", masked):
        text = text[: comment.start()]
    _refuse_expansion(_QUOTED.sub(r"\1", text))
    try:
        words = shlex.split(text.strip().removesuffix(";"))
    except ValueError:
        raise ValueError("a quote is not closed.") from None
    if len(words) > 1:
        raise ValueError("the value has a space outside its quotes. Quote all of it.")
    return "".join(words)


def _refuse_expansion(text: str) -> None:
    if "$" in text or "`" in text:
        raise ValueError("`$` and backquotes are not expanded here. Write the value out.")


def _name(name: str) -> str:
    """Checks a name. A misspelt allocator variable is refused, since it would do nothing."""
    if not VARIABLE_NAME.fullmatch(name):
        raise ValueError("expected NAME=value or export NAME=value.")
    if name.upper() in ALLOCATOR_VARIABLES:
        return name.upper()
    if hint := nearest(name, ALLOCATOR_VARIABLES, likeness=0.9):
        raise ValueError(f"nothing reads {name}.{hint}")
    return name
