"""Finds the paths that a command, its variables and its settings files name."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from string import Template
from typing import NamedTuple

SETTINGS_SUFFIXES = (".sh", ".bash", ".py", ".json", ".yaml", ".yml", ".toml", ".cfg", ".ini")

_OUTPUT_NAME = re.compile(
    r"(^|[._])(o|out|output|outdir|logdir|workdir|save_to"
    r"|(out|outputs?|save|saving|work|results?|exp|experiment|run|default_root)[._]?(dir|directory|folder|path|root|file)"
    r"|(checkpoints?|ckpts?)[._]?(dir|directory|folder|root|path)|save|dirpath)$"
)
# What these name is meant to be filled once and used by every run.
_SHARED_NAME = re.compile(r"cache|(^|_)(home|te?mp(dir)?|(python|library_)path)$|^path$")
# A path may follow the name of its setting. It ends where a template's field begins.
_PATH_IN_FILE = re.compile(
    r"""(?:(?<![\w.-])([\w.-]{1,60})["']?(?:[ \t]*[=:][ \t]*|[ \t]+))?"""
    r"""(?=(?:f?"([^"\n{}]{1,300})["{]|f?'([^'\n{}]{1,300})['{]"""
    r"""|(?<![^\s=:\[,])((?:[\w./~+@-]|\$\w+|\$\{\w+\}){1,300})))"""
)
_FILE_BYTES = 1 << 18
_MOST_FILES = 100


class Named(NamedTuple):
    path: Path  # With links resolved. It need not exist.
    is_output: bool  # Its setting is called like an output.


class Names:
    def __init__(self, command: str | list[str], cwd: Path, env: Mapping[str, str]) -> None:
        self._env = env
        self._words = _words(command)
        self.folders = [cwd]  # Where the command runs: relative paths start at one of them.
        for word, following in itertools.pairwise(self._words):
            if word in ("cd", "pushd") and (path := self._resolve(following, self.folders[-1])):
                self.folders.append(path)

    def by_command(self, job_env: Mapping[str, str]) -> set[Named]:
        """Every path, whatever its setting is called, through the files that lead to it."""
        found = set(self._paths([*_options(self._words), *job_env.items()]))
        read: set[Path] = set()
        while len(read) < _MOST_FILES and (unread := _settings_files(found) - read):
            read.add(file := min(unread))
            found.update(self._paths(_settings_in(file)))
        return found

    def outputs_in(self, files: Iterable[Path]) -> set[Named]:
        """From the environment, and from files that the job may load without naming them."""
        settings = itertools.chain(self._env.items(), *map(_settings_in, files))
        return set(self._paths(pair for pair in settings if _OUTPUT_NAME.search(_plain(pair[0]))))

    def _paths(self, settings: Iterable[tuple[str, str]]) -> Iterator[Named]:
        for name, value in {(_plain(name), value) for name, value in settings}:
            is_output = bool(_OUTPUT_NAME.search(name))
            is_path = is_output or "/" in value or value.endswith(SETTINGS_SUFFIXES)
            if is_path and not _SHARED_NAME.search(name):
                paths = (self._resolve(value, folder) for folder in self.folders)
                yield from (Named(path, is_output) for path in paths if path)

    def _resolve(self, text: str, start: Path) -> Path | None:
        text = os.path.expanduser(Template(text).safe_substitute(self._env))  # noqa: PTH111
        try:
            return Path(os.path.realpath(start / text)) if text else None
        except ValueError:  # Not a possible file name.
            return None


def _plain(name: str) -> str:
    return name.lstrip("-+").lower().replace("-", "_")


def _settings_files(found: set[Named]) -> set[Path]:
    return {p for p, _ in found if p.suffix in SETTINGS_SUFFIXES and os.path.isfile(p)}  # noqa: PTH113


def _settings_in(path: Path) -> list[tuple[str, str]]:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            text = re.sub(r"(?m)^[ \t]*#.*", "", file.read(_FILE_BYTES))
    except OSError:
        return []
    found = [(name, "".join(value)) for name, *value in _PATH_IN_FILE.findall(text)]
    with_name = {value for name, value in found if name}
    return [(name, value) for name, value in found if name or value not in with_name]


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
    """Each word as a value, with the name of the option that it belongs to."""
    for before, word in itertools.pairwise(["", *words]):
        name, equals, value = word.partition("=")
        if equals:
            yield name, value
        elif before == "-m":
            yield "", f"{word.replace('.', '/')}.py"
        else:
            yield before if before.startswith("-") and "=" not in before else "", word
