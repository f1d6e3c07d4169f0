"""Finds the last out-of-memory error in a log of any length, and cleans the lines around it."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from autotune.diagnosis import messages
from autotune.runtime.frames import Frame

_BEFORE, _AFTER = 40_000, 8_000  # Characters: a deep traceback, and a list of many processes.
_WINDOWS = 8
# A wrapped line cuts some of these in two, but hardly all.
_ANCHORS = (
    "ried to allocate",
    "total capac",
    "by PyTorch",
    "iB live",
    "Device limit",
    "Currently alloc",
    "autotune, ",
)
_BARE_ANCHORS = (
    "ut of memory",
    "OutOfMemory",
    "ALLOC_FAILED",
    "t allocate memory",
    "oom-kill",
    "oom_kill",
    "Allocation on device",
    "not enough memory",
)

_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b|␛|\ufffd)\[[0-9;?]*[A-Za-z]")
_PREFIX = re.compile(
    r"""(?:[\s>|│]
    | \[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?  # A time.
    | (?P<who>\[(?:rank|default|trainer)\ ?\d+\]:? | \[\d+,\d+\]<std\w+>:  # torchrun, mpirun
      | \([\w.:\ ]{1,60}pid=\d+[^)\n]{0,60}\) | \[pod/[^\]\n]{1,200}\]  # Ray, kubectl
      | \d{1,5}:(?=\s) | [a-z][\w.-]{0,60}\d:(?=\s) | [\w.-]{1,60}\d\ +\|)  # srun, pdsh, compose
    | (?:ERROR|CRITICAL|WARNING)\ \d\d-\d\d\ [\d:]{8}\ (?:\[[\w./]+:\d+\]|[\w.]+:\d+\])  # vLLM
    | std(?:out|err)\ [FP]\  # containerd
    )*""",
    re.VERBOSE,
)
_PROGRESS_BAR = re.compile(r"\d%\|[^|\n]*\| *\d+/\d+ \[[^\]\n]{0,200}\]")
_FRAME = re.compile(
    r'File "([^"\n]{1,500}\.py)", line (\d{1,7}), in ([\w<>.]{1,80})'
    r"|^([^\s\"]{1,500}\.py):(\d{1,7}) in ([\w<>.]{1,80})"  # As the library Rich prints them.
)


class Crash(NamedTuple):
    message: messages.Message | None  # None if the log only says that memory ran out.
    stack: list[Frame]  # Innermost first.
    rank: int | None
    text: str  # The cleaned lines, squeezed. It may hold secrets: never show it.


def last_crash(pieces: Iterable[str]) -> Crash | None:
    """A job may have caught earlier errors. One with figures goes before any without."""
    with_figures: deque[str] = deque(maxlen=_WINDOWS)
    bare = ""
    for text, start, end in _overlapping(pieces):
        for anchors in (_ANCHORS, _BARE_ANCHORS):
            at = max(text.rfind(anchor, start, end) for anchor in anchors)
            if at >= 0 and anchors is _ANCHORS:
                with_figures.append(text[max(at - _BEFORE, 0) : at + _AFTER])
            elif at >= 0:
                bare = text[max(at - _BEFORE, 0) : at + _AFTER]
    crashes = [crash for window in [bare, *with_figures] for crash in _crashes(window)]
    whole = [crash for crash in crashes if crash.message and crash.message.figures]
    if crashes:
        return (whole or crashes)[-1]
    lines = [line for lines in _by_writer(bare).values() for line in lines]
    return Crash(None, _stack(lines), None, messages.squeeze("".join(lines))) if bare else None


def _overlapping(pieces: Iterable[str]) -> Iterator[tuple[str, int, int]]:
    """Text, and the part of it that is new and has all its surroundings."""
    text, start = "", 0
    for piece in pieces:
        text += piece
        end = max(len(text) - _AFTER, start)
        yield text, start, end + max(map(len, _ANCHORS + _BARE_ANCHORS))
        text, start = text[max(end - _BEFORE, 0) :], min(end, _BEFORE)
    yield text, start, len(text)


def _crashes(window: str) -> Iterator[Crash]:
    for writer, lines in _by_writer(window).items():
        text = messages.squeeze("".join(lines))
        found = messages.read_all(text)
        if found:
            fullest = min(reversed(found), key=lambda message: len(message.lacks))
            rank = re.fullmatch(r"\[rank ?(\d{1,6})\]:?", writer)
            yield Crash(fullest, _stack(lines), int(rank[1]) if rank else None, text)


def _by_writer(window: str) -> dict[str, list[str]]:
    """Lines without decoration, by the rank that wrote them, since ranks write in between."""
    lines = defaultdict(list)
    writer = ""
    plain = _COLOUR.sub("", window).replace("\\n", "\n").replace('\\"', '"')  # Logs in JSON.
    for line in plain.splitlines():
        if bar := _PROGRESS_BAR.search(line):
            before, after = line[: bar.start()], line[bar.end() :]
            line = before + after if any(anchor in before for anchor in _ANCHORS) else after
        prefix = _PREFIX.match(line)
        assert prefix is not None
        writer = prefix["who"] or writer  # A wrapped line has no prefix of its own.
        lines[writer].append(line[prefix.end() :].rstrip(" │|"))
    return lines


def _stack(lines: list[str]) -> list[Frame]:
    """That of the last traceback which ends in an error about memory."""
    stack: list[Frame] = []
    frames: list[Frame] = []
    for line in lines:
        if "Traceback (most recent call last)" in line:
            frames = []
        elif match := _FRAME.search(line):
            file, number, name = filter(None, match.groups())
            frames.append(Frame(file, int(number), name))
        elif frames and any(anchor in line for anchor in _ANCHORS + _BARE_ANCHORS):
            stack, frames = frames, []
    return stack[::-1]
