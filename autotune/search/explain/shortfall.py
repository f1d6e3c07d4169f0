"""When nothing fits: how much memory would do."""

from __future__ import annotations

from autotune import replay
from autotune.configs import EXPANDABLE, Config
from autotune.model.result import SearchResult
from autotune.search.tuning import Finding


def add(result: SearchResult, found: Finding) -> None:
    """Replay cannot say where the job failed after its trace, or for a cause outside it."""
    recorded, screen = found.recorded, found.screen
    if recorded.cut_short:
        result.needs_at_least_bytes = recorded.needed_bytes
    elif all(entry.oom for entry in screen.plan.screened.values()):
        # These are always screened, so a search with the limit finds at least one of them.
        firsts = (text for branch in screen.space.branches for text in branch.first(1))
        result.smallest_limit_bytes = min(
            max(replay.smallest_capacity(trace, config) for trace in recorded.traces)
            for config in map(Config, dict.fromkeys((EXPANDABLE, *firsts)))
            if config.replayable
        )
