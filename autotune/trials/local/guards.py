"""Refuses a command whose trials could overwrite or rotate away the user's checkpoints."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from autotune.errors import BadInput
from autotune.trials.local.environment import TRIAL_DIR

_OUTPUT_NAME = re.compile(
    r"(^|[._])(o|out|output|outdir|logdir|workdir|save_to"
    r"|(out|outputs?|save|saving|work|results?|exp|experiment|run|default_root)[._]?(dir|directory|folder|path|root)"
    r"|(checkpoints?|ckpts?)[._]?(dir|directory|folder|root)|save|dirpath)$"
)
_SETTING_IN_FILE = re.compile(
    r"""(?<![\w.-])([\w.-]{1,60})["']?(?:[ \t]*[=:][ \t]*|[ \t]+)(?=["']?([\w./~-]+))"""
)
_CHECKPOINT = re.compile(
    r"\.(pt|pth|ckpt|safetensors|distcp)$|^pytorch_model.*\.bin$"
    r"|^(checkpoint|ckpt|global_step|step|iter|epoch)[-_=]?\d+$"
)
_NAMED_FILES = (".sh", ".bash", ".py", ".json", ".yaml", ".yml", ".toml")
_FILE_BYTES = 1 << 20
_DEPTH = 3
_ENTRIES = 20_000


def check_command(command: str | list[str], cwd: str | Path) -> None:
    """Looks at the command's options, and into the scripts and settings files that it names."""
    words = _words(command)
    folders = [Path(cwd)]
    for word, following in itertools.pairwise(words):
        if word == "cd":
            folders.append(folders[-1] / _expand(following))
    for name, value in _options(words):
        _check(name, value, folders, "The command", numbered_only=False)
    if any(TRIAL_DIR in word for word in words):  # It overrides what the files say.
        return
    for path in _files_named(words, folders):
        with path.open(errors="replace") as file:
            text = re.sub(r"(?m)^[ \t]*#.*", "", file.read(_FILE_BYTES))
        for name, value in _SETTING_IN_FILE.findall(text):
            # Less is known about a name in a file, so only what a script would rotate counts.
            if len(name.lstrip("-")) > len("output") or name.startswith("--"):
                _check(name, value, folders, path.name, numbered_only=True)


def _check(name: str, value: str, folders: list[Path], place: str, numbered_only: bool) -> None:
    if not value or TRIAL_DIR in value:
        return
    if not _OUTPUT_NAME.search(name.lstrip("-+").lower().replace("-", "_")):
        return
    for folder in folders:
        for path in itertools.islice(_entries(folder / _expand(value)), _ENTRIES):
            if _CHECKPOINT.search(path.name) and (re.search(r"\d", path.name) or not numbered_only):
                raise BadInput(
                    f"{place} sets `{name}` to `{value}`, which holds the checkpoint {path}. "
                    "A trial could overwrite it or rotate it away. Let the command send its "
                    f"output to {TRIAL_DIR}, a fresh folder for each trial."
                )


def _words(command: str | list[str]) -> list[str]:
    """Also splits the script of a `sh -c`."""
    words = _split(command) if isinstance(command, str) else command
    scripts = [b for a, b in itertools.pairwise(words) if re.fullmatch(r"-[a-z]{0,3}c", a)]
    return [*words, *(word for script in scripts for word in _split(script))]


def _split(text: str) -> list[str]:
    lexer = shlex.shlex(text.replace("\\\n", " "), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        return list(lexer)
    except ValueError:  # The shell knows more kinds of quoting, and reports real mistakes itself.
        return text.split()


def _options(words: list[str]) -> Iterator[tuple[str, str]]:
    for word, following in itertools.pairwise([*words, ""]):
        name, equals, value = word.partition("=")
        if equals:
            yield name, value
        elif word.startswith("-"):
            yield word, following


def _files_named(words: list[str], folders: list[Path]) -> Iterator[Path]:
    for word, folder in itertools.product(words, folders):
        path = folder / _expand(word.rpartition("=")[2])
        if path.suffix in _NAMED_FILES and os.access(path, os.R_OK) and path.is_file():
            yield path


def _entries(root: Path) -> Iterator[Path]:
    if os.path.isfile(root):  # noqa: PTH113 (Path.is_file raises on a name that is too long.)
        yield root
    for folder, subfolders, files in os.walk(root):
        yield from (Path(folder, name) for name in (*subfolders, *files))
        deep = len(Path(folder).relative_to(root).parts) + 1 >= _DEPTH
        subfolders[:] = [] if deep else [name for name in subfolders if not name.startswith(".")]


def _expand(text: str) -> str:
    return os.path.expanduser(os.path.expandvars(text))  # noqa: PTH111 (Path's version raises.)
