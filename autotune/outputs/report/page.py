"""Fills in the template. Jinja escapes every value but the charts, which hold no job text."""

from collections.abc import Iterator
from typing import Any

import jinja2
from markupsafe import Markup

from autotune import __version__
from autotune.outputs.report import charts
from autotune.traces import Trace
from autotune.units import format_size

_OUTCOMES = {
    "larger": "too small a saving",
    "slow": "fits, but slow",
    "undecided": "cannot tell",
    "wrong_loss": "wrong loss",
    "oom": "out of memory",
    "timeout": "timed out",
    "overridden": "overridden by the job",
}
_MISSING = "\N{EN DASH}"


def render(result: dict[str, Any], traces: list[Trace]) -> str:
    """`result` is the content of result.json. `traces` has the worst rank first."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autotune.outputs.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        size=lambda size_bytes: _MISSING if size_bytes is None else format_size(size_bytes),
        percent=_percent,
        seconds=_seconds,
        prose=_prose,
        config=_config,
        outcome=lambda name: _OUTCOMES.get(name, name),
    )
    compared = _compared(result)
    listed = _listed(result, compared)
    front = charts.pareto_front(result["screened"])
    return environment.get_template("report.html").render(
        result=result,
        rows=list(_rows(result, listed)),
        timeline=traces and charts.timeline(traces[0], compared, result["memory_limit_bytes"]),
        screened_chart=charts.screened(result, compared),
        measured_chart=charts.measured(result, listed),
        front=front,
        version=__version__,
    )


def _compared(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The baselines and the winner, by role. A winning baseline keeps its own."""
    compared = {role: one for role, one in result["baselines"].items() if one}
    best = result["best"]
    if best and all(one["config"] != best["config"] for one in compared.values()):
        compared["winner"] = best
    return compared


def _listed(result: dict[str, Any], compared: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Every candidate with its role: those compared, then the other finalists."""
    shown = {one["config"] for one in compared.values()}
    others = [("finalist", one) for one in result["finalists"] if one["config"] not in shown]
    return [*compared.items(), *others]


def _rows(result: dict[str, Any], listed: list[tuple[str, Any]]) -> Iterator[dict[str, Any]]:
    for role, one in listed:
        won = bool(result["best"]) and one["config"] == result["best"]["config"]
        yield one | {"label": charts.LABELS[role], "won": won}


def _percent(share: float | None, spec: str = ".1") -> str:
    return _MISSING if share is None else format(share, f"{spec}%")


def _seconds(seconds: float | None) -> str:
    if seconds is None:
        return _MISSING
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def _config(text: str) -> Markup:
    """As code that may wrap after each comma."""
    return Markup("<code>{}</code>").format(Markup(",<wbr>").join(text.split(",")))


def _prose(text: str) -> Markup:
    """Sets what stands between backticks as code."""
    parts = text.split("`")
    if len(parts) % 2 == 0:
        return Markup.escape(text)
    return Markup().join(_config(part) if i % 2 else part for i, part in enumerate(parts))
