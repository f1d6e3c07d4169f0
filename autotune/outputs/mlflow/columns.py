"""The params and metrics of a child run, made so that MLflow's table and plots compare them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from autotune import configs
from autotune.configs import Config
from autotune.configs.torch_options import LARGE_SEGMENT_MB
from autotune.outputs import settings
from autotune.units import parse_size

_NOT_APPLICABLE = "n/a"
_MIB = 2**20


class Columns:
    def __init__(self, searched_knobs: Iterable[str]) -> None:
        """Every run gets each of these knobs, or MLflow would plot it as the largest value."""
        self._blank = dict.fromkeys(searched_knobs, _NOT_APPLICABLE)

    def params(self, config: str, parameters: Mapping[str, object]) -> dict[str, str]:
        parsed = Config(config)
        knobs = self._blank | settings.knobs_of(config)
        if parsed.backend == "native":
            unset = {name for name, value in knobs.items() if value == _NOT_APPLICABLE}
            knobs |= dict.fromkeys(unset & set(configs.option_names("native")), "default")
            grows = str("expandable_segments" in parsed.options)
            knobs["expandable"] = knobs["expandable_segments"] = grows
        params = {"config": config, "backend": parsed.backend, **knobs, **_sortable(knobs)}
        return _first_axes(config) | params | job_params(parameters)

    def in_turn(self, parameters: Mapping[str, object]) -> dict[str, str]:
        """For a run that several settings shared."""
        blank = dict.fromkeys(self.params(configs.DEFAULT, {}), _NOT_APPLICABLE)
        return blank | {"allocator": "in turn"} | job_params(parameters)


def _first_axes(config: str) -> dict[str, str]:
    """MLflow's parallel coordinates start with the first three params in the alphabet. These two
    and `backend` keep `config` off the plot, which cuts it short and then mislabels it."""
    family, knobs = settings.family(config), settings.knobs_of(config)
    page = knobs.get("page_size", _NOT_APPLICABLE)
    if family == "expandable":
        page = f"{knobs.get('large_segment_size_mb', LARGE_SEGMENT_MB)}MiB"
    page_mib = _sortable({"page_size": page})["page_size_mib"]
    return {"allocator": family, "allocator_page_mib": page_mib}


def job_params(parameters: Mapping[str, object]) -> dict[str, str]:
    return {f"job.{name}": str(value) or "(none)" for name, value in parameters.items()}


def _sortable(knobs: Mapping[str, str]) -> dict[str, str]:
    """Each size again as a number. It is padded, since MLflow's table sorts params as text."""
    numbers = {}
    for knob in configs.knobs():
        if knob["type"].startswith("size") and (value := knobs.get(knob["name"])):
            is_small = knob["default"] != "off" and 0 < parse_size(knob["default"]) < _MIB
            unit, unit_bytes, width = ("bytes", 1, 10) if is_small else ("mib", _MIB, 4)
            if value[0].isdigit():
                whole, point, part = f"{parse_size(value) / unit_bytes:.12g}".partition(".")
                value = whole.zfill(width) + point + part
            numbers[f"{knob['name']}_{unit}"] = value
    return numbers


def metrics(figures: Mapping[str, object]) -> dict[str, float]:
    """The numbers among `figures` that are known, and the same in the units that people plot."""
    known = {key: float(v) for key, v in figures.items() if type(v) in (int, float)}  # type: ignore[arg-type]
    # A size of 0 was not seen, but for a spill, where it is the good news.
    known = {k: v for k, v in known.items() if v or not k.endswith("_bytes") or "spill" in k}
    known.pop("efficiency", None)  # MLflow would round 0.9996 to 1.
    known.pop("started_at", None)
    derived = {}
    if reserved := known.get("peak_reserved_bytes"):
        derived["peak_reserved_gib"] = round(reserved / 2**30, 3)
        if requested := known.get("peak_requested_bytes"):
            held = reserved + known.get("peak_spilled_bytes", 0)
            derived["efficiency_percent"] = round(100 * requested / held, 3)
    if needed := known.get("needed_bytes"):
        derived["needed_gib"] = round(needed / 2**30, 3)
    if seconds := known.get("step_seconds"):
        derived["steps_per_second"] = 1 / seconds
    return derived | known
