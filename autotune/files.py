"""Reads text as people save it, and writes files that are never seen half done."""

from __future__ import annotations

import codecs
import os
import uuid
from pathlib import Path

from autotune.errors import BadInput
from autotune.units import format_size

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def write_atomic(path: Path, content: str | bytes) -> None:
    """Replaces `path` in one step. On a failure, such as a full disk, the old file stays."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)  # The reader has never heard of the partial file.
        raise
    finally:
        partial.unlink(missing_ok=True)


def encoding_of(start: bytes) -> str:
    """The encoding that a file's first bytes announce. UTF-8 if they announce none."""
    return next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), "utf-8-sig")


def read_text(path: Path, limit_bytes: int) -> str:
    """The file's text with `\\n` line ends, whatever its byte-order mark and line ends."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(limit_bytes + 1)
    except OSError as error:
        raise BadInput(f"{path}: cannot read it: {error.strerror}.") from error
    if len(content) > limit_bytes:
        raise BadInput(f"{path}: larger than the limit of {format_size(limit_bytes)}.")
    try:
        text = content.decode(encoding_of(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error
    if "\0" in text:
        raise BadInput(f"{path}: not UTF-8 text: it holds NUL bytes. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
