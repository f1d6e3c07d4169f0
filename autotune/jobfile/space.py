"""Search spaces: for each backend, the values that each knob may take."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

from autotune import configs
from autotune.errors import BadInput, check_format
from autotune.jobfile import tree
from autotune.jobfile.tree import Node
from autotune.units import nearest, parse_fraction, parse_size

FORMAT = 1
UNSET = "default"  # As a value, leaves the knob out of the configuration.
MAX_RANGE_VALUES = 1000

_LAYOUT = "Knobs sit under their backend, as in `vmm: {page_size: [2MiB, 16MiB]}`."

Point = tuple[int, ...]  # One index into each knob's values.


@dataclass(frozen=True)
class Branch:
    """A grid of configurations of one backend."""

    backend: str
    knobs: dict[str, tuple[str, ...]]
    places: dict[str, str]
    torch_version: str | None = None

    @property
    def size(self) -> int:
        return math.prod(len(values) for values in self.knobs.values())

    def points(self, limit: int | None = None) -> Iterator[Point]:
        grid = itertools.product(*(range(len(values)) for values in self.knobs.values()))
        return itertools.islice(grid, limit)

    def parse(self, point: Point) -> configs.Config:
        chosen = {
            knob: values[i] for (knob, values), i in zip(self.knobs.items(), point, strict=True)
        }
        return configs.parse(_text(self.backend, chosen), self.torch_version)

    def config(self, point: Point) -> configs.Config | None:
        """None where the values at this point do not go together."""
        try:
            return self.parse(point)
        except BadInput:
            return None

    def first(self, count: int) -> list[str]:
        """The valid configurations among the first `count` points."""
        return [config.text for config in map(self.config, self.points(count)) if config]


@dataclass(frozen=True)
class Space:
    name: str
    branches: tuple[Branch, ...]
    bundled: bool = False

    @property
    def size(self) -> int:
        return sum(branch.size for branch in self.branches)

    def for_torch(self, version: str | None) -> Space:
        """A bundled space loses the options that this torch lacks. A user's is refused."""
        branches = []
        for branch in self.branches:
            knobs = {}
            for knob, values in branch.knobs.items():
                faults = {value: _fault(branch.backend, knob, value, version) for value in values}
                if not self.bundled and (fault := next(filter(None, faults.values()), None)):
                    raise BadInput(f"{branch.places[knob]}: {fault}")
                knobs[knob] = tuple(v for v in values if not faults[v]) or (UNSET,)
            branches.append(replace(branch, knobs=knobs, torch_version=version))
        return replace(self, branches=tuple(branches))

    def torch_only(self) -> Space:
        kept = (b for b in self.branches if not configs.parse(_text(b.backend, {})).bundled)
        return replace(self, branches=tuple(kept))


def bundled_spaces() -> dict[str, Path]:
    folder = Path(str(resources.files("autotune") / "search_spaces"))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load(node: Node, folder: Path) -> Space:
    """The space that a job file's `space:` names or holds. Paths are relative to `folder`."""
    if not isinstance(node.value, str):
        return Space("inline", _branches(node))
    bundled = bundled_spaces()
    name = node.value.strip()
    if name.lower() in bundled:
        return Space(name.lower(), _branches(tree.read(bundled[name.lower()])), bundled=True)
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (never raises)
    if not path.is_file():
        raise node.error(
            f"the space `{name}` is not a file, nor one of {', '.join(bundled)}."
            + nearest(name, list(bundled))
        )
    return Space(name, _branches(tree.read(path)))


def _branches(root: Node) -> tuple[Branch, ...]:
    try:
        fields = root.fields((*configs.BACKENDS, "format"), "backend")
    except BadInput as error:
        raise BadInput(f"{error} {_LAYOUT}") from None
    if version := fields.pop("format", None):
        check_version(version, "search space")
    if not fields:
        raise root.error(f"a space needs at least one backend: {', '.join(configs.BACKENDS)}.")
    return tuple(
        _branch(backend, grid)
        for backend, node in fields.items()
        for grid in (node.value if isinstance(node.value, list) and node.value else [node])
    )


def check_version(node: Node, what: str) -> None:
    check_format(node.plain(), FORMAT, f"{node.place}: this {what}")


def _branch(backend: str, grid: Node) -> Branch:
    # cudaMallocAsync accepts torch's options, but they change nothing in it.
    names = [] if backend == "cudaMallocAsync" else configs.option_names(backend)
    fields = grid.fields(names, f"{backend} knob")
    knobs = {knob: _values(backend, knob, node) for knob, node in fields.items()}
    branch = Branch(backend, knobs, {knob: node.place for knob, node in fields.items()})
    if not any(map(branch.config, branch.points(10_000))):
        try:
            branch.parse(next(branch.points()))
        except BadInput as error:
            raise grid.error(f"no combination of these values is valid: {error}") from None
    return branch


def _values(backend: str, knob: str, node: Node) -> tuple[str, ...]:
    """The knob's values, spelt as in a canonical configuration, without repeats."""
    if isinstance(node.value, dict):
        items = [replace(node, value=text) for text in _range(knob, node)]
    else:
        items = node.value if isinstance(node.value, list) else [node]
    if not items:
        raise node.error(f"`{knob}` has no values.")
    values = []
    for item in items:
        text = UNSET if item.value is None and item is not node else item.value
        if not isinstance(text, str):
            raise item.error(f"`{knob}` takes a value, a list of values, or {{min, max}}.")
        if text.lower() == UNSET:
            values.append(UNSET)
            continue
        if text.lower() == "false" and knob in _knobs_of_type("size_or_off"):
            text = "off"  # What a YAML library makes of `off` when it loads and saves a file.
        try:
            options = configs.parse(_text(backend, {knob: text})).options
        except BadInput as error:
            raise item.error(str(error)) from None
        if set(options) - {knob, "backend"}:
            raise item.error(f"`{text}` sets more than `{knob}`.")
        values.append(options.get(knob, text))
    return tuple(dict.fromkeys(values))


def _range(knob: str, node: Node) -> list[str]:
    """Sizes and counts double from `min` to `max`, and fractions take five even steps."""
    fields = node.fields(("min", "max", "step"), "range key")
    if not {"min", "max"} <= set(fields):
        raise node.error(f"the range of `{knob}` needs both `min` and `max`.")
    is_fraction = knob in _knobs_of_type("fraction") | {
        "garbage_collection_threshold",
        "per_process_memory_fraction",
    }
    ends: dict[str, float] = {}
    for key, end in fields.items():
        try:
            ends[key] = (parse_fraction if is_fraction else parse_size)(str(end.plain()))
        except BadInput as error:
            raise end.error(f"`{key}` of `{knob}`: {error}") from None
        if knob.endswith("_mb") and str(end.value)[-1].isalpha():  # Torch counts these in MiB.
            ends[key], rest = divmod(ends[key], 2**20)
            if rest:
                raise end.error(f"`{key}` of `{knob}` must be a whole number of MiB.")
    low, high = ends["min"], ends["max"]
    if low > high:
        raise node.error(f"`min` of `{knob}` is above its `max`.")
    step = ends.get("step", (high - low) / 4 or 1 if is_fraction else None)
    if step is None:
        values = [low, *((low or 1) * 2**power for power in range(64))]
    elif step <= 0 or (high - low) / step > MAX_RANGE_VALUES:
        raise node.error(f"this `step` gives `{knob}` more than {MAX_RANGE_VALUES} values.")
    else:
        values = [low + step * i for i in range(int((high - low) / step) + 1)]
    return [f"{v:.6g}" if is_fraction else str(v) for v in (*values, high) if v <= high]


def _knobs_of_type(kind: str) -> set[str]:
    return {knob["name"] for knob in configs.knobs() if knob["type"] == kind}


def _fault(backend: str, knob: str, value: str, torch_version: str | None) -> str | None:
    try:
        configs.parse(_text(backend, {knob: value}), torch_version)
    except BadInput as error:
        return str(error)
    return None


def _text(backend: str, chosen: dict[str, str]) -> str:
    options = (f"{knob}:{value}" for knob, value in chosen.items() if value != UNSET)
    return ",".join((f"backend:{backend}", *options))
