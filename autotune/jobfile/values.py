"""The kinds of value that a job file holds, each read from text."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema

from autotune.errors import BadInput
from autotune.units import parse_duration, parse_fraction, parse_size


@dataclass(frozen=True)
class Room:
    """Memory to keep free above a peak: a share of that peak, or a size."""

    share: float = 0.0
    size_bytes: int = 0

    def above(self, peak_bytes: int) -> int:
        return round(self.share * peak_bytes) + self.size_bytes


def from_text(parse: Callable[[str], Any]) -> BeforeValidator:
    def convert(value: Any) -> Any:
        if not isinstance(value, str):
            raise ValueError("expected one value, not a list or a mapping.")
        try:
            return parse(value)
        except BadInput as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(convert)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _whole_number(text: str) -> int:
    # `1.000` is one in some countries and a thousand in others.
    if not re.fullmatch(r"[+-]?[0-9][0-9_]{0,17}(\.0{1,2})?([eE]\+?[0-9])?", text.strip()):
        raise ValueError(f"expected a whole number such as 40, not `{text[:40]}`.")
    digits, _, power = text.replace("_", "").lower().partition("e")
    return int(digits.partition(".")[0]) * 10 ** int(power or 0)


def _card_size(text: str) -> int:
    size_bytes = parse_size(text)
    if size_bytes < 2**20 and not text.strip()[-1].isalpha():
        raise ValueError(f"`{text}` needs a unit, as in 40GiB.")
    return size_bytes


def _host_size(text: str) -> int:
    return 0 if text.strip().lower() in ("0", "off", "false") else _card_size(text)


def _share(text: str) -> float:
    share = parse_fraction(text)
    if "%" not in text and (share > 1 or text.strip() == "1"):
        raise ValueError(f"`{text}` could mean {share:g}% or {share:.0%}. Write the `%`.")
    return share


def _room(text: str) -> Room | None:
    if text.strip().lower() == "auto":
        return None
    room = Room(size_bytes=_host_size(text)) if text.strip()[-1:].isalpha() else Room(_share(text))
    if room.share < 0:
        raise ValueError("must not be negative.")
    return room


def _folder_name(text: str) -> str:
    name = text.strip()
    if name in ("", ".", "..") or "/" in name or not name.isprintable() or len(name.encode()) > 200:
        raise ValueError("must do as a folder's name: no `/`, and at most 200 bytes.")
    return name


def _tag_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w .:-]{0,199}", text) or text.startswith(("mlflow.", "autotune.")):
        raise ValueError(
            "a tag's name holds letters, digits, spaces and `_-.:`, and does not start with "
            "`mlflow.` or `autotune.`."
        )
    return text


SCALAR = {"type": ["string", "number", "boolean"]}
QUANTITY = WithJsonSchema({"type": ["string", "number"]})
COUNT = from_text(_whole_number)

Count = Annotated[int, COUNT]
Seed = Annotated[int, Field(ge=0, lt=2**32), COUNT]
Fraction = Annotated[float, Field(ge=0), from_text(_share), QUANTITY]
Size = Annotated[int, Field(gt=0), from_text(_card_size), QUANTITY]
HostSize = Annotated[int, from_text(_host_size), QUANTITY]
Headroom = Annotated[Room | None, from_text(_room), QUANTITY]
Seconds = Annotated[float, Field(gt=0), from_text(parse_duration), QUANTITY]
Word = Annotated[str, WithJsonSchema(SCALAR)]
Name = Annotated[str, from_text(_folder_name), WithJsonSchema(SCALAR)]
Tags = dict[
    Annotated[str, from_text(_tag_name)],
    Annotated[str, Field(max_length=5000), WithJsonSchema(SCALAR)],
]
Paths = Annotated[
    list[Annotated[Path, from_text(str.strip)]],
    BeforeValidator(as_list),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
]
