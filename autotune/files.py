"""Reads text as people save it, and writes files that are never seen half done."""

import json
import os
import re
import uuid
from pathlib import Path

from autotune.errors import BadInput
from autotune.units import format_size

_JUDGED_CHARACTERS = 1 << 20


def write_atomic(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    """Replaces `path` in one step. On a failure, such as a full disk, the old file stays."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.touch(mode)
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


def replaceable(path: Path, pattern: str, what: str) -> Path:
    """The file behind a user's `path`, if it is missing, empty or starts as `pattern` says."""
    target = path.resolve()
    if target.is_file():
        with target.open(errors="replace") as file:
            start = file.read(_JUDGED_CHARACTERS).strip()
        if not start or re.match(pattern, start):
            return target
    if path.exists():
        raise BadInput(f"{path} holds more than {what}, and is left as it is. Name a new file.")
    return target


encoding_of = json.detect_encoding  # UTF-8, 16 or 32, by the rule of the JSON and YAML standards.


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
