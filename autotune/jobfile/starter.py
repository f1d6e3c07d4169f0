"""The first job file for a command that a user typed."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path

from autotune.errors import BadInput
from autotune.variables import TRIAL_DIR

_WORD = r"""(?:'[^']*'|"[^"]*"|[^\s;&|'"])+"""
_OUTPUT = re.compile(rf"(?<!\S)(--(?:output|out|save|default_root)[_-]dir)([= ])(?!-){_WORD}")
_RANKS = re.compile(r"--(?:nproc[_-]per[_-]node|num[_-]processes|num[_-]gpus)[= ]([1-9][0-9]?)\b")


def fields(words: list[str], cwd: Path, job_folder: Path) -> tuple[dict[str, str | int], list[str]]:
    """The job's keys, and a note for each change to the command. One word is a shell line."""
    line = words[0] if len(words) == 1 else " ".join(map(_quote, words))
    if not line.strip():
        raise BadInput("The command is empty.")
    notes = [
        f"{match[1]} now goes to {TRIAL_DIR}, a scratch folder." for match in _OUTPUT.finditer(line)
    ]
    line = _OUTPUT.sub(rf"\1\2{TRIAL_DIR}", line)
    if job_folder.resolve() != cwd.resolve():  # A command starts in its job file's folder.
        line = f"cd {shlex.quote(os.path.relpath(cwd, job_folder.resolve()))} && {line}"
    ranks = _RANKS.search(line)
    return {"command": line, "gpus": int(ranks[1]) if ranks else 1}, notes


def _quote(word: str) -> str:
    """The placeholder is filled in before the shell sees it, so it needs no quotes."""
    return TRIAL_DIR.join(shlex.quote(p) if p else "" for p in word.split(TRIAL_DIR)) or "''"
