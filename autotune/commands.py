"""Reads a command as a shell would: its words, the programs that it starts, and where they run."""

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

from autotune.errors import BadInput
from autotune.variables import ASSIGNMENT

_SCHEDULER = (
    "Put `autotune` in the batch script, or run it in an interactive allocation, and give it the "
    "training command alone. For several nodes, start Ray in the allocation and use --ray-address."
)
_CONTAINER = "Run `autotune` inside the container, and give it the training command alone."
_REMOTE = (
    "Run `autotune` on the machine that trains, and give it the training command alone. To search "
    "from here, name a Ray cluster with --ray-address."
)
_DETACHED = "Start `autotune` itself that way, and give it the training command alone."

# Programs that hand a job to a process that is not their child. Further words are subcommands.
LEAVING: dict[str, str] = {
    **dict.fromkeys(("sbatch", "srun", "salloc", "qsub", "qrsh", "bsub", "jsrun"), _SCHEDULER),
    **dict.fromkeys(("aprun", "oarsub", "pjsub", "condor_submit"), _SCHEDULER),
    **dict.fromkeys(("flux run", "flux submit", "flux batch", "flux alloc"), _SCHEDULER),
    **dict.fromkeys(("docker run", "docker exec", "docker start", "docker compose"), _CONTAINER),
    **dict.fromkeys(("docker-compose", "nvidia-docker", "podman", "nerdctl"), _CONTAINER),
    **dict.fromkeys(("kubectl", "oc", "helm", "runai", "argo submit"), _CONTAINER),
    **dict.fromkeys(("ssh", "sshpass", "mosh", "pdsh", "clush", "gcloud ssh"), _REMOTE),
    **dict.fromkeys(("ray job submit", "ray submit", "ray exec", "anyscale job"), _REMOTE),
    **dict.fromkeys(("sky launch", "sky exec", "modal run", "dstack apply", "hf jobs"), _REMOTE),
    **dict.fromkeys(("aws submit-job", "aws create-training-job", "az ml job create"), _REMOTE),
    **dict.fromkeys(("gcloud custom-jobs create", "clearml-task", "wandb launch"), _REMOTE),
    **dict.fromkeys(("systemd-run", "tmux", "screen", "at", "tsp", "pueue add"), _DETACHED),
}

_CONDAS = ("conda run", "mamba run", "micromamba run")
# Words that a command may follow: their options that take a value, and their number of operands.
_WRAPPERS: dict[str, tuple[str, int]] = {
    **dict.fromkeys(("if", "then", "elif", "else", "while", "until", "do", "!", "{"), ("", 0)),
    **dict.fromkeys(("nohup", "setsid", "command", "unbuffer"), ("", 0)),
    "exec": ("-a", 0),
    "env": ("-u --unset -C --chdir", 0),
    "time": ("-f --format -o --output", 0),
    "timeout": ("-k --kill-after -s --signal", 1),
    "nice": ("-n --adjustment", 0),
    "ionice": ("-c --class -n --classdata", 0),
    "stdbuf": ("-i -o -e", 0),
    "taskset": ("", 1),
    "numactl": ("-N --cpunodebind -m --membind -C --physcpubind -i --interleave", 0),
    "flock": ("-w --timeout -E", 1),
    "sudo": ("-u --user -g --group -D --chdir", 0),
    "xargs": ("-a -d -I -L -n -P", 0),
    "uv run": ("-p --python --with --project --directory --extra --group --env-file", 0),
    "poetry run": ("", 0),
    "pixi run": ("-e --environment", 0),
    **dict.fromkeys(_CONDAS, ("-n --name -p --prefix --cwd", 0)),
}
_CHANGE_FOLDER = {"env -C", "env --chdir", "sudo -D", "sudo --chdir", "uv run --directory"}
_CHANGE_FOLDER |= {f"{program} --cwd" for program in _CONDAS}
SETTINGS_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
BACKGROUND = re.compile(r"(?<![&>|])&(?![&>])")
_SHELLS = ("sh", "bash", "zsh", "dash", "ksh")
_SHELL_SCRIPT = re.compile(
    r"""(?<![\w./-])([\w./-]+\.(?:sh|py))\b|(?<![^\s;&(])(?:source|\.) +([^\s;&|]+)"""
    r"|\$\((?:cat +|< *)([^\s;&|)]+)|(?m:^)[-s]?include +(\S+)"
)
RECIPES = {"make": "GNUmakefile makefile Makefile", "just": "justfile Justfile"}
_SCRIPT_BYTES = 1 << 20

# Atomic groups, since Python before 3.11.5 matches a possessive repeat of a group wrongly.
_SUBSTITUTION = r"\$\((?>(?:[^()]|\([^()]*\))*)\)|`[^`]*`"
_DOUBLE_QUOTED = rf'"(?>(?:\\.|{_SUBSTITUTION}|[^"\\])*)"'
_WORD = rf"(?>(?:\\.|'[^']*'|{_DOUBLE_QUOTED}|=\([^()]*\)|{_SUBSTITUTION}|[^\s;&|()<>])+)"
_TOKEN = re.compile(
    rf"\\\n|#[^\n]*|(?P<redirection>(?:&>>?|\d*[<>][<>&|]*)[ \t]*{_WORD})"
    rf"|(?P<end>[;&|()\n])|(?P<word>{_WORD})",
    re.DOTALL,
)
_HERE_DOCUMENT = re.compile(
    r"""(?sm)(?<!<)(?P<head><<-?[ \t]*["'\\]?(?P<mark>\w++)[^\n]*\n).*?^\t*(?P=mark)$"""
)
_CASE_PATTERN = re.compile(r"(\bcase +\S+ +in\b|;;(?!\s*esac\b))[\s\w|*?=.+-]*(?=\))")
# Within a word, by the quote that is open: a line's continuation, or one character of its text.
_CHARACTER = {
    "": re.compile(r"\\\n|\\?(.)", re.DOTALL),
    '"': re.compile(r'\\\n|(?:\\(?=["\\$`]))?(.)', re.DOTALL),
    "'": re.compile(r"(.)", re.DOTALL),
}


class Word(NamedTuple):
    """A word without its quotes, and the place of each of its characters in the line."""

    text: str
    places: list[tuple[int, int]]
    quotes: list[str]  # The quote that is open at each character, or "".
    written: str  # With its quotes.


class Script(NamedTuple):
    """The file that a command starts, which tells one job from another of the same name."""

    name: str
    digest: str = ""  # Of its content, if it is a file that can be read.


def words(line: str) -> Iterator[Word]:
    """Yields the words of a line. An operator, a redirection or a comment is one word."""
    return (word for token in _TOKEN.finditer(line) if (word := _read(token)).text)


def simple_commands(line: str) -> Iterator[list[Word]]:
    """Yields the words of each command, without redirections, comments, documents and patterns."""
    return (words for _, words in _after_operators(line))


def refuse_leaving(command: str | list[str]) -> None:
    """Raises BadInput if the command starts a program of `LEAVING`."""
    for program, *arguments in programs(command):
        for name, advice in LEAVING.items():
            first, *subcommands = name.split()
            rest = iter(arguments)  # Options may stand between subcommands.
            if program == first and all(word in rest for word in subcommands):
                raise BadInput(
                    f"`{name}` starts the job where Autotune can neither measure it, stop it nor "
                    f"protect your files. {advice}"
                )


def refuse_malformed(command: str | list[str]) -> None:
    """Raises BadInput for a line that YAML has broken: cut at a `#`, or split among its options."""
    if not isinstance(command, str):
        return
    after_a_word = {found.end() for found in re.finditer(r"[^\s&|(;][ \t]*\n\s*(?=-)", command)}
    firsts = (words[0] for words in simple_commands(command) if words and words[0].text)
    for option in (one for one in firsts if one.places[0][0] in after_a_word):
        raise BadInput(
            f"a line of the command starts with `{option.text.partition('=')[0]}`, which would not "
            "reach the job. End the line before it with `\\`, or indent all lines alike."
        )
    check = [shutil.which("bash") or "true", "-nO", "extglob", "-c", command]
    if subprocess.run(check, capture_output=True).returncode:
        raise BadInput(
            "the command is no whole shell line. If it has ` #`, where YAML starts a comment, "
            "write it on its own line below `command: |`."
        )


def programs(command: str | list[str]) -> Iterator[list[str]]:
    """Each program that the command starts, by its bare name, followed by its arguments.

    It looks behind `X=1`, `nohup` and their like, and into `sh -c` and `$(...)`, but in no file.

    >>> list(programs("cd a && X=1 timeout 5 /bin/python b.py > log"))
    [['cd', 'a'], ['python', 'b.py']]
    """
    return (started for _, started in in_folders(command, Path()))


def inline_scripts(words: list[str]) -> Iterator[int]:
    """Yields the index of each text behind a shell's `-c`. That of `sh t.sh -c` is the file's."""
    after_shell = has_text = False
    for index, (before, word) in enumerate(itertools.pairwise(["", *words])):
        if word.startswith(("-", "+")):
            has_text |= after_shell and bool(re.fullmatch(r"-[a-z]*c[a-z]*", word))
        elif not (after_shell and re.fullmatch(r"[-+][a-z]*[oO]", before)):
            if has_text:
                yield index
            after_shell, has_text = PurePath(word).name in _SHELLS, False


def in_folders(command: str | list[str], start: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each of `programs`, with the folder that it starts in. A subshell's `cd` ends with it."""
    if not isinstance(command, str):
        yield from _started(command, start)
        return
    folders = [start]  # Of each open subshell.
    for operators, words in _after_operators(command):
        for operator in filter("()".__contains__, operators):
            folders = [*folders, folders[-1]] if operator == "(" else folders[:-1] or folders
        for word in words:
            for inner in re.findall(rf"\\.|'[^']*'|({_SUBSTITUTION})", word.written):
                yield from in_folders(inner.removeprefix("$")[1:-1], folders[-1])
        found = list(_started([word.text for word in words], folders[-1]))
        yield from found
        for _, (program, *arguments) in found[:1]:
            if program in ("cd", "pushd") and arguments:
                folders[-1] = _entered(folders[-1], arguments[-1])


def script_of(command: str | list[str], start: Path) -> Script | None:
    """The last Python script that the command starts, or else its last settings file."""
    found = [Script(path.name) for path in settings_files(command, start)]
    for folder, started in in_folders(command, start):
        if path := next((folder / word for word in started if word.endswith(".py")), None):
            found.append(Script(path.name))
            with contextlib.suppress(OSError):
                found.append(Script(path.name, hashlib.sha256(path.read_bytes()).hexdigest()[:16]))
    return found[-1] if found else None


def settings_files(
    command: str | list[str], start: Path, suffixes: tuple[str, ...] = SETTINGS_SUFFIXES
) -> Iterator[Path]:
    """The paths among the command's arguments that end as a settings file's does."""
    for folder, (_, *arguments) in in_folders(command, start):
        named = (word.rpartition("=")[2] for word in arguments)
        yield from (folder / name for name in named if name.lower().endswith(suffixes))


def shell_scripts(command: str | list[str], start: Path) -> dict[Path, str]:
    """The scripts, makefiles and `$(cat FILE)` of the command, and theirs, with any shell text."""
    found: dict[Path, str] = {}
    folders = {start, *(folder for folder, _ in in_folders(command, start))}
    texts = [(command if isinstance(command, str) else " ".join(command), start)]
    for text, beside in texts:
        recipes = (name for one in programs(text) for name in RECIPES.get(one[0], "").split())
        for name in (*map("".join, _SHELL_SCRIPT.findall(text)), *recipes):
            # A path may start with a variable, so each of its ends is tried.
            parts = PurePath(re.sub("[\"']", "", name)).parts
            for folder, skipped in itertools.product({*folders, beside}, range(len(parts))):
                with contextlib.suppress(OSError, ValueError):
                    path = folder.joinpath(*parts[skipped:])
                    is_small = path.is_file() and path.stat().st_size < _SCRIPT_BYTES
                    if is_small and (path := path.resolve()) not in found:
                        found[path] = (
                            "" if path.suffix == ".py" else path.read_text(errors="replace")
                        )
                        texts.append((found[path], path.parent))
    return found


def _after_operators(line: str) -> Iterator[tuple[str, list[Word]]]:
    """Yields each of `simple_commands`, with the operators that stand before it."""
    blanked = _HERE_DOCUMENT.sub(lambda found: found["head"].ljust(len(found[0])), line)
    blanked = _CASE_PATTERN.sub(lambda found: found[1].ljust(len(found[0])), blanked)
    operators = ""
    for is_end, group in itertools.groupby(_TOKEN.finditer(blanked), lambda one: bool(one["end"])):
        if is_end:
            operators = "".join(token[0] for token in group)
        else:
            yield operators, [_read(token) for token in group if token["word"]]


def _read(token: re.Match[str]) -> Word:
    text, places, quotes = "", [], []
    quote, place = "", token.start()
    while match := _CHARACTER[quote].match(token.string, place, token.end()):
        place = match.end()
        if match[0] in (quote or "'\"") and not token[0].startswith("#"):
            quote = "" if quote else match[0]
        elif match[1]:
            text += match[1]
            places.append(match.span())
            quotes.append(quote)
    return Word(text, places, quotes, token[0])


def _started(words: list[str], folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields the program behind a command's wrappers, and then any that it starts as a shell."""
    words = list(itertools.dropwhile(ASSIGNMENT.match, words))
    if not words:
        return
    program, *rest = PurePath(words[0]).name, *words[1:]
    if rest and f"{program} {rest[0]}" in _WRAPPERS:
        program = f"{program} {rest.pop(0)}"
    only_looks = program == "command" and rest[:1] in (["-v"], ["-V"])
    if program in _WRAPPERS and not only_looks:
        with_value, operands = _WRAPPERS[program]
        while rest and rest[0].startswith("-"):
            option, _, value = rest.pop(0).partition("=")
            value = value or (rest.pop(0) if rest and option in with_value.split() else "")
            folder = _entered(folder, value) if f"{program} {option}" in _CHANGE_FOLDER else folder
        yield from _started(rest[operands:], folder)
        return
    yield folder, (started := [program, *rest])
    if program == "eval":
        yield from in_folders(" ".join(rest), folder)
    elif program in _SHELLS:
        for index in inline_scripts(started):
            yield from in_folders(started[index], folder)


def _entered(folder: Path, name: str) -> Path:
    return Path(os.path.normpath(folder / os.path.expanduser(name)))  # noqa: PTH111 (never raises)
