"""Gives each allocator setting the outcome, the reason and the speed that a result shows."""

from autotune.jobfile import Job
from autotune.model.candidate import Candidate
from autotune.model.points import typed
from autotune.model.result import OPEN, Judged
from autotune.search.decide.best_setting import Decision, smallest
from autotune.search.evidence.speedup import Speed
from autotune.search.evidence.tried_settings import Settings
from autotune.search.propose import turn_order


def settle(decision: Decision, settings: Settings) -> None:
    """Settles each loser's outcome. Only what would displace the winner stays undecided."""
    plan, sizes, winner = settings.plan, settings.sizes(*OPEN), decision.winner
    base = winner and plan.variants.get(winner, winner)
    for one, judged in decision.judged.items():
        pair = {member: sizes[member] for member in (base, one) if member and member in sizes}
        is_smaller = smallest(plan, pair) == one
        would_win = one == winner or (is_smaller and plan.goal == "memory")
        if judged.outcome == "undecided" and would_win and one not in plan.variants:
            _leave_open(settings, one, judged)
        elif one == winner:
            judged.outcome = "accepted" if one in plan.variants else judged.outcome
        elif judged.outcome in OPEN and one in plan.baselines:
            judged.outcome = "baseline"
        elif judged.outcome in OPEN:
            judged.outcome = "larger"
            if one in plan.variants or (is_smaller and plan.goal == "speed"):
                judged.reason = "It was not shown to be faster."
            elif not plan.allows(one):
                judged.reason = "Its `spill` is not allowed."
            elif one not in sizes:
                judged.outcome, judged.reason = "failed", "Its only run failed."
            elif sizes[one] < max(pair.values()):
                judged.reason = "It saves less than `min_gain`."


def set_speeds(decision: Decision, job: Job, speed: Speed | None) -> None:
    """Scales the settings' step times to `speed`, the winning point's, and adds their rates."""
    seconds, samples = (speed.step_seconds, speed.samples) if speed else (None, job.samples or 0)
    best = decision.judged[decision.winner] if decision.winner else None
    scale = seconds / best.step_seconds if seconds and best and best.step_seconds else 1
    for one, judged in decision.judged.items():
        judged.parameters = typed(one.parameters) if seconds or not best else {}
        judged.step_seconds = judged.step_seconds and judged.step_seconds * scale
        if judged is best and judged.evidence == "measured":
            judged.step_seconds = seconds or judged.step_seconds
        if job.samples and judged.step_seconds:
            judged.samples_per_second = samples / judged.step_seconds


def _leave_open(settings: Settings, one: Candidate, judged: Judged) -> None:
    judged.reason = "Its runs did not rule out a slowdown." if judged.runs else "It was not timed."
    if not settings.sizes_itself:
        in_turn = not turn_order.problem(settings, [one, *settings.rivals(one)])
        judged.runs_to_settle = settings.runs_to_settle(one, in_turn)
