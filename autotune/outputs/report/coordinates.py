"""Parallel coordinates over all replays.

Optuna's own plot leaves out every trial that lacks one of the parameters, which here is all of
them: each backend has its own knobs. The axes lie flat, so that their names fit a narrow page.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.text import Text

from autotune.configs import Config
from autotune.errors import BadInput
from autotune.model.result import Screened, SearchResult
from autotune.outputs import settings
from autotune.outputs.report.charts import waste_percent
from autotune.outputs.report.drawing import Chart, new_axes
from autotune.units import parse_size

Axis = tuple[str, np.ndarray, dict[str, float]]  # Its name, each replay's place, and its ticks.

_MAX_TICKS = 12
_BOX = {"facecolor": "white", "edgecolor": "none", "pad": 0.8, "alpha": 0.85}
_TICK: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": 8.5, "bbox": _BOX}


def parallel(result: SearchResult, fitting: Sequence[Screened]) -> Chart | None:
    replays = sorted(fitting, key=waste_percent, reverse=True)  # The best are drawn on top.
    lines = _knob_axes(replays)
    if not lines:
        return None
    waste = _share_axis("memory wasted", [waste_percent(one) for one in replays])
    lines.append(waste)
    if any(one.predicted_slowdown for one in replays):
        lines.append(_share_axis("slowdown", [100 * (r.predicted_slowdown or 0) for r in replays]))
    axes = new_axes("", "", height_inches=0.8 + 0.46 * len(lines))
    axes.set(xlim=(-0.07, 1.07), ylim=(len(lines) - 0.6, -0.4), xticks=[])
    axes.set_yticks(range(len(lines)), [name for name, _, _ in lines])
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    places = np.array([values for _, values, _ in lines]).T
    paths = [[(x, y) for y, x in enumerate(row)] for row in places]
    colours = colormaps["viridis"](0.9 * waste[1])
    axes.add_collection(LineCollection(paths, colors=colours, alpha=0.3, linewidths=0.8))
    axes.plot([], color=colormaps["viridis"](0.0), label="Wastes little")
    axes.plot([], color=colormaps["viridis"](0.9), label="Wastes much")
    for one, path in zip(replays, paths, strict=True):
        if result.best and one.config == result.best.config:
            axes.plot(*np.array(path).T, color="#d55e00", linewidth=2.5, label="Winner")
    crowded: list[Text] = []
    for y, (_, _, ticks) in enumerate(lines):
        texts = [axes.text(x, y, tick, **_TICK) for tick, x in ticks.items()]
        crowded += [text for n, text in enumerate(texts) if n % -(-len(texts) // 5)]

    def narrowing() -> None:
        names = [name.replace("_", "_\n", len(name) > 10) for name, _, _ in lines]
        axes.set_yticks(range(len(lines)), names, fontsize=8)
        for text in crowded:
            text.remove()

    return Chart.of(axes, "Every replayed setting that fits, predicted by replay", narrowing)


def _knob_axes(replays: Sequence[Screened]) -> list[Axis]:
    """One for each knob that varies. A replay whose backend lacks it passes through `n/a`."""
    chosen = [{"backend": Config(r.config).backend} | settings.knobs_of(r.config) for r in replays]
    torchs = {name for one in chosen if one["backend"] == "native" for name in one}
    for one in chosen:
        one |= {n: "default" for n in torchs if one["backend"] == "native" and n not in one}
    axes = []
    for name in dict.fromkeys(name for one in reversed(chosen) for name in one):
        values = sorted({one[name] for one in chosen if name in one}, key=magnitude)
        if len(values) > 1:
            values += ["n/a"] if any(name not in one for one in chosen) else []
            at = {value: number / (len(values) - 1) for number, value in enumerate(values)}
            places = np.array([at[one.get(name, "n/a")] for one in chosen])
            axes.append((name, places, {v: at[v] for v in values[:: -(-len(at) // _MAX_TICKS)]}))
    return axes


def magnitude(value: str) -> tuple[float, str]:
    """Sorts a knob's values: numbers and sizes by size, then words."""
    with suppress(ValueError):
        return float(value.removesuffix("%")) / (100 if value.endswith("%") else 1), value
    with suppress(BadInput):
        return parse_size(value), value
    return math.inf, value


def _share_axis(name: str, percents: Sequence[float]) -> Axis:
    """Logarithmic above 0.1%."""
    top = math.log1p(10 * max(*percents, 0.1))
    ticks = {f"{tick:g}%": math.log1p(10 * tick) / top for tick in (0, 1, 10, 100, 1000)}
    ticks = {tick: place for tick, place in ticks.items() if place < 0.85}
    ticks[f"{max(*percents, 0.1):.3g}%" if top < 9 else f"{max(percents):.0f}%"] = 1
    return name, np.log1p(10 * np.array(percents)) / top, ticks
