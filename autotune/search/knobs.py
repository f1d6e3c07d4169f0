"""Which knobs moved peak memory in screening."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean, pvariance

from autotune import configs
from autotune.model.result import KnobEffect, Screened


def settings(config: str) -> dict[str, str]:
    """The knobs of a configuration, with the defaults of a bundled backend filled in."""
    parsed = configs.Config(config)
    ours = (knob for knob in configs.knobs() if parsed.backend in knob["backends"])
    return {knob["name"]: str(knob["default"]) for knob in ours} | parsed.options


def effects(screened: Iterable[Screened]) -> list[KnobEffect]:
    by_backend = defaultdict(list)
    for entry in screened:
        if not entry.oom:
            by_backend[configs.Config(entry.config).backend].append(entry)
    return [
        effect
        for backend, entries in by_backend.items()
        for effect in sorted(_effects(backend, entries), key=lambda effect: -effect.importance)
    ]


def _effects(backend: str, entries: list[Screened]) -> Iterable[KnobEffect]:
    chosen = [settings(entry.config) for entry in entries]
    total = pvariance([_waste(entry) for entry in entries]) * len(entries)
    mean = fmean(map(_waste, entries))
    for knob in sorted({knob for options in chosen for knob in options}):
        groups = defaultdict(list)
        for entry, options in zip(entries, chosen, strict=True):
            groups[options.get(knob, "default")].append(entry)
        if len(groups) < 2:
            continue
        explained = sum(len(g) * (fmean(map(_waste, g)) - mean) ** 2 for g in groups.values())
        best = {value: min(e.peak_reserved_bytes for e in g) for value, g in groups.items()}
        yield KnobEffect(
            backend=backend,
            knob=knob,
            importance=explained / total if total else 0.0,
            best_bytes_by_value=dict(sorted(best.items(), key=lambda item: item[1])),
        )


def _waste(entry: Screened) -> float:
    """On a log scale, or the few hopeless configurations would explain everything."""
    spare = max(entry.peak_reserved_bytes - entry.peak_requested_bytes, 0)
    return math.log(spare / max(entry.peak_requested_bytes, 1) + 0.001)
