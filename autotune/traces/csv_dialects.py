"""Reads a CSV trace in any dialect that people or their programs save.

The C++ library reads only the plain dialect that we write, as `allocator/src/traces/parser.hpp`
describes it. Any other line is read with Python's `csv`, and handed on in that dialect.
"""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator

from autotune.errors import BadInput
from autotune.native.traces import Rows
from autotune.runtime.probe.trace_rows import HEADER

_LONGEST_LINE = 64 << 10
_MOST_TITLE_LINES = 50
_SEPARATORS = ",;\t|"
_WANTED = "header `op,id,bytes,stream,step_us`"
# The positions in HEADER of the numbers that each `op` has.
_BLOCK = (1, 2, 3)
_NUMBERS = {"a": _BLOCK, "d": [1], "f": [1], "s": [4], "e": [], "m": [], "g": _BLOCK, "l": _BLOCK}
_EXPONENT = re.compile(r"([0-9])(?:[.,]|(?=[eE]))([0-9]*)[eE]\+?([0-9]{1,9})")
_GROUPED = re.compile(r"[0-9]+|[0-9]{1,3}([,. '_\xa0\u202f\u2019])[0-9]{3}(\1[0-9]{3})*")


def read(pieces: Iterable[str]) -> Rows:
    """Parses a trace from pieces of its text. Raises BadInput with the line at fault."""
    rows, dialect = Rows(), None
    for text in _whole_lines(pieces):
        while text and not dialect and rows.lines < _MOST_TITLE_LINES:
            line, _, text = text.partition("\n")
            with _at_next_line(rows):
                dialect = _Dialect.of_header(line)
            rows.feed("\n")
        if not dialect and text:
            break
        if dialect and (rest := rows.feed(text, dialect.width) if dialect.is_plain else text):
            dialect.rewrite(rest, rows)
    if not dialect:
        neither = "line 1: this is neither a torch memory snapshot nor a CSV trace with the"
        raise BadInput(f"{neither} {_WANTED}" if rows.lines else "the file is empty")
    rows.finish()
    return rows


class _Dialect:
    """A file's separator and the order of its columns."""

    def __init__(self, separator: str, names: list[str]) -> None:
        for number, name in enumerate(HEADER):
            if names.count(name) > 1:
                raise BadInput(f"the header has the column `{name}` twice")
            if number < 4 and name not in names:
                raise BadInput(f"the header has no column `{name}`")
        self._separator, self.width = separator, len(names)
        self._positions = [names.index(name) if name in names else len(names) for name in HEADER]
        self.is_plain = separator == "," and tuple(names) == HEADER[: len(names)]

    @classmethod
    def of_header(cls, line: str) -> "_Dialect | None":
        """None for a line above the header, such as a title or Excel's `sep=;`."""
        for separator in _SEPARATORS:
            reader = csv.reader([_short(line), ""], delimiter=separator, skipinitialspace=True)
            names = [re.sub("[ -]", "_", cell.strip().lower()) for cell in next(reader)]
            if len(names) > 1 and "op" in names and reader.line_num == 1:  # Its quotes are closed.
                return cls(separator, names)
            if len(names) > 2 and names[0] == "a":
                raise BadInput(f"the {_WANTED} must come first")
        return None

    def rewrite(self, text: str, rows: Rows) -> None:
        """Feeds `rows` these whole lines, each as a plain one."""
        lines = ("" if line[:1] == "#" else _short(line) for line in text.split("\n"))
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True)
        plain = io.StringIO()
        writer = csv.writer(plain, lineterminator="\n")
        with _at_next_line(rows):
            try:
                for number in range(1, text.count("\n") + 1):
                    cells = next(reader)
                    if reader.line_num > number:
                        raise csv.Error
                    writer.writerow(self._plain_cells(cells))
            except csv.Error:
                raise BadInput("a quote is not closed") from None
            finally:  # The lines before a mistake may hold an earlier one.
                unread = rows.feed(plain.getvalue())
                assert not unread

    def _plain_cells(self, cells: list[str]) -> list[str]:
        if "".join(cells[self.width :]).strip():
            raise BadInput(
                "the row has more cells than the header. Quote a cell that holds "
                + _shown(self._separator)
            )
        cells += [""] * (self.width + 1 - len(cells))
        written = cells[self._positions[0]].strip()
        if (op := written.lower()) not in _NUMBERS:
            if "".join(cells).strip():
                raise BadInput(f"`op` is {_shown(written)}, not one of {', '.join(_NUMBERS)}")
            return []
        plain = [op, "", "", "", "", cells[self._positions[5]]]
        for column in _NUMBERS[op]:
            cell = cells[self._positions[column]].strip()
            bare = cell.removesuffix(".0")  # As pandas writes a column with gaps.
            is_bare = not cell or (bare.isascii() and bare.isdigit() and len(bare) < 20)
            plain[column] = bare if is_bare else self._number(cell, HEADER[column])
        return plain

    def _number(self, cell: str, column: str) -> str:
        """Takes 4096.0 and 1,048,576, but no number that has two readings or has lost digits."""

        def refusal(cause: str) -> BadInput:
            return BadInput(f"`{column}` is {_shown(cell)}, {cause}")

        whole, fraction = cell, ""
        decimal = re.fullmatch(r"(.*)([.,])([0-9]*)", cell)
        if re.fullmatch(r"[0-9][^eE]*[eE].*[0-9]", cell):
            if not (match := _EXPONENT.fullmatch(cell)) or (shift := int(match[3])) > len(match[2]):
                raise refusal("which may have lost digits: write it out in full")
            whole, fraction = match[1] + match[2][:shift], match[2][shift:]
        elif decimal and decimal[2] not in decimal[1] + self._separator:
            whole, fraction = decimal[1], decimal[3]
            if len(fraction) == 3 and 0 < len(whole) <= 3 and whole[0] != "0":
                raise refusal("which could be thousands or a decimal: write digits alone")
        digits = re.sub("[^0-9]", "", whole).lstrip("0")[:21] or "0"
        if not _GROUPED.fullmatch(whole) or int(digits) >> 64:
            raise refusal("not a number from 0 to 2^64")
        if column != "step_us" and fraction.strip("0"):
            raise refusal("not a whole number")
        return f"{digits}.{fraction}0000" if column == "step_us" else digits


def _whole_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Cuts the text at line ends, which become `\\n`. An overlong line is cut, to be refused."""
    newlines, rest = io.IncrementalNewlineDecoder(None, translate=True), ""
    for piece in itertools.chain(pieces, [None]):
        text = rest + newlines.decode(piece or "", final=piece is None).replace("\0", "?")
        lines, end, rest = text.rpartition("\n")
        if rest and (piece is None or len(rest) > _LONGEST_LINE):
            lines, end, rest = text, "\n", ""
        yield lines + end


@contextlib.contextmanager
def _at_next_line(rows: Rows) -> Iterator[None]:
    """Says of an error that it lies in the line after those that `rows` has read."""
    try:
        yield
    except BadInput as error:
        if str(error).startswith("line "):
            raise
        raise BadInput(f"line {rows.lines + 1}: {error}") from None


def _short(line: str) -> str:
    if len(line) > _LONGEST_LINE:
        raise BadInput("longer than the limit of 64 KiB. Is this a trace?")
    return line


def _shown(cell: str) -> str:
    """The start of a cell in backticks, safe to print."""
    start = re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", cell[:40])
    return f"`{start}...`" if len(cell) > 40 else f"`{start}`"
