"""Finds the last out-of-memory error in a log of any length, and cleans the lines around it."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from autotune.diagnosis import error_figures, job_facts, signs, tracebacks
from autotune.diagnosis.job_facts import JobFacts
from autotune.runtime.watch import cause

_BEFORE, _AFTER = 40_000, 8_000  # Characters: a deep traceback, and a list of many processes.
_WINDOWS = 8
_LONGEST_EPILOGUE = 50_000  # Characters that launchers and other ranks write after a crash.
# Launchers kill the ranks that hang after one has failed, which says nothing of the host's memory.
# Each row has a launcher's words for that, and for a first rank that was itself killed.
_CLEAN_UPS = (
    ("forcefully exiting via", "failed (exitcode: -9)"),  # torchrun
    ("Forcefully terminating all other processes", "terminated with code -9"),  # Lightning
)
# A wrapped line cuts some of these in two, but hardly all.
_ANCHORS = (
    "ried to allocate",
    "total capac",
    "by PyTorch",
    "iB live",
    "Device limit",
    "Currently alloc",
    "autotune, ",
    "MPS allocated",
)
_FATAL = tuple(words for sign in signs.TABLE.errors if sign.is_fatal for words in sign.words)
_BARE = tuple(words for sign in signs.TABLE.errors if not sign.is_fatal for words in sign.words)
_EVERY = _ANCHORS + _FATAL + _BARE
_LONGEST_ANCHOR = max(map(len, _EVERY))
# Torch's error and the watcher both suggest this setting, which does not show that it is on.
_EXPANDABLE = re.compile(
    r"expandable_segments:(?: memory mapping failed|True(?!`| to\b|.{0,80}(?:avoid|fragm)))", re.S
)
_NO_EXPANDABLE = "expandable_segments not supported"
_PLATFORMS = {
    cause.MPS: "mpsallocated:|mpsbackend",
    cause.XPU: "xpuoutofmemory|out_of_device_memory",
    cause.NPU: "npuoutofmemory",
    cause.ROCM: "hipoutofmemory|hiperror|pytorch_hip_alloc_conf",
    cause.WINDOWS: r'file"?[a-z]:\\|\\site-packages\\|"[a-z]:/',
}
_WINDOWS_PATH = re.compile(r"\b[A-Za-z]:\\|site-packages\\")

_COLOUR = re.compile(r"(?:\x1b|\\u001[bB]|\\x1b|␛|\ufffd)\[[0-9;?]*[A-Za-z]")
_PREFIX = re.compile(
    r"""[\s>|│"]+
    | \[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?  # A time.
    | (?P<writer>\[(?:rank|default|trainer)\ ?\d+\]:? | \[\d+,\d+\]<std\w+>:  # torchrun, mpirun
      | \([\w.:\ ]{1,60}pid=\d+[^)\n]{0,60}\) | \[pod/[^\]\n]{1,200}\]  # Ray, kubectl
      | \d{1,5}:(?=\s) | [\w.-]{1,60}\d\ +\|  # srun, compose
      | [a-z][\w.-]{0,60}(?:\d:(?=\s) | :(?=\ \[(?:rank|default))))  # pdsh
    | (?:ERROR|CRITICAL|WARNING)\ \d\d-\d\d\ [\d:]{8}\ (?:\[[\w./]+:\d+\]|[\w.]+:\d+\])  # vLLM
    | wandb:\ ERROR  # A sweep's agent
    | std(?:out|err)\ [FP]\  # containerd
    """,
    re.VERBOSE,
)


class Crash(NamedTuple):
    """What a log holds of one error."""

    message: error_figures.Message | None  # None unless the allocator's error has some figure.
    traceback: tracebacks.Traceback
    rank: int | None
    platform: str
    sign: signs.Sign | None  # The row of the table that has the error's wording.
    went_on: bool = False  # The log goes on in a way that suggests that the job caught the error.
    job: JobFacts = JobFacts()


def last_crash(pieces: Iterable[str]) -> Crash | None:
    """Finds the last error with figures, or a later one that ends a job, or else any at all."""
    with_figures: deque[str] = deque(maxlen=_WINDOWS)
    bare = fatal = ""
    is_expandable = lacks_expandable = False
    stated, stated_earlier, before_error = dict[str, str](), dict[str, str](), ""
    characters_since = 0  # Since the last figures.
    for text, start, end in _overlapping(pieces):
        figures_at, fatal_at, bare_at = (
            _end_of_last(anchors, text, start, end + _LONGEST_ANCHOR)
            for anchors in (_ANCHORS, _FATAL, _BARE)
        )
        characters_since = end - figures_at if figures_at else characters_since + end - start
        if figures_at:
            with_figures.append(_around(text, figures_at))
            fatal = ""
        if fatal_at >= max(figures_at, 1):
            fatal = _around(text, fatal_at)
        bare = _around(text, bare_at) if bare_at else bare
        if error_at := figures_at or (0 if with_figures else bare_at):
            stated_earlier, before_error = stated.copy(), text[:error_at]
        stated |= job_facts.stated_in(text[:end])
        if "expandable_segments" in text:
            setting = _EXPANDABLE.search(text, start)
            is_expandable |= setting is not None and setting.start() < end
            lacks_expandable |= _NO_EXPANDABLE in text
    is_notebook = any('"evalue"' in window for window in with_figures)  # Its other cells follow.
    went_on = characters_since > _LONGEST_EPILOGUE and not is_notebook
    crash = _choose(list(with_figures), fatal, bare, went_on)
    is_late = job_facts.is_under_way(before_error[-_BEFORE:])
    job = JobFacts(stated_earlier | job_facts.stated_in(before_error), is_late)
    crash = crash and crash._replace(job=job)
    if not (crash and crash.message and (at := crash.message.figures)):
        return crash
    if lacks_expandable:
        at = at._replace(expandable_segments=cause.ABSENT)
    elif is_expandable:
        at = at._replace(expandable_segments=at.expandable_segments or cause.ON)
    return crash._replace(message=crash.message._replace(figures=at))


def _choose(with_figures: list[str], fatal: str, bare: str, went_on: bool) -> Crash | None:
    """Chooses the error from the text around the last ones of each kind."""
    is_clean_up = any(kills in fatal and killed not in fatal for kills, killed in _CLEAN_UPS)
    if fatal and not (with_figures and is_clean_up):
        return _without_figures(fatal)
    crashes = [crash for window in [bare, *with_figures] for crash in _crashes(window)]
    if not crashes:
        return _without_figures(bare)
    crash = ([one for one in crashes if one.message and one.message.figures] or crashes)[-1]
    return crash._replace(went_on=crash.went_on or went_on)


def _end_of_last(anchors: tuple[str, ...], text: str, start: int, end: int) -> int:
    """Where the last of the anchors ends, or 0 if the text has none."""
    # Looking for one letter is many times faster, and rules most anchors out.
    possible = (anchor for anchor in anchors if all(letter in text for letter in anchor))
    found = ((text.rfind(anchor, start, end), anchor) for anchor in possible)
    return max((at + len(anchor) for at, anchor in found if at >= 0), default=0)


def _around(text: str, at: int) -> str:
    return text[max(at - _BEFORE, 0) : at + _AFTER]


def _overlapping(pieces: Iterable[str]) -> Iterator[tuple[str, int, int]]:
    """Yields text, with the bounds of the part that is new and has all its surroundings."""
    text, start = "\n", 0  # Some anchors are a whole line.
    for piece in pieces:
        text += piece
        end = max(len(text) - _AFTER, start)
        yield text, start, end
        text, start = text[max(end - _BEFORE, 0) :], min(end, _BEFORE)
    yield text + "\n", start, len(text) + 1


def _crashes(window: str) -> Iterator[Crash]:
    """Yields each writer's last and fullest error with figures."""
    for writer, lines in _by_writer(window).items():
        text = error_figures.squeeze("".join(lines))
        platform = _platform(text)
        if found := error_figures.read_all(text, platform):
            fullest = min(reversed(found), key=lambda one: (not one.figures, not one.request_share))
            traceback = tracebacks.last(lines, _EVERY)
            # An error that a handler printed has no frames. A traceback after it is another's.
            later = text.rpartition("triedtoallocate")[2]
            went_on = not traceback.stack and error_figures.squeeze(tracebacks.HEADER) in later
            yield Crash(fullest, traceback, _rank(writer), platform, None, went_on)


def _without_figures(window: str) -> Crash | None:
    """Reads an error by its wording, with the traceback of the last writer who has one."""
    if not (sign := signs.of_error(window)):
        return None
    writers = _by_writer(window)
    words = sign.words if sign.is_fatal else _EVERY  # The job caught any other error before it.
    found = {writer: tracebacks.last(lines, words) for writer, lines in writers.items()}
    writer = max(reversed(found), key=lambda writer: bool(found[writer].stack))
    platform = _platform(error_figures.squeeze(window))
    return Crash(None, found[writer], _rank(writer), platform, sign)


def _rank(writer: str) -> int | None:
    rank = re.search(r"\[rank ?(\d{1,6})\]", writer)
    return int(rank[1]) if rank else None


def _platform(squeezed: str) -> str:
    shown = (name for name, pattern in _PLATFORMS.items() if re.search(pattern, squeezed))
    return next(shown, cause.CUDA)


def _by_writer(window: str) -> dict[str, list[str]]:
    """Lines without decoration, by the rank that wrote them, since ranks write in between."""
    lines = defaultdict(list)
    writer = ""
    plain = _COLOUR.sub("", window).replace("\0", "")
    plain = re.sub(r'\\"|""', '"', plain)  # As JSON and CSV write a quote.
    unescaped = (  # A log in JSON spells its line breaks as a Windows path spells `torch\nn`.
        line if _WINDOWS_PATH.search(line) else line.replace("\\n", "\n")
        for line in tracebacks.unwrapped(plain.splitlines())
    )
    for line in "\n".join(unescaped).split("\n"):
        if bar := job_facts.PROGRESS_BAR.search(line):
            before, after = line[: bar.start()], line[bar.end() :]
            line = before + after if any(anchor in before for anchor in _ANCHORS) else after
        named, at = "", 0
        while prefix := _PREFIX.match(line, at):
            named, at = named + (prefix["writer"] or ""), prefix.end()
        writer = named or writer  # A wrapped line has no prefix of its own.
        lines[writer].append(line[at:].rstrip(" │|"))
    return {
        writer: list(tracebacks.without_consequences(filter(None, own), _EVERY))
        for writer, own in lines.items()
    }
