"""Keeps secrets out of everything that is stored or shown.

A secret is told by the name in front of it, or by its shape. In a command only its own characters
are replaced. Nothing that is run comes from here, except a line that asks the shell for them.
"""

import contextlib
import itertools
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple
from urllib.parse import quote

from autotune import commands
from autotune.runtime.activate.hook import ALLOCATOR_VARIABLES

HIDDEN = "[redacted]"

# Names are matched in snake case. Behind these, any value is a secret.
_SURE_NAME = re.compile(
    r"(pass(word|wd|phrase)|secret|credentials?|webhook|cookie|dsn|_pwd|(^|_)pw|_pat|^token|bearer"
    r"|(^|db|ssh|sql|redis|smtp|proxy|user|admin)_?pass"
    r"|(api|access|secret|private|auth|bearer|refresh|license|account|encryption|hf|hub|huggingface"
    r"|wandb|comet|neptune|mlflow|tracking|openai|anthropic|kaggle|gh|github|gitlab|slack)"
    r"_?(key|token)"
    r"|(session|bot)_token)$"
)
# Behind these, such as `pad_token` and `sort_key`, only a value that looks generated is.
_HINT = "key|token|secret|pass|pw|pwd|pat|auth|bearer|credential|webhook|cookie|dsn|login|sig"
_LIKELY_NAME = re.compile(
    rf"(key|token|secret|password|(^|_)({_HINT}|relogin|signature|authorization))s?\d*(_|$)"
)
_TOKENIZERS = re.compile(r"(^|_)(PAD|[BES]OS|UNK|CLS|SEP|MASK|STOP|INSTANCE|PLACEHOLDER|USE|NO)_")
_NAME_OF_A_SETTING = re.compile(r"_(file|path|dir|name|mode|type|method)$")
_GENERATED = re.compile(
    r"(?=\S{12})(?![\d.]+$)\S*?([a-z\d]{24}|(?=[a-z\d]{12})[a-z]*\d+[a-z]|(\d[a-z]+\d\S*?){2}"
    r"|[\da-f]{8}(-[\da-f]{4}){3})\S*",
    re.IGNORECASE,
)
_KEY_LIKE = re.compile(r"(?<![A-Za-z\d])(?=[A-Za-z]*+\d++[A-Za-z]++\d)[A-Za-z\d]{16,}")
# A switch, a count, a variable, a placeholder, a tokenizer's token or a file.
_NO_SECRET = re.compile(
    r"(?i:true|false|none|null|yes|no|on|off|\d{0,3})|[${]\w+|(\$[{(A-Z]|\$\w+/|`|~/|\.\.?/).*"
    r"|[{<\[](.*[}>\]])?|(/[\w.-]+)+/?(?<![A-Za-z\d]{16})|[\w./-]+\.(json|ya?ml|txt|pem|key)",
    re.DOTALL,
)

_NAME = rf"(?<![\w./-])(?P<name>(?=[\w.-]{{0,80}}?(?i:{_HINT}))[\w.-]{{1,80}}+)"
_VALUE = r"""(?:(?P<mark>\\?["'])(?P<quoted>.*?)(?P=mark)|(?P<bare>[^\s"'`\\,;&|)}]{1,4096}))"""
# As in code, as between a table's columns, or as between words.
_JOINT = r"""\\?["']?(?::[-=]| ?[=:] ?)|[ \t]++(?:\.{2,}+|[|│┃])[ \t]++|[ \t]++(?!-)"""
_NAMED = re.compile(rf"{_NAME}(?=(?P<joint>{_JOINT}){_VALUE})")
_ASSIGNMENT = re.compile(r"([\w.+-]+)=(.*?)(?=,[\w.]+=|\Z)", re.DOTALL)
_YAML_BLOCK = re.compile(r": +[|>][-+\d]*\s*\n *+([^\r\n]*)")  # With its first line.
_LOGIN = re.compile(r"(?:-u|--user|--auth)=[\w@-]+:(?![$/])(.{4,})")
_SHAPES = {
    "PASSWORD": r"://[^\s/:@]{0,256}:([^\s/]{1,1024})@",
    "LOGIN": r"""(?i)(?:auth|credentials?)\W{0,4}\(["'][^"']{1,256}["'], ?["']([^"']{4,256})""",
    "MYSQL_PWD": r"\b(?:mysql|mariadb)\S{0,9}(?: [^\n;&|]{0,256}?)? -p(?!\W?\$)([^\s;&|]{4,256})",
    "URL_TOKEN": r"://([\w-]{20,256}):?@",
    "AUTH_TOKEN": r"(?i)authorization\W{1,5}(?:bearer|basic|token) +([\w.~+/=-]+)",
    "BEARER_TOKEN": r"Bearer +(?=[\w.-]{0,256}\d)([\w.~+/=-]{8,})",
    "PRIVATE_KEY": r"(-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=\\]*(?:-----END [A-Z ]*-----)?)",
    "WEBHOOK": r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)",
    "TOKEN": r"\b((?:hf|gh[pousr]|gsk)_[A-Za-z\d]{30,}|(?:github_pat_|wandb_v1_|glpat-|nvapi-|AIza"
    r"|xox[abprs]-|sk-(?=[\w-]{0,200}[A-Za-z\d]{20}))[\w-]{20,}|A[KS]IA[A-Z\d]{16}\b"
    r"|dapi[\da-f]{32}|eyJ[\w-]{8,2048}\.eyJ[\w-]+\.[\w-]+)",
}
# Shorter values are hidden only behind their names, since elsewhere that would shred the text.
_SHORTEST_SECRET = 4
LONG_VALUE = 8


class _Found(NamedTuple):
    start: int
    end: int
    name: str
    value: str
    quotes: tuple[str, str] = ("", "")  # In a command, those that are open at its start and end.


def redact(text: str, extra_env: Mapping[str, str] | None = None) -> str:
    """Hides the secrets in a message. `extra_env` is a job's own `env:`."""
    return log_redactor([], extra_env or {}, os.environ)(text)


def log_redactor(
    command: str | list[str],
    job_env: Mapping[str, str],
    base_env: Mapping[str, str],
    settings: str = "",
) -> Callable[[str], str]:
    """Returns a function that hides secrets in a trial's output, which may come a line at a time.

    The long values of `job_env` are hidden whatever their names, and so is all that looks generated
    in `settings`, the text of the job's settings files.
    """
    line = command if isinstance(command, str) else shlex.join(command)
    values = {found.value for found in _in_command(line, {})}
    values |= {*_in_variables(base_env), *_in_variables(job_env), *in_settings(settings)}
    doubtful = [v for name, v in job_env.items() if name not in ALLOCATOR_VARIABLES]
    doubtful += [v for name, v in base_env.items() if _may_be_secret(name, v)]
    doubtful += [part for value in (*values, *doubtful) for part in value.splitlines()]
    doubtful += _KEY_LIKE.findall(settings)
    values |= {value for value in doubtful if len(value) >= LONG_VALUE}
    keys = " ".join(filter(_KEY_LIKE.search, values))
    spellings = {
        form: ""
        for value in values
        for form in (
            value,
            repr(value)[1:-1],
            json.dumps(value)[1:-1],
            quote(value, "", errors="replace"),
        )
        if len(value) >= _SHORTEST_SECRET
    }
    return lambda text: _replace(
        text,
        [*_in_text(text), *_occurrences(text, spellings), *_pieces(text, keys)],
        lambda _: HIDDEN,
    )


def shown(line: str | None, job_env: Mapping[str, str]) -> str | None:
    """Hides the secrets in a command line, and leaves every other word as it is."""

    def hidden(found: _Found) -> str:
        first, last = found.quotes
        return HIDDEN if first == last else f"{first}{HIDDEN}{last}"

    return line and _replace(line, _in_command(line, job_env), hidden)


def pasteable(line: str, job_env: Mapping[str, str]) -> str:
    """Returns a line for a shell that sets `job_env` and runs the command.

    It asks the shell for each secret, and stops where one is not set.
    """
    taken = {**os.environ, **job_env}

    def variable(found: _Found) -> str:
        name = re.sub(r"^(?=\d)", "_", _snake_case(found.name).upper())
        name = found.name if taken.get(found.name) == found.value else name
        while taken.setdefault(name, found.value) != found.value:
            name += "_2"
        first, last = found.quotes
        return f"${{{name}:?}}" if first == last == '"' else f'{first}"${{{name}:?}}"{last}'

    command = _replace(line, _in_command(line, job_env), variable)
    assigned = " ".join(
        f'{name}="${{{name}:?}}"'
        if _in_variables({name: value}) or _may_be_secret(name, value)
        else f"{name}={shlex.quote(value)}"
        for name, value in job_env.items()
    )
    # Without `export`, they would reach only the first of several commands, and not its words.
    if assigned and set(command) & set("|&;$`\n("):
        joint = ";" if commands.BACKGROUND.search(command) else " &&"  # Or `&` would take it too.
        return f"export {assigned}{joint} {command}"
    return f"{assigned} {command}" if assigned else command


def is_in(text: str, by_name: bool) -> bool:
    """Whether the text holds a private key or a well-known token, or with `by_name` any secret."""
    shapes = (re.search(_SHAPES[name], text) for name in ("PRIVATE_KEY", "TOKEN"))
    return any(_in_text(text) if by_name else shapes)


def in_settings(text: str) -> set[str]:
    """The secrets in a settings file, or in a patch of one. There a value follows its own name."""
    text = _YAML_BLOCK.sub(r": '\1'", text)
    named = (match for match in _NAMED.finditer(text) if match["joint"].strip())
    found = {one for match in named for one in _readings(match) if _is_secret(match["name"], one)}
    return found | {one.value for one in _in_text(text)}


def _readings(named: re.Match[str]) -> Iterator[str]:
    """Yields a named value as it is written, and as a job reads its quotes and escapes."""
    yield named["quoted"] or named["bare"] or ""
    if named["mark"]:
        import yaml  # Every command imports this module, and few get here.

        rest = named.string[named.start("mark") : named.end("quoted") + 256]
        with contextlib.suppress(yaml.YAMLError):
            tokens = itertools.islice(yaml.scan(rest), 2)
            yield from (one.value for one in tokens if isinstance(one, yaml.ScalarToken))


def _snake_case(name: str) -> str:
    return "_".join(re.findall(r"[a-z\d]+", re.sub(r"([a-z])([A-Z])", r"\1_\2", name).lower()))


def _is_secret(name: str, value: str, is_its_value: bool = True) -> bool:
    """Whether `value` is a secret, by its name. Without `is_its_value`, it may only follow that."""
    is_variable = name.isupper() and name.endswith("_TOKEN") and not value.isdigit()
    name = "token" if is_variable and not _TOKENIZERS.search(name) else _snake_case(name)
    name = "password" if name == "pwd" and value[:1] != "/" else name  # $PWD is none.
    if _NO_SECRET.fullmatch(value) or _NAME_OF_A_SETTING.search(name):
        return False
    if is_its_value and _SURE_NAME.search(name) and not name.startswith(("use_", "no_")):
        return True
    return bool(_LIKELY_NAME.search(name) and _GENERATED.match(value[:256]))


def _may_be_secret(name: str, value: str) -> bool:
    """Whether a variable might hold a secret. Hiding too many of these changes no command."""
    is_odd = len(value) >= LONG_VALUE and re.search(r"\d", value) and not _is_plain(value)
    return bool(is_odd and _LIKELY_NAME.search(_snake_case(name))) and value[0] != "/"


def _in_text(text: str) -> Iterator[_Found]:
    for match in _NAMED.finditer(text):
        name, joint, part = match["name"], match["joint"], "quoted" if match["quoted"] else "bare"
        value = match[part] or ""
        # In prose, any word may follow `token` or `token:`.
        is_its_value = "=" in joint or name.startswith("--") or (joint.strip() and part == "quoted")
        is_its_value = is_its_value or (joint.strip() and not value.isalpha() and len(value) >= 8)
        if _is_secret(name, value, bool(is_its_value)):
            yield _Found(*match.span(part), name, value)
    for name, shape in _SHAPES.items():
        for match in re.finditer(shape, text):
            if not match[1].startswith(("$", "{")):
                yield _Found(*match.span(1), name, match[1])


def _in_word(before: str, word: str) -> Iterator[_Found]:
    """The secrets in one word of a command, which may hold any character."""
    is_option = before.startswith("-") and "=" not in before
    is_script = re.fullmatch(r"-[a-z]*c|eval", before) and " " in word
    if (match := _ASSIGNMENT.match(word)) and not is_script and _is_secret(match[1], match[2]):
        yield _Found(*match.span(2), match[1], match[2])
    elif (
        re.fullmatch(r"[\w.-]+", before)
        and word[:2] != "--"
        and (is_option or not match)
        and _is_secret(before, word, is_option)
    ):
        yield _Found(0, len(word), before, word)
    if login := _LOGIN.fullmatch(f"{before}={word}" if is_option and word[:1] != "-" else word):
        yield _Found(len(word) - len(login[1]), len(word), "PASSWORD", login[1])
    yield from _in_text(word)


def _in_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Each secret, and the variable that holds it."""
    found = {one.value: one.name for value in env.values() for one in _in_text(value)}
    return found | {value: name for name, value in env.items() if _is_secret(name, value)}


def _in_command(line: str, job_env: Mapping[str, str]) -> list[_Found]:
    words = list(commands.words(line))
    by_word, before = [], ""
    joined = {f"-p{value}" for value in re.findall(_SHAPES["MYSQL_PWD"], line)}
    for word in words:
        own = [_Found(2, len(word.text), "MYSQL_PWD", word.text[2:])] * (word.written in joined)
        by_word.append([*own, *_in_word(before, word.text)])
        is_list = by_word[-1] and before.endswith("s")  # As in `--api-keys A B`.
        before = before.lstrip("-") if is_list else word.text
    known = {one.value: one.name for secrets in by_word for one in reversed(secrets)}
    known |= _in_variables({**os.environ, **job_env})
    # A password such as `postgres` may be another word of the command by chance.
    known = {v: name for v, name in known.items() if len(v) >= LONG_VALUE and not _is_plain(v)}
    return [
        _Found(
            word.places[one.start][0],
            word.places[one.end - 1][1],
            known.get(one.value, one.name),
            one.value,
            (word.quotes[one.start], word.quotes[one.end - 1]),
        )
        for word, secrets in zip(words, by_word, strict=True)
        for one in (*secrets, *_occurrences(word.text, known))
    ]


def _is_plain(value: str) -> bool:
    return value.isdigit() or (value.isalpha() and not _GENERATED.match(value))


def _occurrences(text: str, names: Mapping[str, str]) -> Iterator[_Found]:
    """Finds the keys of `names` in `text`. A short one counts only as a word of its own."""
    for value in filter(text.__contains__, names):
        pattern = re.escape(value)
        pattern = pattern if len(value) >= LONG_VALUE else rf"(?<!\w){pattern}(?!\w)"
        yield from (_Found(*m.span(), names[value], value) for m in re.finditer(pattern, text))


def _pieces(text: str, keys: str) -> Iterator[_Found]:
    """Finds parts of `keys` in `text`, as a console leaves them when it wraps or cuts a line."""
    for match in re.finditer(rf"[A-Za-z\d]{{{LONG_VALUE},}}", text if keys else ""):
        if match[0] in keys and not (match[0].islower() and match[0].isalpha()):
            yield _Found(*match.span(), "", match[0])


def _replace(text: str, secrets: Iterable[_Found], stand_in: Callable[[_Found], str]) -> str:
    pieces, done = [], 0
    for found in sorted(secrets, key=lambda one: (one.start, -one.end)):
        if found.start >= done:
            pieces += [text[done : found.start], stand_in(found)]
        done = max(done, found.end)
    return "".join([*pieces, text[done:]])
