"""Lays out a run in which several settings take turns."""

import math
from collections.abc import Sequence

from autotune.model.candidate import Candidate
from autotune.search.evidence.timed_blocks import AFTER_SWITCH, MOST_SETTLING
from autotune.search.evidence.tried_settings import Settings
from autotune.search.propose.orders import Order
from autotune.trials.turn_settings import obstacle

# Timed steps in one turn. Longer turns lose less to switching, shorter ones less to drift.
_LEAST_TIMED, _USUAL_TIMED = 6, 20
_MAP_SECONDS = 55e-6
_MAPPING_SHARE = 0.25  # Of a step, while views settle.
_ROOM_FOR_CACHES = 0.85  # Of the card.


def problem(settings: Settings, group: Sequence[Candidate]) -> str:
    """Why these must have separate runs. Empty if they can take turns."""
    plan = settings.plan
    entries = [plan.screened[one] for one in group if one in plan.screened]
    if settings.faults.turns_problem:
        return settings.faults.turns_problem
    if plan.cut_short or any(entry.retries or entry.peak_spilled_bytes for entry in entries):
        return "Memory is so short that caches are flushed."
    # On a full card, torch then frees large blocks one by one, and stops at an expandable one.
    unsplit = (entry.peak_reserved_bytes for entry in entries if "max_split_size" in entry.config)
    if max(unsplit, default=0) > _ROOM_FOR_CACHES * (plan.card_bytes or math.inf):
        return "`max_split_size_mb` fills the card."
    if any(one.config.on_demand for one in group):
        return "Kept activations would fill the card."
    if settings.catches_ooms:
        return "The job catches out-of-memory errors."
    if _timed_steps(settings, group) < _LEAST_TIMED * len(group):
        return f"Runs of {_length(settings)} steps are too short."
    return obstacle([one.text for one in group])


def order(settings: Settings, group: Sequence[Candidate], rotation: int) -> Order:
    """Lays out one run. Over as many runs as there are settings, each has every place once."""
    first = rotation % len(group)
    rotated = (*group[first:], *group[:first])
    steps = _length(settings)
    settling = sum(_settling(settings, one) for one in group)
    cycles = max(steps // (settling + _USUAL_TIMED * len(group)), 1)
    timed = (steps // cycles - settling) // len(group)
    turns = [(one, _settling(settings, one) + timed) for one in rotated * cycles]
    turns[-1] = turns[-1][0], steps - sum(count for _, count in turns[:-1])
    return Order("confirm", rotated, steps, turns=tuple(turns), keep_caches=_fit(settings, group))


def _length(settings: Settings) -> int:
    """The steps of a run in turn: `max_steps`, or fewer if the job ends by itself."""
    ended = [
        run.steps_done
        for run in settings.runs
        if run.ok and run.result.ranks and run.purpose != "inspect"
        if not (run.result.stopped_early or any(rank.turns_problem for rank in run.result.ranks))
        if run.fell_short
    ]
    return min((settings.plan.step_limit, *ended))


def _timed_steps(settings: Settings, group: Sequence[Candidate]) -> int:
    return _length(settings) - sum(_settling(settings, one) for one in group)


def _settling(settings: Settings, candidate: Candidate) -> int:
    """The steps that a turn may lose at its start, by the pages that replay saw mapped."""
    entry, seconds = settings.plan.screened.get(candidate), settings.plan.step_seconds
    if not (candidate.bundled and entry and seconds):
        return AFTER_SWITCH
    mapping = math.floor(entry.pages_mapped * _MAP_SECONDS / (_MAPPING_SHARE * seconds))
    return min(AFTER_SWITCH + mapping, MOST_SETTLING)


def _fit(settings: Settings, group: Sequence[Candidate]) -> bool:
    """Whether the card holds torch's cache and ours at once. Later steps may need more."""
    peaks = {
        one: settings.judged[one].peak_reserved_bytes or 0
        for one in group
        if one in settings.judged
    }
    peaks |= {
        one: settings.plan.screened[one].peak_reserved_bytes for one in group if one not in peaks
    }
    torch = max((peak for one, peak in peaks.items() if not one.bundled), default=0)
    ours = sum(peak for one, peak in peaks.items() if one.bundled)
    return torch + ours <= _ROOM_FOR_CACHES * (settings.plan.card_bytes or 0)
