"""Times the pick against today's point again, at the end of a search and for `verify`."""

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


def todays_order(job: Job, config: Config) -> Order:
    """As the job runs today: with nothing recorded, and on the whole card."""
    today, uncapped = Candidate(config, job.grid.today), {"memory_limit_bytes": None}
    return Order("confirm", (today,), job.steps, "Timing today's point", overrides=uncapped)


def speedup(session: Session, point: Parameters) -> Ratio | None:
    """None where either point failed."""
    job = session.job
    runs = tuple(
        Sighting(run.candidate.parameters, step_seconds=step_seconds(run, job.steps))
        for run in session.journal.observations()
        if run.ok and (run.exported_script or run.candidate.parameters == job.grid.today)
    )
    evidence = Evidence(job.grid, runs, None, job.max_slowdown)
    return decision.speedup(evidence, point) if point in evidence.tried else None
