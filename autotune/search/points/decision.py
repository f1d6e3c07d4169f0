"""Which point wins, and which deserves another run."""

from __future__ import annotations

import math

from autotune.model.candidate import Parameters
from autotune.model.result import CONFIDENCE, Ratio
from autotune.search.points.evidence import Evidence, Tried, own_margin

_MOST_RUNS = 3  # Of one point, to tell it from another.
_DOUBT = 0.6  # A rival inside the leader's interval of this confidence may be the faster one.


def pick(evidence: Evidence) -> Tried | None:
    """The least memory among those within `max_slowdown` of the fastest that fits.

    Where no point leaves its headroom, the one that comes closest, if it fits without.
    """
    if not evidence.fitting:
        tight = [t for t in evidence.working if evidence.fits(t.highest.peak_bytes)]
        return min(tight, key=lambda tried: tried.needed_bytes, default=None)
    slowest = evidence.fitting[0].rate / (1 + evidence.max_slowdown)
    close = [tried for tried in evidence.fitting if tried.rate >= slowest]
    return min(close, key=lambda t: (t.needed_bytes, t.point != evidence.grid.today))


def repeats(evidence: Evidence) -> list[Parameters]:
    """Points whose order is in doubt, those with the fewest runs first."""
    if not evidence.fitting:
        return []
    leader, *others = evidence.fitting
    rivals = [
        rival
        for rival in others
        if math.log(leader.rate / rival.rate) < evidence.margin(leader, rival, _DOUBT)
    ]
    open_ones = [t for t in (leader, *rivals) if rivals and len(t.runs) < _MOST_RUNS]
    return [tried.point for tried in sorted(open_ones, key=lambda tried: len(tried.runs))]


def speedup(evidence: Evidence, point: Parameters) -> Ratio | None:
    """Samples per second over those of today's point. None if that was never timed."""
    chosen, today = evidence.tried[point], evidence.tried.get(evidence.grid.today)
    if not today or not today.timed or not chosen.timed:
        return None
    estimate = chosen.rate / today.rate
    apart = math.hypot(own_margin(chosen, CONFIDENCE), own_margin(today, CONFIDENCE))
    margin = max(apart, evidence.margin(chosen, today, CONFIDENCE))
    factor = 1.0 if chosen is today else math.exp(margin)
    return Ratio(estimate=estimate, low=estimate / factor, high=estimate * factor)


def front(evidence: Evidence) -> list[Tried]:
    """The points that no smaller one matches in speed, whether or not they fit."""
    found: list[Tried] = []
    for tried in sorted(evidence.working, key=lambda t: (t.needed_bytes, -t.rate)):
        if not found or tried.rate > found[-1].rate:
            found.append(tried)
    return found
