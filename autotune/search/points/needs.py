"""The memory that a point needs, from one run of it and what replay adds for free."""

from __future__ import annotations

from typing import NamedTuple

from autotune.model.journal import Observation
from autotune.search import spilling
from autotune.search.points import headroom
from autotune.search.session import Session


class Need(NamedTuple):
    peak_bytes: int | None = None  # On the card, under the allocator that needs least.
    headroom_bytes: int = 0
    netted_bytes: int = 0  # What a rare step would put on the host, on a card of just that size.


def of(session: Session, run: Observation, limit_bytes: int | None, net_bytes: int) -> Need:
    """`net_bytes` of host memory may take what a rare step needs beyond the card."""
    job, point, traces = session.job, run.candidate.parameters, session.traces_of(run)
    peak_bytes = run.peak_reserved_bytes + run.peak_spilled_bytes
    room_bytes, usual_bytes = headroom.outlook(traces)
    netted_bytes = 0
    if job.headroom:
        room_bytes = job.headroom.above(run.peak_requested_bytes)
    elif net_bytes:
        netted_bytes = min(room_bytes - usual_bytes, net_bytes)
        room_bytes -= netted_bytes
    if traces and not any(rank.trace_problem for rank in run.result.ranks):
        configs = spilling.lean_configs(job.space.for_torch(traces[0].torch_version))
        own, *lean = session.replays(traces, point, None).get([run.candidate.text, *configs])
        unseen = max(peak_bytes - own.peak_reserved_bytes, 0)
        peak_bytes = min(peak_bytes, *(entry.peak_reserved_bytes + unseen for entry in lean))
        # Under a cap an allocator empties its cache, and may then fit in less.
        cap = (limit_bytes or 0) - room_bytes
        if own.peak_requested_bytes + unseen <= cap < peak_bytes:
            capped = session.replays(traces, point, cap - unseen).get(configs)
            sizes = (entry.peak_reserved_bytes + unseen for entry in capped if not entry.oom)
            peak_bytes = min(sizes, default=peak_bytes)
    return Need(peak_bytes + min(room_bytes, 0), max(room_bytes, 0), netted_bytes)
