"""Puts one value into the text of a settings file, and leaves comments and layout alone.

TOML Kit does that for TOML. For YAML and JSON, PyYAML tells where each value begins and ends, and
only those characters are replaced: a library that writes the whole file again would re-indent it.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

import tomlkit
import yaml

Steps = Sequence[str | int]  # Keys and list positions, from the outside in.

_ANCHOR_AND_TAG = re.compile(r"(?:[&!]\S*\s+)*")


class Loader(yaml.SafeLoader):
    """Reads keys as text and `1e-4` as a number, and ignores a framework's own tags."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        for key, _ in node.value:
            key.tag = key.tag if key.value == "<<" else self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)

    def construct_untagged(self, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        return self.construct_sequence(node, deep=True) if node.id == "sequence" else node.value


Loader.add_constructor(None, Loader.construct_untagged)
Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), list("-0123456789")
)


class _Places(Loader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        """Composes a node, and an alias as a single value in its own place."""
        if not self.check_event(yaml.AliasEvent):
            return super().compose_node(parent, index)
        alias = self.get_event()
        return yaml.ScalarNode("alias", alias.anchor, alias.start_mark, alias.end_mark)


def put(format: str, text: str, steps: Steps, value: Any) -> str:
    """The text with this value set, and missing mappings made. The caller checks the outcome."""
    if format == "TOML":
        table: Any = (document := tomlkit.parse(text))
        for step in steps[:-1]:
            table = table[step] if isinstance(step, int) else table.setdefault(step, {})
        table[steps[-1]] = value
        return tomlkit.dumps(document)
    is_json = format == "JSON"
    node: Any = yaml.compose(re.sub(r"\t|[^\x00-\x7e]", " ", text) if is_json else text, _Places)
    if node is None:
        return _with_lines(text, len(text), 0, steps, value)
    while steps and (child := _child(node, steps[0])):
        node, steps = child, steps[1:]
    if steps and (node.tag == "alias" or any(isinstance(step, int) for step in steps)):
        raise ValueError("The key lies behind an alias.")
    if isinstance(node, yaml.ScalarNode):
        end = node.end_mark.index
        start = _ANCHOR_AND_TAG.match(text, node.start_mark.index, end).end()  # type: ignore[union-attr]
        old = text[start:end]
        new = _flow(steps, value, is_json, old) + old[len(old.rstrip("\n")) :]
        return text[:start] + (" " if start == end else "") + new + text[end:]
    if not node.flow_style:
        return _with_lines(text, _end(node), node.value[0][0].start_mark.column, steps, value)
    entry = _flow(steps, value, is_json)[1:-1]
    if not node.value:
        return text[: node.end_mark.index - 1] + entry + text[node.end_mark.index - 1 :]
    key, last = node.value[-1]
    indent = text[key.start_mark.index - key.start_mark.column : key.start_mark.index]
    gap = " " if indent.strip() else f"\n{indent}"
    return f"{text[: last.end_mark.index]},{gap}{entry}{text[last.end_mark.index :]}"


def _child(node: Any, step: str | int) -> Any:
    """The node at a key or position. Of two equal keys it is the last, as for any reader."""
    if isinstance(node, yaml.SequenceNode):
        return node.value[step]
    entries = node.value if isinstance(node, yaml.MappingNode) else []
    return next((value for key, value in reversed(entries) if key.value == str(step)), None)


def _end(node: Any) -> int:
    """Where a block's last value ends. The block itself ends after the comments that follow."""
    while not isinstance(node, yaml.ScalarNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return int(node.end_mark.index)


def _with_lines(text: str, after: int, column: int, steps: Steps, value: Any) -> str:
    place = text.find("\n", max(after - 1, 0)) + 1 or len(text)
    keys = [f"{' ' * (column + 2 * depth)}{_scalar(step)}:" for depth, step in enumerate(steps)]
    start = text[:place] + ("" if text[:place][-1:] in ("", "\n") else "\n")
    return start + "\n".join(keys) + f" {_scalar(value)}\n" + text[place:]


def _flow(steps: Steps, value: Any, is_json: bool, old: str = "") -> str:
    written = json.dumps(value) if is_json else _scalar(value, old)
    for step in reversed(steps):
        written = f"{{{json.dumps(step) if is_json else _scalar(step)}: {written}}}"
    return written


def _scalar(value: Any, old: str = "") -> str:
    """Writes a YAML value, with the quotes or the capital letter that the old value had."""
    if not isinstance(value, str):
        written = yaml.safe_dump(value).partition("\n")[0]
        return written.title() if old in ("True", "False") and isinstance(value, bool) else written
    if old.startswith("'") and value.isprintable():
        return "'" + value.replace("'", "''") + "'"
    is_word = re.fullmatch(r"[A-Za-z_/][\w./-]*", value) and yaml.safe_load(value) == value
    return value if is_word and not old.startswith('"') else json.dumps(value, ensure_ascii=False)
