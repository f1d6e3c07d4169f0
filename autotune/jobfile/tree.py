"""YAML as a tree of text that remembers its lines.

YAML's own typing reads `off` as false and `1:30` as 90, and keeps the last of two equal keys.
Here every scalar stays text until the key that it belongs to says what it means.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from autotune.errors import BadInput
from autotune.files import read_text
from autotune.units import nearest

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 10_000  # With aliases expanded.

_LAYOUT = re.compile(r"(?:^|(?<=:))[ \t]+", re.MULTILINE)
_NULLS = {"", "~", "null", "Null", "NULL"}


@dataclass(frozen=True)
class Node:
    value: str | list[Node] | dict[str, Node] | None
    source: str
    line: int  # For the value of a key, the key's line.
    size: int = 1
    depth: int = 0

    @property
    def place(self) -> str:
        return f"{self.source}, line {self.line}"

    def error(self, cause: str) -> BadInput:
        return BadInput(f"{self.place}: {cause}")

    def plain(self) -> Any:
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return self.value

    def fields(self, known: Iterable[str], what: str) -> dict[str, Node]:
        """This mapping, with its keys spelt as in `known`. Letter case does not matter."""
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            example = f"`{next(iter(known), 'key')}: ...`"
            raise self.error(f"expected entries such as {example}, with a space after each colon.")
        spelling = {name.lower(): name for name in known}
        fields: dict[str, Node] = {}
        for key, node in self.value.items():
            name = spelling.get(key.strip().lower())
            if name is None:
                if key.partition(":")[0].lower() in spelling:
                    raise node.error(f"`{key[:80]}` needs a space after its colon.")
                names = [name for name in spelling.values() if name != "format"]
                hint = nearest(key, names) or f" Known: {', '.join(names) or 'none'}."
                raise node.error(f"unknown {what} `{key[:80]}`.{hint}")
            if name in fields:
                raise node.error(f"`{key}` is already set on line {fields[name].line}.")
            fields[name] = node
        return fields


def read(path: Path) -> Node:
    """Tabs and no-break spaces that stand where YAML wants spaces count as spaces."""
    text = read_text(path, MAX_BYTES).replace("\N{NO-BREAK SPACE}", " ")
    try:
        return parse(_LAYOUT.sub(lambda run: run[0].expandtabs(), text), str(path))
    except BadInput as error:
        if re.search(r"(?m)^ *\t", text) and re.search(r"(?m)^ +\S", text):
            raise BadInput(f"{error} The file indents with both tabs and spaces.") from None
        raise


def parse(text: str, source: str) -> Node:
    try:
        return _Builder(yaml.parse(text, Loader=yaml.BaseLoader), source).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        raise BadInput(f"{source}, line {line}: not valid YAML: {_explain(error)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BadInput(f"{source}, line {line}: holds a control character.") from None
    except (ValueError, OverflowError):
        raise BadInput(f"{source}: a `\\U` escape names no character.") from None


def _explain(error: yaml.MarkedYAMLError) -> str:
    problem = str(error.problem)
    if "'\\t'" in problem:
        return "it holds a tab. Use spaces."
    if "'`'" in problem:
        return "it holds a backquote. Remove the Markdown fence, or quote the value."
    if "expected <block end>" in problem or "mapping values are not allowed" in problem:
        return "check the indentation, and put quotes around a value with `: `, `{` or quotes."
    return f"{problem}."


class _Builder:
    def __init__(self, events: Iterator[yaml.Event], source: str) -> None:
        self._events = events
        self._source = source
        self._anchors: dict[str, Node] = {}
        self._values = 0

    def document(self) -> Node:
        nodes = (self._node(e, 0) for e in self._events if isinstance(e, yaml.NodeEvent))
        filled = (node for node in nodes if node.value is not None)
        first = next(filled, Node(None, self._source, 1))
        if second := next(filled, None):
            raise second.error("a second YAML document starts here. A file holds one.")
        return first

    def _node(self, event: Any, level: int) -> Node:
        here = Node(None, self._source, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise here.error(f"no anchor `&{event.anchor}` ends before this alias.")
            node = self._anchors[event.anchor]
            self._check_limits(here, node.size, level + node.depth)
            return node
        self._check_limits(here, 1, level)
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise here.error(f"YAML tags such as `{event.tag}` are not allowed.")
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event, here)
        else:
            node = self._collection(event, here, level)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _check_limits(self, here: Node, values: int, depth: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise here.error(f"more than {MAX_VALUES} values, counting those behind aliases.")
        if depth > MAX_DEPTH:
            raise here.error(f"nested more than {MAX_DEPTH} levels deep.")

    def _scalar(self, event: yaml.ScalarEvent, here: Node) -> Node:
        if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in event.value):
            raise here.error("holds an escape that is not a usable character.")
        is_null = not event.style and event.value in _NULLS
        return Node(None if is_null else event.value, here.source, here.line)

    def _collection(self, event: yaml.Event, here: Node, level: int) -> Node:
        items = []
        while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
            items.append(self._node(inner, level + 1))
        size = 1 + sum(item.size for item in items)
        depth = 1 + max((item.depth for item in items), default=0)
        value = _mapping(items) if isinstance(event, yaml.MappingStartEvent) else items
        return Node(value, here.source, here.line, size, depth)


def _mapping(items: list[Node]) -> dict[str, Node]:
    own: dict[str, Node] = {}
    for key, node in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key.value, str):
            raise key.error("a key must be text.")
        if key.value in own:
            raise key.error(f"`{key.value}` is already set on line {own[key.value].line}.")
        own[key.value] = Node(node.value, key.source, key.line, node.size, node.depth)
    if merge := own.pop("<<", None):
        for parent in merge.value if isinstance(merge.value, list) else [merge]:
            if not isinstance(parent.value, dict):
                raise merge.error("`<<` takes a mapping, or a list of them.")
            own = parent.value | own
    return own
