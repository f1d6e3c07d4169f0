"""Compares the speed of settings, from runs in turn and from separate runs."""

from __future__ import annotations

from collections.abc import Sequence

from autotune.model.candidate import Candidate
from autotune.model.journal import Observation
from autotune.search.judge.fit import Comparison, Fit


class Timing:
    def __init__(self, runs: Sequence[Observation]) -> None:
        self._fits = [
            Fit([run for run in runs if run.in_turn == in_turn], in_turn)
            for in_turn in (True, False)
        ]
        self._compared: dict[tuple[Candidate, Candidate], Comparison | None] = {}

    def compare(self, one: Candidate, other: Candidate) -> Comparison | None:
        """By whichever kind of run knows more about the two."""
        if (one, other) not in self._compared:
            found = filter(None, (fit.compare(one, other) for fit in self._fits))
            self._compared[one, other] = min(found, key=lambda c: c.margin, default=None)
        return self._compared[one, other]

    def step_seconds(self, candidate: Candidate, anchor: Candidate) -> float | None:
        """Set against `anchor` where that is possible, so that times and ratios agree."""
        if candidate != anchor and (found := self.compare(candidate, anchor)):
            return (self.step_seconds(anchor, anchor) or 0) * (1 + found.slowdown)
        fits = (fit for fit in self._fits if candidate in fit.settings)
        return next((fit.step_seconds(candidate) for fit in fits), None)
