"""Keeps secrets out of everything that is stored or shown."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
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
    spellings = {form for v in values for form in (v, repr(v)[1:-1], quote(os.fsencode(v), ""))}
    for spelling in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelling, HIDDEN)
    text = _URI_PASSWORD.sub(rf"\1{HIDDEN}\3", text)
    return _SECRET_OPTION.sub(rf"\1{HIDDEN}", text)


def named_secrets(env: Mapping[str, str]) -> set[str]:
    values = {
        value
        for name, value in env.items()
        if _SECRET_NAME.search(name)
        and not _SETTING_NAME.search(name)
        and value.lower() not in ("true", "false", "none")
    }
    values |= {match[2] for value in env.values() for match in _URI_PASSWORD.finditer(value)}
    return {value for value in values if len(value) >= _SHORTEST_SECRET}


def option_secrets(command: str | list[str]) -> set[str]:
    """The values of options such as `--hub_token`, which a job may print in any form."""
    line = command if isinstance(command, str) else " ".join(command)
    values = {match[2].strip("'\"") for match in _SECRET_OPTION.finditer(line)}
    # `--pad_token none` and its like name no secret, and are too common to hide everywhere.
    return {value for value in values if len(value) >= _SHORTEST_JOB_VALUE}
