"""Runs the points that the proposer asks for, and hands its pick to the allocator's search."""

from __future__ import annotations

from dataclasses import dataclass, replace

from autotune.model import points
from autotune.model.candidate import Parameters
from autotune.search import recording, tuning
from autotune.search.points import decision, proposing, rechecking
from autotune.search.points.evidence import Evidence, Tried
from autotune.search.points.reading import TOO_SHORT, Reader, step_seconds
from autotune.search.points.sampler import PointSampler
from autotune.search.propose.orders import Order
from autotune.search.session import Session

_HANG_FACTOR, _HANG_SECONDS = 10, 600  # Against the longest run so far. A point may compile.
_FOR_AN_ALLOCATOR = tuning.FEWEST_TRIALS - 1  # The point's own run serves as the recording.
_MOST_CHECKS = 3  # Of today's speed, with those that fail.


@dataclass(frozen=True)
class Surveyed:
    evidence: Evidence
    pick: Tried | None
    finding: tuning.Finding | None  # None on the CPU, and where no point ran to its end.
    is_cut_short: bool  # The sampler had more to try.
    lost_net: bool  # A pick that needs `spill` was given up, since no setting with it passed.


def search(session: Session) -> Surveyed:
    job, reader = session.job, Reader(session)
    sampler = PointSampler(job.grid)
    study = session.studies.create("points", proposing.OBJECTIVES, sampler)
    proposer = proposing.Proposer(sampler, study)
    unfit: set[Parameters] = set()
    findings: dict[Parameters, tuning.Finding] = {}
    lost_net = False
    while True:
        evidence = _explore(session, proposer, reader, unfit)
        pick = decision.pick(evidence)
        if not (pick and job.gpus) or pick.point in findings:
            break
        if pick.point != job.grid.today:
            _check_todays_speed(session, reader, evidence, pick.point)
        session.say(f"The best point is {points.label(pick.point)}. Now for its allocator.")
        findings[pick.point] = _tune(session, reader, pick.point)
        if not (winner := findings[pick.point].decision.winner):
            unfit.add(pick.point)
        elif evidence.needs_net(pick) and not winner.spill_bytes:
            reader, lost_net = Reader(session, may_spill=False), True
    finding = findings.get(pick.point) if pick else _without_a_pick(session, reader, evidence)
    is_cut_short = sampler.promising(study) is not None
    evidence = reader.with_checks(evidence, pick.point) if pick else evidence
    return Surveyed(evidence, pick and evidence.tried[pick.point], finding, is_cut_short, lost_net)


def _explore(
    session: Session, proposer: proposing.Proposer, reader: Reader, unfit: set[Parameters]
) -> Evidence:
    while True:
        evidence = reader.evidence(unfit)
        left = session.runs_left() - _held_back(session, reader, evidence)
        if not (chosen := proposer.propose(evidence, lambda: session.slots, left)):
            return evidence
        session.run([[_order(session, reader, evidence, point)] for point in chosen])
        _check_today(session, reader)


def _held_back(session: Session, reader: Reader, evidence: Evidence) -> int:
    """A better point gains more than a better allocator, unless the pick or `spill` needs one."""
    pick = decision.pick(evidence)
    if not (pick and session.job.gpus) or session.job.budget.trials < tuning.FEWEST_TRIALS:
        return 0
    measured = min(run.peak_reserved_bytes for run in reader.surveys(pick.point) if run.ok)
    fits_as_run = evidence.fits(measured + pick.highest.headroom_bytes)
    for_allocator = 1 if fits_as_run and not session.job.spill else _FOR_AN_ALLOCATOR
    return for_allocator + _lacks_check(reader, evidence, 1)


def _lacks_check(reader: Reader, evidence: Evidence, wanted: int) -> bool:
    made = reader.checks_of_today()
    can_run = evidence.tried[evidence.grid.today].timed and not any(run.ran_out for run in made)
    return bool(can_run) and sum(run.ok for run in made) < wanted and len(made) < _MOST_CHECKS


def _check_todays_speed(
    session: Session, reader: Reader, evidence: Evidence, pick: Parameters
) -> None:
    """Twice, if too few runs are left to decide on an allocator. One is kept for the export."""
    has_gone_on = any(run.purpose != "survey" for run in session.journal.observations(pick))
    while (left := session.runs_left()) > 1:
        is_spare = left < _FOR_AN_ALLOCATOR and not has_gone_on
        if not _lacks_check(reader, evidence, 2 if is_spare else 1):
            return
        session.run_one(rechecking.todays_order(session.job, reader.as_today().config))


def _order(session: Session, reader: Reader, evidence: Evidence, point: Parameters) -> Order:
    job = session.job
    overrides: dict[str, object] = {
        "give_up_step_seconds": proposing.give_up_step_seconds(evidence, point),
        "stop_on_bad_loss": point != job.grid.today,
    }
    if walls := [run.result.wall_seconds for run in reader.surveys() if run.ok]:
        hang_seconds = _HANG_FACTOR * max(walls) + _HANG_SECONDS
        overrides["timeout_seconds"] = min(job.budget.time, hang_seconds)
    verb = "Measuring" if point not in evidence.tried else "Repeating"
    today = "today's point, " * (point == job.grid.today)
    what = f"{verb} {today}{points.label(point, job.grid.choices)}"
    return Order("survey", (reader.candidate(point),), job.steps, what, overrides=overrides)


def _check_today(session: Session, reader: Reader) -> None:
    """If the job fails as it is today, other values will not mend it."""
    for run in reader.surveys(session.job.grid.today)[:1]:
        if not (run.ok or run.ran_out):
            raise session.broken(run, "The command does not work with today's values.")
        if run.ok and not any(rank.step_seconds for rank in run.result.ranks):
            raise session.broken(run, recording.NO_STEP)
        if run.ok and not step_seconds(run, session.job.steps):
            raise session.broken(run, TOO_SHORT)


def _tune(session: Session, reader: Reader, point: Parameters) -> tuning.Finding:
    """The setting that the point was measured under is the one that needs no further proof."""
    is_todays = point == session.job.grid.today
    return tuning.tune(session, point, None if is_todays else reader.candidate(point).config)


def _without_a_pick(session: Session, reader: Reader, evidence: Evidence) -> tuning.Finding | None:
    """Nothing fits, unless the cause is not memory. Replay says what the smallest would need."""
    if not any(tried.ending in ("ok", "oom") for tried in evidence.tried.values()):
        what = "No point works: each one failed, or gave a loss that is not finite."
        raise session.broken(reader.surveys()[0], what)
    smallest = min(evidence.working, key=lambda tried: tried.needed_bytes, default=None)
    if smallest is None:
        return None
    found = tuning.predict(session, recording.record(session, smallest.point), smallest.point)
    return replace(found, decision=replace(found.decision, winner=None))
