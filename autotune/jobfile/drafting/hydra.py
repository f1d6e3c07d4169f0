"""Composes a Hydra script's settings as Hydra 1.3 does, and keeps the file that each came from."""

import ast
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.jobfile.drafting import stated_settings
from autotune.jobfile.drafting.stated_settings import Setting, Unsure
from autotune.jobfile.settings.settings_file import SettingsFile

_HEADER = re.compile(r"\A\ufeff?(?:\s*#.*\n)*?\s*#\s*@package\s+(\S+)")
_SHORT = {"cn": "config_name", "cp": "config_path"}
_DEEPEST = 16


def compose(script: Path, source: str, options: list[Setting]) -> list[Setting]:
    """The settings in the files of a script with `@hydra.main`. A later one wins."""
    given = _arguments(script, source)
    for option in options:
        if option.written.startswith("-"):
            given[_SHORT.get(option.key, option.key)] = ast.Constant(option.value)
        if option.key in ("config_dir", "cd") or option.written.startswith("~"):
            raise Unsure(f"Hydra's `{option.written}` is not followed.")
    folder, name = (
        getattr(given.get(key, ast.Constant(usual)), "value", None)
        for key, usual in (("config_path", "."), ("config_name", None))
    )
    if not (isinstance(folder, str) and isinstance(name, str)):
        raise Unsure(f"{script.name} does not spell out Hydra's `config_path` and `config_name`.")
    root = script.parent / folder
    groups = [o for o in options if o.key and (root / o.written.lstrip("+").split("@")[0]).is_dir()]
    composer = _Composer(root, {o.written.lstrip("+"): _choice(o.value) for o in groups})
    added = [{o.written[1:]: _choice(o.value)} for o in groups if o.written.startswith("+")]
    for _ in range(2):  # A later file may override an earlier choice.
        composer.missing = []
        found = list(composer.load(name, "", added=added))
    if composer.missing:
        raise Unsure(f"Hydra's `{composer.missing[0]}` is no file in {folder}.")
    return found


class _Composer:
    def __init__(self, root: Path, chosen: dict[str, Any]) -> None:
        self._root, self._chosen = root, chosen
        self._overrides: dict[str, Any] = {}
        self.missing: list[str] = []

    def load(
        self, name: str, package: str, is_placed: bool = False, depth: int = 0, added: Any = ()
    ) -> Iterator[Setting]:
        """Yields the settings of a file and its `defaults`. `is_placed` overrules its header."""
        if not (path := self._path(name)).is_file() or depth > _DEEPEST:
            self.missing.append(name)
            return
        file, group = SettingsFile.read(path), posixpath.dirname(name)
        if (header := _HEADER.match(file.text)) and not is_placed:
            package = _package("", header[1].replace("_group_", group))
        entries = file.data.get("defaults") or []
        itself = [] if "_self_" in entries else ["_self_"]
        for entry in [*entries, *itself, *added]:
            if entry == "_self_":
                own = stated_settings.in_file(file, -1, f"{package}." if package else "")
                yield from (one for one in own if not one.written.startswith("defaults."))
                continue
            for child, below, place in self._children(entry, group):
                yield from self.load(
                    child, _package(package, place or below), bool(place), depth + 1
                )

    def _children(self, entry: Any, group: str) -> Iterator[tuple[str, str, str]]:
        """For one entry of a `defaults` list: each file, its usual package, and the one given."""
        head, option = next(iter(entry.items())) if isinstance(entry, dict) else (str(entry), "")
        *keywords, head = head.split()
        target, at, place = head.partition("@")
        whole = posixpath.normpath(posixpath.join("/", group, target)).lstrip("/")
        if whole.split("/")[0] == "hydra":
            return
        if not isinstance(entry, dict):
            yield whole, posixpath.dirname(target), place
        elif "override" in keywords:
            self._overrides[whole + at + place] = option
        else:
            option = (self._overrides | self._chosen).get(whole + at + place, option)
            for one in option if isinstance(option, list) else filter(None, [option]):
                if "optional" not in keywords or self._path(f"{whole}/{one}").is_file():
                    yield f"{whole}/{one}", target, place

    def _path(self, name: str) -> Path:
        return self._root / f"{name.removesuffix('.yaml')}.yaml"


def _package(parent: str, own: str) -> str:
    parts = f"{parent}.{own}".replace("/", ".").rpartition("_global_")[2].split(".")
    return ".".join(part for part in parts if part not in ("", "_here_"))


def _choice(text: str) -> list[str]:
    return [] if text == "null" else text.strip("[]").split(",") if text[:1] == "[" else [text]


def _arguments(script: Path, source: str) -> dict[str, ast.expr]:
    try:
        calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
        (call,) = (one for one in calls if ast.unparse(one.func) == "hydra.main")
    except (SyntaxError, ValueError):
        raise Unsure(f"{script.name} has no single `hydra.main` that can be read.") from None
    given = dict(zip(("config_path", "config_name"), call.args, strict=False))
    return given | {one.arg: one.value for one in call.keywords if one.arg}
