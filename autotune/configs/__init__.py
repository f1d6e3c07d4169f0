"""Parses allocator configurations, such as `backend:vmm,page_size:16MiB`, into one spelling."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from autotune.configs import torch_options
from autotune.errors import BadInput
from autotune.native import library
from autotune.native.tables import backends, knobs
from autotune.units import nearest

DEFAULT = "backend:native"
EXPANDABLE = "backend:native,expandable_segments:True"
ON_DEMAND = "recompute:on_demand"
MAX_CHARACTERS = 4096

_TORCH_BACKENDS = ("native", "cudaMallocAsync")
BACKENDS = (*_TORCH_BACKENDS, *(backend["name"] for backend in backends()))
_REPLAYABLE = ("native", *(each["name"] for each in backends() if each["replayable"]))
FRACTION = "per_process_memory_fraction"
_SHARE = r"\s*:\s*(\d*\.?\d+(?:[eE]-?\d+)?)"
_TORCH_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


@dataclass(frozen=True)
class Config:
    """An allocator setting, made by `parse`. Two spellings of one setting give equal objects."""

    text: str

    def __str__(self) -> str:
        return self.text

    @property
    def backend(self) -> str:
        return _split(self.text)["backend"]

    @property
    def options(self) -> dict[str, str]:
        """What differs from the backend's defaults."""
        return {key: value for key, value in _split(self.text).items() if key != "backend"}

    @property
    def bundled(self) -> bool:
        return self.backend not in _TORCH_BACKENDS

    @property
    def replayable(self) -> bool:
        return self.backend in _REPLAYABLE

    @property
    def spill_bytes(self) -> int:
        return library.parse_size(self.options.get("spill", "0"))

    @property
    def on_demand(self) -> bool:
        return ON_DEMAND in self.text

    @property
    def assumption(self) -> str | None:
        """What this setting assumes of the job, beyond what torch's allocator does."""
        assumed = [
            f"`{knob['name']}` assumes that {knob['assumption']}."
            for knob in knobs()
            if knob["assumption"] and knob["name"] in self.options
        ]
        return " ".join(assumed) or None


def parse(text: str, torch_version: str | None = None) -> Config:
    """Checks `text`, against the options of `torch_version` if given. Raises BadInput."""
    if len(text) > MAX_CHARACTERS:
        raise BadInput(f"a configuration has at most {MAX_CHARACTERS} characters, not {len(text)}")
    text = " ".join(text.split())
    if not text.isprintable():
        raise BadInput(f"configuration {text!a} holds a character that cannot be printed")
    try:
        options = _split(text)
        backend = _backend(options.pop("backend", "native"))
        _check_names(backend, options)
        if backend in _TORCH_BACKENDS:
            return Config(_join(backend, torch_options.normalize(options, torch_version)))
        return Config(library.normalize_config(_join(backend, options)))
    except BadInput as error:
        raise BadInput(f"configuration `{text}`: {error}") from None


def option_names(backend: str) -> list[str]:
    if backend in _TORCH_BACKENDS:
        return list(torch_options.OPTIONS)
    return [knob["name"] for knob in knobs() if backend in knob["backends"]]


def environment(config: Config, fallback: Config | None = None) -> dict[str, str]:
    """The variables that select `config`. Torch gets `fallback` where our hook is missing.

    Torch's two variables never merge and releases differ in which they read, so both are set.
    Torch aborts on reading a `backend` key once our allocator has replaced its own. So `native`
    goes unsaid, and only a native configuration serves as a fallback.
    """
    text = config.text
    if config.bundled:
        text = fallback.text if fallback and fallback.backend == "native" else DEFAULT
    variables = dict.fromkeys(_TORCH_VARIABLES, text.removeprefix(DEFAULT).lstrip(","))
    return variables | ({"AUTOTUNE_ALLOC_CONF": config.text} if config.bundled else {})


def spelt_out(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables with torch's default in words, since `${NAME:-...}` replaces an empty one."""
    empty = (name for name in _TORCH_VARIABLES if variables.get(name) == "")
    return {**variables, **dict.fromkeys(empty, "expandable_segments:False")}


def for_torch(variables: Mapping[str, str]) -> str:
    """The text that torch reads from these variables. The older name comes first."""
    return next((variables[name] for name in _TORCH_VARIABLES if name in variables), "")


def fraction_in(variables: Mapping[str, str]) -> float:
    """The share of any card that a memory fraction or the knob `reserve` leaves to the job."""
    caps = re.findall(FRACTION + _SHARE, for_torch(variables))
    reserves = re.findall("reserve" + _SHARE, variables.get("AUTOTUNE_ALLOC_CONF", ""))
    return min([1, *map(float, caps), *(round(1 - float(one), 6) for one in reserves)])


def with_cap(export: dict[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """An export with the memory fraction of `env`, which may be all that protects a shared card."""
    if (share := fraction_in(env)) == 1:
        return export
    others = re.sub(f",?{FRACTION}{_SHARE}", "", for_torch(export))
    return export | dict.fromkeys(_TORCH_VARIABLES, f"{others},{FRACTION}:{share}".lstrip(","))


def _split(text: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for item in re.findall(r"(?:\[[^\]]*\]?|[^,\[])+", text):  # Commas in brackets stay.
        if not item.strip():
            continue
        key, colon, value = (part.strip() for part in item.partition(":"))
        if not (key and colon and value):
            raise BadInput(f"`{item.strip()}` is not of the form key:value")
        if key.lower() in options:
            raise BadInput(f"`{key}` is given twice")
        options[key.lower()] = value
    return options


def _join(backend: str, options: dict[str, str]) -> str:
    return ",".join(f"{key}:{value}" for key, value in ({"backend": backend} | options).items())


def _backend(name: str) -> str:
    for backend in BACKENDS:
        if backend.lower() == name.lower():
            return backend
    hint = nearest(name, BACKENDS) or f" The backends are {', '.join(BACKENDS)}."
    raise BadInput(f"unknown backend `{name}`.{hint}")


def _check_names(backend: str, options: dict[str, str]) -> None:
    known = option_names(backend)
    for key in options:
        if key in known:
            continue
        owners = [other for other in BACKENDS if key in option_names(other)]
        hint = nearest(key, known)
        if owners:
            hint = f" It belongs to `backend:{owners[0]}`.{hint}"
        raise BadInput(f"backend {backend} has no option `{key}`.{hint}")
