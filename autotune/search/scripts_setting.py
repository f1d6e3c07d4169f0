"""Reads the allocator setting that a job's scripts choose, where no run can show it."""

import re
from collections.abc import Iterator

from autotune import commands
from autotune.errors import BadInput
from autotune.jobfile import Job
from autotune.runtime.activate.hook import ALLOCATOR_VARIABLES

_GIVES_WAY = "PYTORCH_ALLOC_CONF"  # To the other two, which an export also has.
_IN_PYTHON = r"""(?m)^[^#\n]*environ(?:\[["']{0}["']\]\s*=(?!=)|\.setdefault\(\s*["']{0}["'],)"""
_LOOKS = r"""(?m)^[^#\n]*(?:(?:get|getenv|setdefault)\(\s*["']{0}["']|["']{0}["'] +(?:not +)?in )"""
_LITERAL = re.compile(r"""\s*["']([^"'\n]*)["']""")


def with_scripts_setting(job: Job) -> Job:
    """The job with its scripts' own choice under `env`, unless the user has given a setting.

    Raises BadInput if a script sets a variable whatever it is given.
    """
    own: dict[str, str] = {}
    for name, value, is_default in _assignments(job):
        if not is_default and name != _GIVES_WAY:
            raise BadInput(
                f"{job.path}: its command or a script sets {name}, which would override the "
                "result. Move that to `env`."
            )
        own |= {name: value} if value else {}
    is_given = any(name in (job.allocator_env or {}) for name in ALLOCATOR_VARIABLES)
    return job if is_given else job.model_copy(update={"env": own | dict(job.env)})


def _assignments(job: Job) -> Iterator[tuple[str, str, bool]]:
    """Each variable that is set, its value if that is written out, and whether it is a default."""
    scripts = commands.shell_scripts(job.command or "", job.folder)
    for name in ALLOCATOR_VARIABLES:
        for text in (job.command_line or "", *scripts.values()):
            yield from ((name, *found) for found in _in_shell(text, name))
        for path in (path for path in scripts if path.suffix == ".py"):
            yield from ((name, *one) for one in _in_python(path.read_text(errors="replace"), name))


def _in_shell(text: str, name: str) -> Iterator[tuple[str, bool]]:
    has_looked = False
    for words in commands.simple_commands(text):
        for word in (word.text for word in words):
            has_looked |= bool(re.search(rf"\$\{{?{name}", word))
            if found := re.search(rf"\$\{{{name}(?=:?=)|^{name}=(?:\$\{{{name})?", word):
                value = word[found.end() :].lstrip(":-=").removesuffix("}")
                yield "" if set(value) & set("$`") else value, has_looked
            elif word == name and words[0].text == "unset":
                yield "", has_looked


def _in_python(source: str, name: str) -> Iterator[tuple[str, bool]]:
    for found in re.finditer(_IN_PYTHON.format(name), source):
        so_far = source[: found.end()] + source[found.end() :].partition("\n")[0]
        literal = _LITERAL.match(source, found.end())
        yield literal[1] if literal else "", bool(re.search(_LOOKS.format(name), so_far))
