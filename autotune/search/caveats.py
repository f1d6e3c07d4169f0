"""What a reader should know before trusting a result. Each warning names a next step."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.configs import Config
from autotune.model.result import Judged
from autotune.search.stages import Search
from autotune.search.standing import Standing
from autotune.units import format_size

_FEW_STEPS = 10
_RISE = 0.01


def of_prediction(search: Search, best: Judged) -> Iterator[str]:
    entry = search.screened[best.config]
    if entry.predicted_slowdown is None:
        yield "The trace has no step times, so speed was not weighed. Confirm this on a GPU."
    elif entry.predicted_slowdown > search.job.max_slowdown:
        yield (
            f"Its driver calls would take {entry.predicted_slowdown:.1%} of step time, and no "
            "baseline that fits does much better. With more memory the job would be faster."
        )
    if entry.stream_waits:
        yield (
            f"Memory passes between streams {entry.stream_waits} times, and replay cannot price "
            "those waits. Confirm this on a GPU."
        )
    if search.current not in search.screened:
        yield f"Your present setting, `{search.current}`, can only be compared on a GPU."
    backends = dict.fromkeys(branch.backend for branch in search.job.space.branches)
    skipped = [f"`{name}`" for name in backends if not Config(f"backend:{name}").replayable]
    if skipped and not search.job.space.bundled:
        yield f"Your space holds {', '.join(skipped)}, which can only be compared on a GPU."
    if search.traces[0].failed_request_bytes:
        yield "The trace ends where the job ran out of memory. The rest of it may need more."
    if 0 < search.traces[0].steps < _FEW_STEPS:
        yield f"The trace ends after step {search.traces[0].steps}. Later ones may need more."


def of_measurement(search: Search, standing: Standing, best: Judged) -> Iterator[str]:
    if not standing.seeded:
        yield (
            "The job is unseeded: its runs asked for different sizes. Efficiency was compared "
            "instead of peaks, and timing is noisier. Add `seed: 0` to the job file to seed it."
        )
    if not standing.loss_seen:
        yield "No loss was seen, so it was not checked. Compare your next run with an old one."
    elif not standing.references:
        yield "No baseline ran to the end, so the loss was only checked for being finite."
    if best.outcome == "slow":
        yield "Only a slow configuration fits. With more memory the job would be faster."
    limit = search.job.memory_limit
    if limit and (best.peak_card_used_bytes or 0) > limit:
        outside = format_size((best.peak_card_used_bytes or 0) - (best.peak_reserved_bytes or 0))
        yield (
            f"`memory_limit` caps the allocator, and another {outside} was in use outside it. For "
            "a real card of that size, lower the limit by as much."
        )
    yield from _coverage(search, best)


def _coverage(search: Search, best: Judged) -> Iterator[str]:
    own = [run.result for run in search.runs.done if run.result.config == best.config]
    ranks = [rank for result in own if result.status == "ok" for rank in result.ranks]
    peaks = max(
        (r.reserved_bytes_per_step for r in ranks), key=lambda p: (len(p), p[-1:]), default=[]
    )
    if not peaks:
        yield "No optimizer step was seen, so whole runs were timed. Mark the steps in the job."
    elif peaks[-1] > peaks[(len(peaks) - 1) * 2 // 3] * (1 + _RISE):
        yield (
            f"The peak was still rising: {format_size(peaks[-1])} after {len(peaks)} steps, from "
            f"{format_size(peaks[(len(peaks) - 1) * 2 // 3])} two thirds of the way. Leave room, "
            "or raise `steps`."
        )
    if any(rank.ooms for rank in ranks):
        yield "The job caught out-of-memory errors and went on, so its work may depend on memory."
