"""Writes changes to settings files as a patch for `git apply` and `patch -p1`."""

import difflib
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from autotune.jobfile.settings.settings_file import SettingsFile

Pairs = Sequence[tuple[SettingsFile, SettingsFile]]  # Each file before and after.


def safe_contexts(pairs: Pairs) -> Iterator[int]:
    """The numbers of context lines with which each hunk fits one place only, the usual one first.

    Once lines have been added above it, a hunk goes to the nearest place that it fits.
    """
    files = [(_lines(before), _lines(after)) for before, after in pairs]
    for context in (3, 2, 1, *(4 << n for n in range(20))):
        hunks = (
            (old, old[group[0][1] : group[-1][2]])
            for old, new in files
            for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(context)
        )
        if all(
            sum(old[n : n + len(its)] == its for n in range(len(old))) < 2 for old, its in hunks
        ):
            yield context


def render(pairs: Pairs, root: Path, context: int) -> str:
    """The patch, with paths that start from `root`.

    It has no `diff --git` lines: in a repository's subfolder, git would skip those in silence.
    """
    lines: list[str] = []
    for before, after in pairs:
        names = [_name(f"{side}/{before.path.relative_to(root)}") for side in "ab"]
        lines += difflib.unified_diff(_lines(before), _lines(after), names[0], names[1], n=context)
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )


def _lines(file: SettingsFile) -> list[str]:
    return io.StringIO(file.text, newline="\n").readlines()


def _name(path: str) -> str:
    """Writes a path for both programs, which read C's quotes and else end a name at a tab."""
    quoted = json.dumps(path, ensure_ascii=False)
    if quoted[1:-1] != path:
        return quoted
    return f"{path}\t" if " " in path else path
