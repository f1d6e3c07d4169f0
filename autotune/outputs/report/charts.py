"""The report's charts, as inline SVG. Each is None where there is nothing to draw."""

import io
import re
from typing import Any, cast

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from autotune import configs
from autotune.replay import TimelinePoint, replay
from autotune.traces import Trace
from autotune.units import format_size

Record = dict[str, Any]

LABELS = {
    "default": "Torch's default",
    "expandable": "Expandable segments",
    "current": "Your setting",
    "winner": "Winner",
    "finalist": "Finalist",
}
# Told apart by colour-blind readers too.
_COLOURS = {
    "default": "#d55e00",
    "expandable": "#0072b2",
    "current": "#cc79a7",
    "winner": "#009e73",
    "finalist": "#6b7280",
}
_MARKERS = {"default": "s", "expandable": "^", "current": "D", "winner": "*", "finalist": "o"}
_GUIDE: Record = {"color": "#111827", "linestyle": ":", "linewidth": 1}
_TIMELINE_POINTS = 700
_LINEAR_BELOW_PERCENT = 0.1


def timeline(trace: Trace, compared: dict[str, Record], limit_bytes: int | None) -> Markup | None:
    unit, unit_bytes = _unit(trace.peak_requested_bytes)
    axes = _axes(
        "Steps completed" if trace.steps > 1 else "Allocations and frees", f"Memory, {unit}"
    )
    unlimited = replay(trace, configs.parse(configs.DEFAULT), timeline_points=_TIMELINE_POINTS)
    rows, live_bytes, _ = np.array(unlimited.timeline).T
    label = f"Live tensors: {format_size(trace.peak_requested_bytes)}"
    axes.fill_between(_position(trace, rows), live_bytes / unit_bytes, color="#cbd5e1", label=label)
    for role, candidate in compared.items():
        config = configs.parse(candidate["config"])
        if not config.replayable:
            continue
        result = replay(trace, config, limit_bytes, timeline_points=_TIMELINE_POINTS)
        rows, _, reserved_bytes = np.array(result.timeline or [TimelinePoint(0, 0, 0)]).T
        outcome = "out of memory" if result.oom else format_size(result.peak_reserved_bytes)
        axes.plot(
            _position(trace, rows),
            reserved_bytes / unit_bytes,
            color=_COLOURS[role],
            marker="X" if result.oom else "",
            markevery=[-1],
            label=f"{LABELS[role]}: {outcome}",
        )
    if limit_bytes:
        axes.axhline(limit_bytes / unit_bytes, label="Memory limit", **_GUIDE)
    axes.margins(x=0)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _svg(axes, "Live and reserved memory over time")


def pareto_front(screened: list[Record]) -> list[Record]:
    """The configurations that no other beats in both memory and speed, the fastest first."""
    front: list[Record] = []
    for one in sorted(
        (one for one in screened if not one["oom"]),
        key=lambda one: (one["predicted_slowdown"] or 0, one["peak_reserved_bytes"]),
    ):
        if not front or one["peak_reserved_bytes"] < front[-1]["peak_reserved_bytes"]:
            front.append(one)
    return front


def screened(result: Record, compared: dict[str, Record]) -> Markup | None:
    """Both axes are logarithmic: the good configurations differ by a thousandth of the bad."""
    timed = [s for s in result["screened"] if not s["oom"] and s["predicted_slowdown"] is not None]
    if not timed:
        return None
    requested_bytes = max(timed[0]["peak_requested_bytes"], 1)

    def place(slowdown: float, reserved_bytes: int) -> tuple[float, float]:
        return 100 * slowdown, 100 * max(reserved_bytes / requested_bytes - 1, 0)

    def places(records: list[Record]) -> np.ndarray:
        return np.array([place(r["predicted_slowdown"], r["peak_reserved_bytes"]) for r in records])

    axes = _axes("Predicted slowdown", "Reserved beyond the live peak")
    axes.plot(*places(timed).T, ".", color="#94a3b8", alpha=0.6, mew=0, ms=8, label="Screened")
    front = places(pareto_front(timed)).T
    axes.step(*front, ".-", where="post", color="#111827", linewidth=1, label="Pareto front")
    for role, one in compared.items():
        if one["predicted_reserved_bytes"] and one["predicted_slowdown"] is not None:
            _mark(axes, role, *place(one["predicted_slowdown"], one["predicted_reserved_bytes"]))
    axes.axvline(100 * result["max_slowdown"], label="Slowdown allowed", **_GUIDE)
    axes.set_xscale("symlog", linthresh=_LINEAR_BELOW_PERCENT)
    axes.set_yscale("symlog", linthresh=_LINEAR_BELOW_PERCENT, linscale=0.7)
    axes.set_xlim(-_LINEAR_BELOW_PERCENT / 10, 2 * axes.dataLim.x1 + _LINEAR_BELOW_PERCENT)
    axes.set_ylim(-_LINEAR_BELOW_PERCENT / 3, 2 * axes.dataLim.y1 + _LINEAR_BELOW_PERCENT)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}%"))
    return _svg(axes, "Predicted memory against speed")


def measured(result: Record, listed: list[tuple[str, Record]]) -> Markup | None:
    timed = [
        (role, one) for role, one in listed if one["time_ratio"] and one["peak_reserved_bytes"]
    ]
    if not timed:
        return None
    unit, unit_bytes = _unit(timed[0][1]["peak_reserved_bytes"])
    axes = _axes("Step time against the fastest baseline", f"Peak reserved, {unit}")
    for role, one in timed:
        low, middle, high = (100 * (one["time_ratio"][k] - 1) for k in ("low", "estimate", "high"))
        height = one["peak_reserved_bytes"] / unit_bytes
        axes.plot([low, high], [height, height], "|-", color=_COLOURS[role], linewidth=1)
        _mark(axes, role, middle, height)
    axes.axvline(100 * result["max_slowdown"], label="Slowdown allowed", **_GUIDE)
    axes.margins(0.08)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:+.3g}%"))
    return _svg(axes, "Measured memory against speed")


def _position(trace: Trace, rows: np.ndarray) -> np.ndarray:
    """In steps, of which the first includes the start-up. In rows if the trace has no steps."""
    if trace.steps < 2:
        return rows
    step_ends = np.flatnonzero(np.asarray(trace.column("ops")) == ord("s"))
    return np.interp(rows, [0, *step_ends], range(trace.steps + 1))


def _unit(size_bytes: int) -> tuple[str, int]:
    return ("GiB", 1 << 30) if size_bytes >= 1 << 30 else ("MiB", 1 << 20)


def _mark(axes: Axes, role: str, x: float, y: float) -> None:
    style: Record = {
        "color": _COLOURS[role],
        "markersize": 15 if role == "winner" else 8,
        "mec": "white",
    }
    axes.plot(x, y, _MARKERS[role], label=LABELS[role], zorder=4, **style)


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(10, 3.9), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e5e7eb")
    return axes


def _svg(axes: Axes, title: str) -> Markup:
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    columns = len(legend) if len(legend) <= 4 else -(-len(legend) // 2)
    figure = cast(Figure, axes.figure)
    figure.legend(
        legend.values(),
        legend,
        loc="outside upper center",
        ncols=columns,
        frameon=False,
        columnspacing=1,
        handlelength=1.2,
    )
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": title}):
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer, format="svg", metadata=unsigned)
    # Matplotlib's style sheet and group names would leak into the rest of the page.
    svg = re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"', "", buffer.getvalue(), flags=re.S)
    return Markup(f'<svg role="img" aria-label="{title}"' + svg.partition("<svg")[2])
