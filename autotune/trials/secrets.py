"""Keeps secrets out of everything that is stored or shown."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Mapping
from urllib.parse import quote

from autotune.runtime.activate.hook import ALLOCATOR_VARIABLES

HIDDEN = "[redacted]"

_SECRET_NAME = re.compile(
    r"TOKEN(?!IZ)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|WEBHOOK|COOKIE"
    r"|KEYS?(_|$)|(^|_)(AUTH|AUTHORIZATION|PASS|PAT|DSN)(_|$)|_PWD$",
    re.IGNORECASE,
)
_URI_PASSWORD = re.compile(r"(://[^\s/:@]{0,256}:)([^\s/]{1,1024})(@)")
_SECRET_OPTION = re.compile(
    r"(--[\w-]{0,40}(?:token|secret|password|api[_-]?key)(?:=| +))(?!-)(\S+)", re.IGNORECASE
)
# These say how to log in, not with what. Our own Ray runs under RAY_AUTH_MODE=token.
_SETTING_NAME = re.compile(r"_(MODE|TYPE|METHOD)$", re.IGNORECASE)
_COUNT_NAME = re.compile(r"TOKENS|TOKEN_(?!$)|KEYS", re.IGNORECASE)  # As in MAX_TOKENS=4096.
# Shorter values, such as `1` or `true`, are settings, and hiding them would shred the text.
_SHORTEST_SECRET = 4
_SHORTEST_JOB_VALUE = 8


def redact(text: str, extra_env: Mapping[str, str] | None = None) -> str:
    """Hides passwords in URIs and options, and the values of variables named like secrets.

    `extra_env` is a job's own `env:`, whose longer values are hidden whatever their names.
    """
    job_env = extra_env or {}
    values = named_secrets(os.environ) | named_secrets(job_env)
    values |= {
        value
        for name, value in job_env.items()
        if len(value) >= _SHORTEST_JOB_VALUE and name not in ALLOCATOR_VARIABLES
    }
    spellings = {
        form for v in values for form in (v, repr(v)[1:-1], quote(v, "", errors="replace"))
    }
    for spelling in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelling, HIDDEN)
    text = _URI_PASSWORD.sub(rf"\1{HIDDEN}\3", text)
    return _SECRET_OPTION.sub(rf"\1{HIDDEN}", text)


def log_redactor(
    command: str | list[str], job_env: Mapping[str, str], base_env: Mapping[str, str]
) -> Callable[[str], str]:
    """For a trial's output, which may come a line at a time."""
    known = named_secrets(base_env) | named_secrets(job_env) | option_secrets(command)
    lines = {line for value in known for line in value.splitlines()}
    known |= {line for line in lines if len(line) >= _SHORTEST_JOB_VALUE}
    hidden = {f"SECRET_{n}": value for n, value in enumerate(known)} | dict(job_env)
    return lambda text: redact(text, hidden)


def pasteable(command_line: str, job_env: Mapping[str, str]) -> str:
    """A line for a shell that sets `job_env` and runs the command. Variables stand for secrets."""
    known = {**os.environ, **job_env}
    names = {value: name for name, value in known.items() if value in named_secrets({name: value})}
    settings = {k: v for k, v in job_env.items() if k not in ALLOCATOR_VARIABLES}
    assigned = " ".join(
        f'{name}="${name}"' if named_secrets({name: value}) else f"{name}={shlex.quote(value)}"
        for name, value in settings.items()
    )
    # Without `export`, they would reach only the first of several commands, and not its words.
    joint = " && " if set(command_line) & set("|&;$`\n(") else " "
    line = (
        f"{'export ' * (joint != ' ')}{assigned}{joint}{command_line}" if assigned else command_line
    )
    for value in sorted(names, key=len, reverse=True):
        line = _as_variable(line, value, names[value])
    line = _URI_PASSWORD.sub(lambda m: m[0] if "$" in m[2] else f"{m[1]}YOUR_PASSWORD@", line)
    return _SECRET_OPTION.sub(lambda m: m[0] if _is_open(m[2]) else f"{m[1]}YOUR_SECRET", line)


def _is_open(value: str) -> bool:
    return "$" in value or len(value.strip("'\"")) < _SHORTEST_JOB_VALUE


def _as_variable(line: str, value: str, name: str) -> str:
    """Inside single quotes, a variable needs them closed and opened again."""
    done, *rest = line.split(value)
    for piece in rest:
        outside_quotes = re.sub(r"""\\.|"(\\.|[^"\\])*("|$)|'[^']*'""", "", done)
        done += (f"""'"${{{name}}}"'""" if "'" in outside_quotes else f"${{{name}}}") + piece
    return done


def named_secrets(env: Mapping[str, str]) -> set[str]:
    values = {
        value
        for name, value in env.items()
        if _SECRET_NAME.search(name)
        and not _SETTING_NAME.search(name)
        and value.lower() not in ("true", "false", "none")
        and not (_COUNT_NAME.search(name) and re.fullmatch(r"[\d_.e]{1,15}[kKMB]?", value))
    }
    values |= {match[2] for value in env.values() for match in _URI_PASSWORD.finditer(value)}
    return {value for value in values if len(value) >= _SHORTEST_SECRET}


def option_secrets(command: str | list[str]) -> set[str]:
    """The values of options such as `--hub_token`, which a job may print in any form."""
    line = command if isinstance(command, str) else " ".join(command)
    values = {match[2].strip("'\"") for match in _SECRET_OPTION.finditer(line)}
    # `--pad_token none` and its like name no secret, and are too common to hide everywhere.
    return {value for value in values if len(value) >= _SHORTEST_JOB_VALUE}
