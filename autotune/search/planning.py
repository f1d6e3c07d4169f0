"""Screens the space on the recorded traces, and makes the plan that runs are chosen from."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

from autotune.configs import DEFAULT, EXPANDABLE, Config
from autotune.jobfile import Job, Space
from autotune.model.candidate import Candidate, Parameters
from autotune.model.result import Screened
from autotune.runtime import adapter_build
from autotune.search import spilling
from autotune.search.judge.plan import Plan
from autotune.search.propose.replays import Conditions
from autotune.search.propose.screening import OBJECTIVES, Screening
from autotune.search.recording import Recorded
from autotune.search.session import Session

_PROGRESS_SECONDS = 5.0


@dataclass(frozen=True)
class Screen:
    plan: Plan
    space: Space
    conditions: Conditions
    resumed: int  # Replays that the journal already held.
    ran_out_of_time: bool
    warnings: list[str]


def screen(
    session: Session, recorded: Recorded, parameters: Parameters, incumbent: Config
) -> Screen:
    job, worst = session.job, recorded.traces[0]
    warnings: list[str] = []
    spill_bytes = spilling.allowed_bytes(job, session.journal.observations(parameters))
    space = spilling.in_space(job.space.for_torch(recorded.torch_version), spill_bytes)
    if recorded.run is None and space.torch_only() != space and not adapter_build.is_possible():
        space = space.torch_only()
        warnings.append(
            "No C++ compiler was found, and the bundled backends need one to build their torch "
            "adapter. Only torch's own settings were tuned. Install g++ or set CXX to search them "
            "all."
        )
    texts = dict.fromkeys((incumbent.text, DEFAULT, EXPANDABLE))
    replays = session.replays(recorded.traces, parameters, capacity_bytes(job, recorded))
    budget, said_at = job.budget.replays, time.monotonic()

    def keep_going(count: int) -> bool:
        nonlocal said_at
        if time.monotonic() - said_at > _PROGRESS_SECONDS:
            said_at = time.monotonic()
            session.say(f"Replayed {count} of at most {budget} settings.")
        return session.seconds_left() > 0

    def evaluate(configs: Sequence[str]) -> list[Screened]:
        """There is no result without the baselines, so the clock does not stop those."""
        return replays.get(configs, None if set(configs) <= set(texts) else session.seconds_left())

    session.say(f"Replaying the job's {worst.events:,} events under up to {budget} settings.")
    stored = session.studies.create("screen", OBJECTIVES)
    screening = Screening(space, evaluate, budget, keep_going, stored)
    with suppress(TimeoutError):
        screening.run(list(texts), job.max_slowdown)
    if is_late := session.seconds_left() <= 0:
        warnings.append("`budget.time` ran out during screening. Run again to go on.")

    overflows = recorded.needed_bytes > (replays.conditions.cap_bytes() or float("inf"))
    screened = {Candidate(Config(text), parameters): e for text, e in screening.screened.items()}
    unscreened = (
        Candidate(Config(text), parameters)
        for branch in space.branches
        if not (overflows or Config(f"backend:{branch.backend}").replayable)
        for text in branch.first(job.budget.trials)
        if text not in texts
    )
    plan = Plan(
        baselines=tuple(Candidate(Config(text), parameters) for text in texts),
        screened=screened,
        unscreened=tuple(dict.fromkeys(unscreened)),
        own_space=not space.bundled,
        max_slowdown=job.max_slowdown,
        min_gain=job.min_gain,
        spill_bytes=spilling.plainest(spill_bytes).spill_bytes,
        memory_limit_bytes=job.memory_limit,
        card_bytes=worst.card_bytes,
        steps=job.steps,
        step_limit=job.step_limit,
        step_seconds=median(worst.step_seconds or [0]) or None,
        cut_short=recorded.cut_short,
    )
    resumed = len(replays.resumed & set(screening.screened))
    return Screen(plan, space, replays.conditions, resumed, is_late, warnings)


def capacity_bytes(job: Job, recorded: Recorded) -> int | None:
    """A prediction may be for a larger card than the trace's. A run has only its own."""
    card_bytes = recorded.traces[0].available_bytes
    if recorded.run and recorded.run.peak_spilled_bytes:  # The card gave it all that it could.
        card_bytes = recorded.run.peak_reserved_bytes
    if recorded.run and job.memory_limit and card_bytes:
        return min(job.memory_limit, card_bytes)
    return job.memory_limit or card_bytes
