"""PyYAML's loader, with limits, without types, and with tabs allowed where spaces are."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from autotune.files import read_text

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 10_000  # With aliases expanded.

_NULLS = {"", "~", "null", "Null", "NULL"}
_HINTS = {
    "'`'": "it holds a backquote. Remove the Markdown fence, or quote the value.",
    "expected <block end>|mapping values are not allowed": (
        "check the indentation, and put quotes around a value with `: `, `{` or quotes."
    ),
}


class Key(str):
    line = 0


class Items(list[Any]):
    lines: list[int]


class _Refused(yaml.MarkedYAMLError):
    def __init__(self, cause: str, mark: Any) -> None:
        super().__init__(problem=cause, problem_mark=mark)


class _Loader(yaml.BaseLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._anchor_sizes: dict[str, int] = {}

    def peek(self, index: int = 0) -> str:
        """The scanner decides by this, but copies text as it stands: a tab in a value stays."""
        return super().peek(index).replace("\t", " ")

    def forward(self, length: int = 1) -> None:
        is_tab = super().peek() == "\t"
        super().forward(length)
        self.column += -self.column % 8 if is_tab else 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.peek_event(), self._values
        is_alias = isinstance(event, yaml.AliasEvent)
        if is_alias and event.anchor not in self._anchor_sizes:
            raise _Refused(f"no anchor `&{event.anchor}` ends before this alias.", event.start_mark)
        if getattr(event, "tag", None) not in (None, "!", "tag:yaml.org,2002:str"):
            raise _Refused(f"YAML tags such as `{event.tag}` are not allowed.", event.start_mark)
        self._values += self._anchor_sizes[event.anchor] if is_alias else 1
        if self._values > MAX_VALUES:
            cause = f"more than {MAX_VALUES} values, counting those behind aliases."
            raise _Refused(cause, event.start_mark)
        if self._depth > MAX_DEPTH:
            raise _Refused(f"nested more than {MAX_DEPTH} levels deep.", event.start_mark)
        if not is_alias:  # YAML lets an anchor be set again; PyYAML does not.
            self.anchors.pop(event.anchor, None)
            self._anchor_sizes.pop(event.anchor, None)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._anchor_sizes[event.anchor] = self._values - before
        return node

    def construct_scalar(self, node: Any) -> Any:
        if re.search("[\0\ud800-\udfff]", node.value):
            raise _Refused("holds an escape that is not a usable character.", node.start_mark)
        return None if not node.style and node.value in _NULLS else node.value

    def construct_sequence(self, node: Any, deep: bool = False) -> Items:
        items = Items(super().construct_sequence(node, deep))
        items.lines = [item.start_mark.line + 1 for item in node.value]
        return items

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        own: dict[Key, Any] = {}
        merged: dict[Key, Any] = {}
        for key_node, value_node in node.value:
            mark, text = key_node.start_mark, self.construct_object(key_node)
            if not isinstance(text, str):
                raise _Refused("a key must be text.", mark)
            key, value = Key(text), self.construct_object(value_node)
            key.line = mark.line + 1
            if key in own:
                line = next(earlier.line for earlier in own if earlier == key)
                raise _Refused(f"`{key}` is already set on line {line}.", mark)
            own[key] = value
            for parent in (value if isinstance(value, list) else [value]) if key == "<<" else []:
                if not isinstance(parent, dict):
                    raise _Refused("`<<` takes a mapping, or a list of them.", mark)
                merged = parent | merged
        return merged | {key: value for key, value in own.items() if key != "<<"}


def text_of(path: Path) -> str:
    """Web pages and word processors turn spaces into no-break spaces."""
    return read_text(path, MAX_BYTES).replace("\N{NO-BREAK SPACE}", " ")


def load(text: str) -> tuple[Any, int]:
    """The one document that is not empty, and its first line."""
    if found := yaml.reader.Reader.NON_PRINTABLE.search(text):
        mark = yaml.Mark("", 0, text.count("\n", 0, found.start()), 0, None, 0)
        raise _Refused("holds a control character.", mark)
    loader = _Loader(text)
    documents: list[tuple[Any, int]] = []
    try:
        while loader.check_node():
            node: Any = loader.get_node()
            if (data := loader.construct_document(node)) is None:
                continue
            if documents:
                cause = "a second YAML document starts here. A file holds one."
                raise _Refused(cause, node.start_mark)
            documents.append((data, node.start_mark.line + 1))
    except (ValueError, OverflowError):
        raise _Refused("a `\\U` escape names no character.", loader.get_mark()) from None
    return documents[0] if documents else (None, 1)


def explain(error: yaml.MarkedYAMLError, text: str) -> tuple[int, str]:
    """The line and the cause."""
    mark, problem = error.problem_mark or error.context_mark, str(error.problem)
    if not isinstance(error, _Refused):
        hints = (hint for pattern, hint in _HINTS.items() if re.search(pattern, problem))
        problem = f"not valid YAML: {next(hints, f'{problem}.')}"
        if re.search(r"(?m)^ *\t", text) and re.search(r"(?m)^ +\S", text):
            problem += " The file indents with both tabs and spaces."
    return (mark.line + 1 if mark else 1), problem
