"""Reads the frames of a traceback, as Python, Rich, pytest and notebooks print them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from autotune.runtime.frames import Frame

HEADER = "Traceback (most recent call last)"

_NAME = r"(?:[\w<>]{1,80}\.){0,6}(?P<name>[\w<>]{1,80})"
_FILE = r"(?P<file>[^\s\"\[]{1,500}\.py|<ipython-input[\w-]{0,40}>)"
_LINE = r"(?P<line>\d{1,7})"
_LINK = r"(?:\]\(\S*\))?"  # A path that is copied from a notebook becomes a Markdown link.
_FRAMES = [
    re.compile(pattern)
    for pattern in (
        rf"File [\"“](?P<file>[^\"\n]{{1,500}}\.py)[\"”](?:, line {_LINE})?(?:, in {_NAME})?",
        rf"^{_FILE}\", line {_LINE}, in {_NAME}",  # A paste that begins within the path.
        rf"^(?:File )?\[?{_FILE}:{_LINE}{_LINK}[,:]? in {_NAME}",  # Rich, pytest, IPython 8.
        rf"^\[?{_FILE}{_LINK},? in {_NAME}",  # Earlier IPython.
        rf"^(?P<file>Cell) In ?\[\d+\], line {_LINE}",
    )
]
_CUT_FRAME = re.compile(r'File "(?!.*", line \d+, in \S)')
_MARKED = re.compile(r"(?:-+>|❱) *(\d{1,7})[ │]*(.*)")  # The line that ran, among its neighbours.
_INLINE_CODE = re.compile(r"[,:]? +(\S.*)")  # A shortened paste has it beside its frame.
_NUMBERED = re.compile(r"\d+(?: |$)")
_EXCEPTION = re.compile(r"[\w.]{0,200}(?:Error|Exception|Interrupt)(?::|$)")
_NAMED = re.compile(r"[\w.]{1,60}Error:")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_FEWEST_CUT = 3  # Lines. A shortened frame may be the longest line by chance.
_LONGEST_CODE = 300
_LINES_OF_AN_ERROR = 4  # Within which it says that memory ran out, if it was wrapped.


class Traceback(NamedTuple):
    stack: list[Frame]  # Innermost first.
    code: list[str]  # The line that each frame ran. It may hold secrets: never show it.


def unwrapped(lines: list[str]) -> list[str]:
    """Joins the lines that a terminal has cut at its width, if a frame's line shows such a cut."""
    width = max(map(len, lines), default=0)
    full = [line for line in lines if len(line) == width]
    if len(full) < _FEWEST_CUT or not any(map(_CUT_FRAME.search, full)):
        return lines
    return "".join(line if len(line) == width else f"{line}\n" for line in lines).splitlines()


def without_consequences(lines: Iterable[str], error_words: Sequence[str]) -> Iterator[str]:
    """Leaves out the exceptions that were raised while an error with those words was handled."""
    has_failed = is_chained = is_consequence = False
    for line in lines:
        if line.startswith(_CHAINED):
            is_chained, is_consequence = True, has_failed
        elif HEADER in line:
            has_failed, is_consequence = has_failed and is_chained, is_consequence and is_chained
            is_chained = False
        elif any(words in line for words in error_words):
            has_failed = True
        if not is_consequence:
            yield line


def last(lines: Sequence[str], error_words: Sequence[str]) -> Traceback:
    """The last traceback that ends in any of the words, or else the frames that follow them."""
    found, frames = Traceback([], []), Traceback([], [])
    follows_error = False
    for at, line in enumerate(lines):
        if HEADER in line:
            frames, follows_error = Traceback([], []), False
        elif match := next(filter(None, (pattern.search(line) for pattern in _FRAMES)), None):
            parts = match.groupdict()
            name = parts.get("name", "<module>") or ""  # A notebook's cell is a module.
            frames.stack.append(Frame(parts["file"], int(parts.get("line") or 0), name))
            inline = _INLINE_CODE.match(line, match.end())
            frames.code.append(inline[1][:_LONGEST_CODE] if inline and "=" in inline[1] else "")
        elif marked := frames.stack and _MARKED.match(line):
            frames.stack[-1] = frames.stack[-1]._replace(line=int(marked[1]))
            frames.code[-1] = marked[2][:_LONGEST_CODE]
        elif any(words in line for words in error_words):
            found = frames if frames.stack else found
            frames, follows_error = Traceback([], []), True
        elif _EXCEPTION.match(line):
            error = " ".join(lines[at : at + _LINES_OF_AN_ERROR])
            if not any(words in error for words in error_words):  # The frames are another error's.
                frames = Traceback([], [])
        elif frames.stack and not frames.code[-1] and not _NUMBERED.match(line):
            frames.code[-1] = line[:_LONGEST_CODE]
    if follows_error and not found.stack:
        found = frames
    return Traceback(found.stack[::-1], found.code[::-1] or _lone_code(lines, error_words))


def _lone_code(lines: Sequence[str], error_words: Sequence[str]) -> list[str]:
    """The text on both sides of the last error, where a short paste has the line that failed."""
    found, before = [], ""
    for line, after in zip(lines, [*lines[1:], ""], strict=False):
        if any(words in line for words in error_words) and (error := _NAMED.search(line)):
            found = [line[: error.start()].strip() or before, after]
        before = line if line.strip("^~") else before
    return [text[:_LONGEST_CODE] for text in found]
