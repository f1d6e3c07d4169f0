"""A job's own parameters, such as its batch size, and the points that their values span."""

import graphlib
import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from autotune.jobfile.document import BadEntry
from autotune.jobfile.expression import Expression, number
from autotune.model.candidate import Parameters
from autotune.units import nearest

MAX_POINTS = 1000
MAX_NAMES = 32
_LARGEST = 10**15

Declared = dict[str, tuple[str, ...] | Expression]


@dataclass(frozen=True)
class Grid:
    """The points to search: every valid combination of the parameters' values."""

    choices: dict[str, tuple[str, ...]]  # The parameters that have several values.
    samples: dict[Parameters, float]  # Samples per step at each valid point. Today's comes first.
    skipped: int = 0

    @property
    def points(self) -> list[Parameters]:
        return list(self.samples)

    @property
    def today(self) -> Parameters:
        return next(iter(self.samples))


def read_entry(given: Any) -> tuple[str, ...] | Expression:
    """One parameter's list of values, or the expression that derives it."""
    if isinstance(given, str):
        return Expression.parse(given)
    if not isinstance(given, list) or not given:
        raise ValueError("takes a list of values, or an expression such as `32 / x`.")
    if not all(isinstance(value, str) for value in given):
        raise ValueError('a value is not text. Use quotes, or "" for none.')
    return tuple(dict.fromkeys(given))


def grid(parameters: Declared, samples_per_step: Expression, used: Collection[str]) -> Grid:
    """Checks the parameters and spans their points. `used` are the names that the job has."""
    derived = {n: entry for n, entry in parameters.items() if isinstance(entry, Expression)}
    lists = {n: entry for n, entry in parameters.items() if isinstance(entry, tuple)}
    for name, expression in derived.items():
        _check_names(expression, parameters, "parameters", name)
    _check_names(samples_per_step, parameters, "samples_per_step")
    order = _in_order(derived)
    _check_used(parameters, order, used, samples_per_step)
    if (size := math.prod(map(len, lists.values()))) > MAX_POINTS:
        cause = f"these values give {size} points, and the limit is {MAX_POINTS}. List fewer."
        raise BadEntry(cause, "parameters")

    samples: dict[Parameters, float] = {}
    faults = []
    for values in itertools.product(*lists.values()):
        known = dict(zip(lists, values, strict=True))
        try:
            for name in order:
                known[name] = str(_derive(name, derived[name], known))
            count = _count(samples_per_step, known)
        except BadEntry as fault:
            faults.append((not samples, fault))
        else:
            samples[tuple((name, known[name]) for name in parameters)] = count
    if faults and faults[0][0]:
        start = "the first values, which the job uses today, do not work" if samples else None
        raise BadEntry(f"{start or 'no point is valid'}: {faults[0][1]}", *faults[0][1].at)
    return Grid({n: values for n, values in lists.items() if len(values) > 1}, samples, len(faults))


def undeclared(name: str, parameters: Collection[str]) -> str:
    hint = nearest(name, parameters) or f" Declared: {', '.join(parameters) or 'none'}."
    return f"`{name}` is not declared under `parameters`.{hint}"


def _check_names(expression: Expression, parameters: Declared, *at: str) -> None:
    for name in expression.names:
        if name not in parameters:
            raise BadEntry(undeclared(name, parameters), *at)
        entry = parameters[name]
        for value in entry if isinstance(entry, tuple) else ():
            if number(value) is None:
                cause = f"`{expression.text}` needs positive numbers, and `{name}` can be "
                cause += f"`{value[:40]}`." + (
                    " Put commas between values." if " " in value else ""
                )
                raise BadEntry(cause, *at)


def _in_order(derived: Mapping[str, Expression]) -> list[str]:
    needs = {name: expression.names for name, expression in derived.items()}
    try:
        return [n for n in graphlib.TopologicalSorter(needs).static_order() if n in derived]
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        cause = f"these parameters form a cycle: {' needs '.join(f'`{n}`' for n in cycle)}."
        raise BadEntry(cause, "parameters", cycle[0]) from None


def _check_used(
    parameters: Declared, order: list[str], used: Collection[str], samples_per_step: Expression
) -> None:
    """Refuses a parameter that never reaches the job, and would be credited with its speed."""
    reached = set(used)
    for name in reversed(order):
        entry = parameters[name]
        reached |= set(entry.names if name in reached and isinstance(entry, Expression) else ())
    for name, entry in parameters.items():
        is_constant = len(entry) == 1 if isinstance(entry, tuple) else not entry.names
        if name not in reached and not (is_constant and name in samples_per_step.names):
            cause = f"`{name}` is not used. Put `{{{name}}}` in `command`, `env` or `files`"
            raise BadEntry(f"{cause}, or remove it.", "parameters", name)


def _derive(name: str, expression: Expression, known: Mapping[str, str]) -> Fraction:
    value = expression.value(known)
    if value is None or value.denominator != 1 or value >= _LARGEST:
        fault = "is too large" if value and value >= _LARGEST else "is not a whole number"
        fault = "divides by zero" if value is None else fault
        raise BadEntry(
            f"`{expression.text}` {fault}{_where(expression, known)}.", "parameters", name
        )
    return value


def _count(expression: Expression, known: Mapping[str, str]) -> float:
    value = expression.value(known)
    if value is None or not 1 / _LARGEST < value < _LARGEST:
        cause = f"`{expression.text}` is not a usable number of samples{_where(expression, known)}."
        raise BadEntry(cause, "samples_per_step")
    return float(value)


def _where(expression: Expression, known: Mapping[str, str]) -> str:
    values = ", ".join(f"{name} = {known[name]}" for name in dict.fromkeys(expression.names))
    return f" with {values}" if values else ""
