"""Says which runs to make next. A pure function of the standing, so resuming needs no state."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from autotune.configs import Config
from autotune.model.result import Judged, Screened
from autotune.search import ranking
from autotune.search.standing import BROKEN, REJECTED, Standing

_OPEN = ("baseline", "accepted", "undecided")
_RULES_OUT_BUNDLED = ("autotune allocator", "autotune adapter", "PluggableAllocator")
# A corrected prediction is rough, and a second miss costs another run.
_HEADROOM = 0.8
_LEAST_SLOWDOWN = 1e-4


def next_batches(standing: Standing, runs_left: int, slots: int = 1) -> list[list[str]]:
    """Each batch runs in order on one GPU. No batch means that the search has its answer."""
    batches = []
    for batch in _wanted(standing, runs_left, slots):
        batches.append(batch[: max(runs_left, 0)])
        runs_left -= len(batch)
    return [batch for batch in batches if batch]


def _wanted(standing: Standing, runs_left: int, slots: int) -> list[list[str]]:
    plan = standing.plan
    probes = [config for config in plan.unscreened if _worth_a_first_run(standing, config)]
    measured = standing.sizes(*_OPEN)
    finalist = ranking.choose(measured | _predicted_sizes(standing), plan.min_gain)
    is_new = finalist is not None and finalist not in (*standing.candidates, *plan.baselines)
    if missing := [config for config in plan.baselines if config not in standing.candidates]:
        if finalist and is_new and runs_left > len(missing):
            missing.insert(1, finalist)
        return [missing]
    leader = ranking.choose(measured, plan.min_gain)
    if finalist and is_new and runs_left >= _cost_of_opening(standing, leader):
        return [[finalist]]
    is_open = leader is not None and standing.candidates[leader].outcome == "undecided"
    # A probe rarely wins, so it must not use up the runs that would settle the leader.
    spare = runs_left - (2 * (1 + len(standing.references)) if is_open else 0)
    if probes and spare > 0:
        return [[probe] for probe in probes[: min(spare, slots)]]
    if leader and is_open:
        return _rounds(standing, [leader, *standing.references], runs_left, slots)
    return _variant_rounds(standing, runs_left, slots)


def _cost_of_opening(standing: Standing, leader: str | None) -> int:
    """A new finalist needs two runs and so do the baselines; more, to displace a good leader."""
    if not standing.references:
        return 1
    owed = sum(max(2 - standing.runs(config), 0) for config in standing.references)
    displaces = leader not in (None, *standing.plan.baselines)
    return 2 + owed + (1 + len(standing.references) if displaces else 0)


def _rounds(standing: Standing, group: list[str], runs_left: int, slots: int) -> list[list[str]]:
    """Runs those of the group that are behind, in an order that turns with every round."""
    group = sorted(dict.fromkeys(group), key=standing.runs)
    done = standing.runs(group[0])
    behind = [config for config in group if standing.runs(config) == done]
    if len(behind) == 1 and runs_left > 2:
        behind = group[:2]  # Alone on another GPU, it could be compared with nothing.
    if len(behind) > runs_left:
        return [behind]
    copies = min(slots, runs_left // len(behind), 2) if len(behind) == len(group) else 1
    turns = ((done + copy) % len(behind) for copy in range(copies))
    return [behind[turn:] + behind[:turn] for turn in turns]


def _variant_rounds(standing: Standing, runs_left: int, slots: int) -> list[list[str]]:
    """Tries host options on the winner: each once, then the fastest while it looks faster."""
    base = standing.smallest_usable()
    variants = standing.variants_of(base)
    if base is None or not variants or standing.winner() != base:
        return []
    if untried := [config for config in variants if config not in standing.candidates]:
        return [[*untried, base]]
    seconds = standing.timing.step_seconds
    working = [config for config in variants if standing.candidates[config].outcome not in REJECTED]
    fastest = min((base, *working), key=seconds.__getitem__)
    return [] if fastest == base else _rounds(standing, [fastest, base], runs_left, slots)


def _worth_a_first_run(standing: Standing, config: str) -> bool:
    if config in standing.candidates:
        return False
    for other in standing.candidates.values():
        if other.outcome not in BROKEN or other.outcome == "oom":
            continue
        if ranking.family(other.config) == ranking.family(config):
            return False
        if Config(config).bundled and any(text in other.reason for text in _RULES_OUT_BUNDLED):
            return False
    return True


def _predicted_sizes(standing: Standing) -> dict[str, float]:
    """From each front, the smallest that is expected to be fast enough, if it has not run yet."""
    plan = standing.plan
    baselines = (plan.screened.get(config) for config in plan.baselines)
    waiting = [e for e in baselines if e and not e.oom and e.config not in standing.candidates]
    nothing_works = not waiting and not standing.sizes(*_OPEN, "slow")
    for front in plan.fronts:
        entry = _next_on_front(standing, front) or (front[-1] if nothing_works else None)
        if entry and _worth_a_first_run(standing, entry.config):
            waiting.append(entry)
    return {entry.config: entry.peak_reserved_bytes for entry in waiting}


def _next_on_front(standing: Standing, front: Sequence[Screened]) -> Screened | None:
    tried = [(e, standing.candidates[e.config]) for e in front if e.config in standing.candidates]
    limit = standing.plan.allocator_limit * (_HEADROOM if tried else 1)
    for entry in front:
        if own := standing.candidates.get(entry.config):
            if own.outcome in ("oom", *_OPEN):  # Nothing larger can do better.
                return None
        elif _expected_slowdown(entry, tried) <= limit:
            return entry
    return None


def _expected_slowdown(entry: Screened, tried: Sequence[tuple[Screened, Judged]]) -> float:
    """The prediction, or what the most similar one that has run suggests, if that is worse."""
    if not tried:
        return ranking.slowdown(entry)
    similar, found = min(
        tried, key=lambda t: abs(math.log(_scale(ranking.driver_load, entry, t[0])))
    )
    in_allocator = (found.allocator_share or 0) * _scale(ranking.slowdown, entry, similar)
    in_steps = found.time_ratio.low - 1 if found.time_ratio and found.outcome == "slow" else 0
    in_steps *= _scale(ranking.driver_load, entry, similar)
    return max(ranking.slowdown(entry), in_allocator, in_steps)


def _scale(cost: Callable[[Screened], float], entry: Screened, other: Screened) -> float:
    return max(cost(entry), _LEAST_SLOWDOWN) / max(cost(other), _LEAST_SLOWDOWN)
