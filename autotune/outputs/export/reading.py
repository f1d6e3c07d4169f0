"""Reads `best.env` or `best.sh` as people save and edit them. It runs no shell."""

from __future__ import annotations

import difflib
import re
import shlex
from pathlib import Path

from autotune.errors import BadInput, check_format
from autotune.files import read_text
from autotune.runtime.activate.hook import ALLOCATOR_VARIABLES, EXPORT_FORMAT, FORMAT_VARIABLE
from autotune.variables import VARIABLE_NAME

LIMIT_BYTES = 64 << 10

_ASSIGNMENT = re.compile(rf"(export\s+)?({VARIABLE_NAME.pattern})\s*=\s*(.*)", re.IGNORECASE)
_UNSET = re.compile(rf"unset\s+({VARIABLE_NAME.pattern})", re.IGNORECASE)
_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.""")
_TYPOGRAPHIC_QUOTES = tuple("\u2018\u2019\u201c\u201d")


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


def _read_line(line: str, variables: dict[str, str]) -> None:
    if not line or line.startswith("#"):
        return
    if unset := _UNSET.fullmatch(line):
        variables.pop(_name(unset[1]), None)
        return
    assignment = _ASSIGNMENT.fullmatch(line)
    if not assignment:
        raise ValueError("expected NAME=value or export NAME=value.")
    exported, name, text = assignment[1], _name(assignment[2]), assignment[3]
    if name in variables:
        raise ValueError(f"{name} is set a second time. Keep one of the lines.")
    variables[name] = _value(text, is_shell=bool(exported) or text.startswith(("'", '"')))


def _name(name: str) -> str:
    """A misspelt allocator variable would be passed on and silently do nothing."""
    close = difflib.get_close_matches(name.upper(), ALLOCATOR_VARIABLES, n=1, cutoff=0.9)
    if close and close[0] != name.upper():
        raise ValueError(f"nothing reads {name}. Did you mean `{close[0]}`?")
    return close[0] if close else name


def _value(text: str, is_shell: bool) -> str:
    if text.startswith(_TYPOGRAPHIC_QUOTES):
        raise ValueError("the value has typographic quotes. Use straight ones, or none.")
    # With quoted parts blanked, a `#` after a space starts a comment.
    masked = _QUOTED.sub(lambda part: "_" * len(part[0]), text) if is_shell else text
    if comment := re.search(r"\s#", masked):
        text = text[: comment.start()].rstrip()
    expanded = _QUOTED.sub(lambda part: part[0] if part[0][0] == '"' else "", text)
    if re.search(r"[$`]", expanded if is_shell else text):
        raise ValueError("`$` and backquotes are not expanded here. Write the value out.")
    if not is_shell:
        return text
    try:
        words = shlex.split(text.removesuffix(";"))
    except ValueError:
        raise ValueError("a quote is not closed.") from None
    if len(words) > 1:
        raise ValueError("the value has a space outside its quotes. Quote all of it.")
    return "".join(words)
