"""Search spaces: for each backend, the values that each knob may take."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, create_model

from autotune import configs
from autotune.errors import BadInput, check_format
from autotune.jobfile import knob_values
from autotune.jobfile.document import Document, Keys
from autotune.jobfile.knob_values import UNSET, config_text
from autotune.units import nearest

FORMAT = 1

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
        return configs.parse(config_text(self.backend, chosen), self.torch_version)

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
        kept = (b for b in self.branches if not configs.parse(config_text(b.backend, {})).bundled)
        return replace(self, branches=tuple(kept))


def bundled_spaces() -> dict[str, Path]:
    folder = Path(str(resources.files("autotune") / "search_spaces"))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def locate(path: str | Path, folder: Path) -> Path:
    return folder / os.path.expanduser(path)  # noqa: PTH111 (never raises)


def load(given: Document, folder: Path) -> Space:
    """The space that a job file's `space:` names or holds. Paths are relative to `folder`."""
    if not isinstance(given.data, str):
        return Space("inline", _branches(given))
    bundled = bundled_spaces()
    name = given.data.strip()
    if name.lower() in bundled:
        return Space(name.lower(), _branches(Document.read(bundled[name.lower()])), bundled=True)
    if not os.path.isfile(path := locate(name, folder)):  # noqa: PTH113 (never raises)
        raise given.error(
            f"the space `{name}` is not a file, nor one of {', '.join(bundled)}."
            + nearest(name, list(bundled))
        )
    return Space(name, _branches(Document.read(path)))


def check_version(document: Document, what: str) -> None:
    """Comes first, since a newer format may have keys that this release would refuse."""
    for key in document.data if isinstance(document.data, dict) else ():
        if key.strip().lower() == "format":
            check_format(document.data[key], FORMAT, f"{document.at(key).place}: this {what}")


class _Entries(Keys):
    @classmethod
    def prepare(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given  # A backend without knobs is searched at its defaults.


class _Backends(_Entries):
    noun: ClassVar[str] = "backend"
    layout_hint: ClassVar[str] = (
        " Knobs sit under their backend, as in `vmm: {page_size: [2MiB, 16MiB]}`."
    )


@functools.cache
def _model() -> type[Keys]:
    grids: dict[str, Any] = {}
    as_grids = BeforeValidator(
        lambda given: given if isinstance(given, list) and given else [given]
    )
    for backend in configs.BACKENDS:
        # cudaMallocAsync accepts torch's options, but they change nothing in it.
        names = [] if backend == "cudaMallocAsync" else configs.option_names(backend)
        knobs: dict[str, Any] = {name: (knob_values.of(backend, name), ()) for name in names}
        grid: Any = create_model(backend, __base__=_Entries, **knobs)
        grid.noun = f"{backend} knob"
        grids[backend] = (Annotated[list[grid], as_grids], [])
    return create_model("Backends", __base__=_Backends, **grids, format=(Any, None))


def _branches(document: Document) -> tuple[Branch, ...]:
    check_version(document, "search space")
    backends = document.check(_model().model_validate)
    branches = tuple(
        _branch(backend, grid, document.at(backend, index))
        for backend in _in_file_order(backends, document)
        if backend != "format"
        for index, grid in enumerate(getattr(backends, backend))
    )
    if not branches:
        raise document.error(f"a space needs at least one backend: {', '.join(configs.BACKENDS)}.")
    return branches


def _in_file_order(model: Keys, document: Document) -> list[str]:
    spelling = {name.lower(): name for name in model.model_fields_set}
    return [spelling[key.strip().lower()] for key in document.data or ()]


def _branch(backend: str, grid: Keys, document: Document) -> Branch:
    knobs = {knob: getattr(grid, knob) for knob in _in_file_order(grid, document)}
    branch = Branch(backend, knobs, {knob: document.at(knob).place for knob in knobs})
    if not any(map(branch.config, branch.points(10_000))):
        try:
            branch.parse(next(branch.points()))
        except BadInput as error:
            raise document.error(f"no combination of these values is valid: {error}") from None
    return branch


def _fault(backend: str, knob: str, value: str, torch_version: str | None) -> str | None:
    try:
        configs.parse(config_text(backend, {knob: value}), torch_version)
    except BadInput as error:
        return str(error)
    return None
