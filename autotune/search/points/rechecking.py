"""What `verify` adds for a job with parameters: the pick's point, and its speed-up as it is now."""

from __future__ import annotations

from autotune.configs import Config
from autotune.errors import BadInput
from autotune.jobfile import Job
from autotune.model import points
from autotune.model.candidate import Candidate, Parameters
from autotune.model.result import Judged, Ratio
from autotune.search.points import decision
from autotune.search.points.evidence import Evidence, Sighting
from autotune.search.points.reading import step_seconds
from autotune.search.propose.orders import Order
from autotune.search.session import Session


def point_of(job: Job, judged: Judged) -> Parameters:
    """A result without parameters stands for today's point."""
    wanted = {name: str(value) for name, value in judged.parameters.items()}
    for point in job.grid.points:
        if not wanted or dict(point) == wanted:
            return point
    raise BadInput(
        f"{job.path}: its `parameters` no longer give the point of the export, "
        f"{points.label(tuple(wanted.items()))}. Restore them, or search again."
    )


def todays_order(job: Job, today: Judged) -> Order:
    candidate = Candidate(Config(today.config), job.grid.today)
    return Order("survey", (candidate,), job.steps, "Timing today's point")


def speedup(session: Session, point: Parameters) -> Ratio | None:
    """None where either point failed."""
    job = session.job
    runs = tuple(
        Sighting(run.candidate.parameters, step_seconds=step_seconds(run, job.steps))
        for run in session.journal.observations()
        if run.ok and (run.exported_script or run.purpose == "survey")
    )
    evidence = Evidence(job.grid, runs, None, job.max_slowdown)
    return decision.speedup(evidence, point) if point in evidence.tried else None
