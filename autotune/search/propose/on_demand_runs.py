"""Says which point is tried under `recompute:on_demand`, and which rival is then timed again."""

from autotune.search.decide.best_point import fitting, pick
from autotune.search.evidence.tried_points import Points, Tried

LOSS_WORTH_A_RUN = 0.02  # Of speed, if the wrong one of two points were to win.

_MOST_ON_DEMAND = 2  # Points that try it.
_KEEPING_GAIN = 1.3  # Checkpointing costs a fifth to two thirds.
_RECORDING_COST = 1.2  # The most that it slows a point whose steps wait for the CPU.


def hoped_rate(points: Points, tried: Tried) -> float:
    """A point's speed, raised by what keeping its activations may still gain.

    At best it then runs as it does with no checkpoints, and with room.
    """
    rate = tried.chosen_by.rate if tried.chosen_by else 0
    if not points.may_keep(tried) or tried.point in points.on_demand:
        return rate
    twins = points.plain_twins
    twin = points.tried.get(twins[tried.point]) if tried.point in twins else None
    if twin and twin.chosen_by and not twin.surveys[-1].peak_spilled_bytes:
        return max(twin.chosen_by.rate, rate)
    return rate * _KEEPING_GAIN


def worth_keeping(points: Points) -> Tried | None:
    """The point that could win if it recomputed on demand."""
    able = [one for one in fitting(points) if points.may_keep(one)]
    untried = (one for one in able if one.point not in points.on_demand)
    best = max(untried, key=lambda one: hoped_rate(points, one), default=None)
    rates = [one.chosen_by.rate for one in fitting(points) if one.chosen_by]
    has_failed = any(one.ending == "failed" for one in points.on_demand.values())
    if not best or has_failed or len(points.on_demand) >= _MOST_ON_DEMAND:
        return None
    return best if hoped_rate(points, best) > max(rates) * (1 + LOSS_WORTH_A_RUN) else None


def trailing_rival(points: Points) -> Tried | None:
    """The point that may trail an on-demand pick only because its own run was recorded."""
    chosen = pick(points)
    if not (chosen and chosen.on_demand and chosen.chosen_by) or chosen.repeats:
        return None
    least = chosen.chosen_by.rate / _RECORDING_COST
    plain = (t for t in fitting(points) if not (t.on_demand or t.point in points.on_demand))
    rates = {t: t.chosen_by.rate for t in plain if t.chosen_by and t.chosen_by.rate > least}
    best = max(rates, key=rates.__getitem__, default=points.today)
    return None if best is points.today or best.repeats else best
