"""A point's run beside today's, for the rules that compare the two."""

from dataclasses import dataclass
from functools import cached_property

from autotune.model.journal import Observation
from autotune.model.runs import RankResult
from autotune.search.evidence.counted_work import Work, counted


@dataclass(frozen=True)
class RunPair:
    """Each tuple has today's first."""

    today: Observation
    run: Observation

    @property
    def runs(self) -> tuple[Observation, Observation]:
        return self.today, self.run

    @property
    def ranks(self) -> tuple[RankResult, RankResult]:
        """The first rank of each."""
        return self.today.result.ranks[0], self.run.result.ranks[0]

    @cached_property
    def works(self) -> tuple[Work, Work] | None:
        """The work of a step, if it could be counted in both."""
        before, after = map(counted, self.runs)
        return (before, after) if before and after else None

    @property
    def ratio(self) -> float:
        """The backward passes of the run's step over today's, or 1 if either is not known."""
        theirs, ours = (work.passes for work in self.works) if self.works else (0, 0)
        return ours / theirs if theirs else 1

    @property
    def shared_steps(self) -> int:
        return min(self.today.steps_done, self.run.steps_done)
