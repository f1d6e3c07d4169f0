"""Opens a trace file. Its content, never its name, says how it is packed and what it holds."""

import bz2
import codecs
import gzip
import itertools
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

from autotune.errors import BadInput
from autotune.files import encoding_of
from autotune.traces import snapshot
from autotune.traces.trace import Trace
from autotune.units import format_size

MAX_CSV_BYTES = 4 << 30  # Packed or unpacked.
MAX_SNAPSHOT_BYTES = 1 << 30

_CHUNK_BYTES = 1 << 20
_UNPACKERS: dict[bytes, Any] = {b"\xfd7zXZ\0": lzma.open, b"\x1f\x8b": gzip.open, b"BZh": bz2.open}
_UNREADABLE = {
    b"PK\3\4": "a zip archive, such as a spreadsheet or a checkpoint",
    b"\x28\xb5\x2f\xfd": "packed with zstd",
    b"PAR1": "a Parquet file",
}
_PICKLE_START = b"\x80"
_PROFILE_START = re.compile(rb'\s*[{\[].*?(?:"traceEvents"|"ph": ?"X")', re.DOTALL)


def load(
    path: str | os.PathLike[str], device: int | None = None, need_history: bool = True
) -> Trace:
    """Reads a CSV trace or a snapshot, plain or packed with xz, gzip or bzip2. Raises BadInput.

    `device` picks one GPU of a snapshot. The default is the one that was fullest.
    A snapshot without history can only be diagnosed, and is refused if `need_history`.
    """
    try:
        with Path(path).open("rb") as file:
            _check_size(os.fstat(file.fileno()).st_size, MAX_CSV_BYTES)
            trace = _read(Path(path), _unpacked(file), device)
    except BadInput as error:
        joint = ", " if str(error).startswith(("line ", "byte ")) else ": "
        raise BadInput(f"{path}{joint}{error}") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"the archive is damaged or cut short ({error})"
        raise BadInput(f"{path}: cannot read it: {cause}") from None
    if need_history and trace.events == 0:
        raise BadInput(f"{path}: the snapshot has no history to replay. {snapshot.HOW_TO_RECORD}")
    return trace


def _unpacked(file: BufferedReader) -> Iterator[bytes]:
    start = file.peek(8)
    unpack = next((opener for mark, opener in _UNPACKERS.items() if start.startswith(mark)), None)
    stream = unpack(file) if unpack else file
    return iter(lambda: stream.read(_CHUNK_BYTES), b"")


def _read(path: Path, chunks: Iterator[bytes], device: int | None) -> Trace:
    start = next(chunks, b"")
    chunks = itertools.chain([start], chunks)
    for mark, what in _UNREADABLE.items():
        if start.startswith(mark):
            raise BadInput(f"it is {what}. A trace is CSV or a snapshot, plain or xz, gzip, bzip2")
    if _PROFILE_START.match(start):
        raise BadInput(
            "it is a timeline from torch's profiler, which lacks the streams and segments that "
            "replay needs. Record a trace with `autotune record -- COMMAND`, or a snapshot: "
            + snapshot.HOW_TO_RECORD
        )
    if start.startswith(_PICKLE_START):
        return snapshot.read(path, b"".join(_limited(chunks, MAX_SNAPSHOT_BYTES)), device)
    if device is not None:
        raise BadInput("a CSV trace holds one device, so none can be chosen")
    text = codecs.iterdecode(_limited(chunks, MAX_CSV_BYTES), encoding_of(start), "replace")
    return Trace(path, (part.replace("\0", "?").encode() for part in text))


def _limited(chunks: Iterator[bytes], limit_bytes: int) -> Iterator[bytes]:
    total_bytes = 0
    for chunk in chunks:
        total_bytes += len(chunk)
        _check_size(total_bytes, limit_bytes)
        yield chunk


def _check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise BadInput(f"it passes the limit of {format_size(limit_bytes)}. Record fewer steps")
