"""Says under which allocator setting a point is surveyed, and whether a failed one runs again."""

from autotune.configs import DEFAULT, EXPANDABLE, Config
from autotune.model.candidate import Parameters
from autotune.search.evidence.tried_points import Points, Tried
from autotune.search.todays_setting import without


def may_pass(points: Points, tried: Tried) -> bool:
    """Whether a point that failed deserves another run, perhaps under another setting."""
    return not any(run.ok for run in tried.surveys) and bool(next_setting(points, tried.point))


def next_setting(points: Points, point: Parameters) -> Config | None:
    """The setting of a point's next survey. None if the point has failed for good."""
    runs = points.surveys(point)
    if worked := next((run for run in runs if run.ok), None):
        return worked.candidate.config
    can_record = points.todays_setting.backend == "native"
    usual = points.todays_setting.text if can_record else DEFAULT
    if crashes := [run for run in runs if not run.ran_out]:
        failure, setting = crashes[0].result.failure, crashes[0].candidate.text
        is_by_chance = failure and failure.scope == "run"
        if len(crashes) > 1 or (setting == usual and not is_by_chance):
            return None
        if runs[-1] is crashes[0]:
            return Config(usual)
    if not all(points.need_of(run).may_fit for run in runs if run.ran_out):
        return None
    used = {run.candidate.text for run in runs}
    return next((Config(one) for one in _in_order(points, point, usual) if one not in used), None)


def _in_order(points: Points, point: Parameters, usual: str) -> list[str]:
    """The settings to try while a point runs out of memory. `usual` stands for today's."""
    if not points.job.gpus:
        return [usual]
    frugal = [EXPANDABLE, points.last_resort] if points.last_resort else [EXPANDABLE]
    if point == points.job.grid.today:
        if points.todays_setting.spill_bytes:
            return [usual, without(points.todays_setting, "recompute").text]
        return [usual, *frugal]
    expandable = [run for run in points.surveys() if run.candidate.text == EXPANDABLE]
    has_only_crashed = expandable and not any(run.ok or run.ran_out for run in expandable)
    return [usual, *frugal] if has_only_crashed else frugal
