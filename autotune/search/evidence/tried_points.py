"""What the runs so far say about each point of the job: its fate, its speed and its memory."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from autotune.configs import DEFAULT, Config
from autotune.jobfile import Job
from autotune.model.candidate import Candidate, Parameters
from autotune.model.journal import Observation
from autotune.model.result import Ratio
from autotune.search.evidence import (
    counted_work,
    endings,
    epochs,
    ignored_parameters,
    phases,
    speedup,
    step_time,
)
from autotune.search.evidence.endings import Ending
from autotune.search.evidence.speedup import Speed

_Value = tuple[str, str]  # A parameter's name, and its value.

_LUCKY = 1.15  # Surveys that were so much faster than the repeats do not choose alone.


class Need(NamedTuple):
    """The memory that one run shows its point to need."""

    peak_bytes: int = 0  # Under the setting that needs least. If it ran out, at least so much.
    headroom_bytes: int = 0
    netted_bytes: int = 0  # What a rare step needs beyond both, and `spill` would take.
    may_fit: bool = False  # It ran out, but another setting may do.
    is_seen: bool = False  # The headroom is no estimate: a later run needed it.

    @property
    def needed_bytes(self) -> int:
        return self.peak_bytes + self.headroom_bytes


@dataclass(frozen=True, eq=False)
class Tried:
    """What the runs of one point show."""

    point: Parameters
    surveys: list[Observation]  # The runs by which points are chosen.
    repeats: list[Observation]  # Those that record nothing, and only check a choice.
    ending: Ending
    reason: str
    need: Need
    chosen_by: Speed | None = None  # From the surveys, as a rule.
    speed: Speed | None = None  # The one to report: from the repeats, where there are any.
    # It is the point again, under `recompute:on_demand`. Its need is that with all recomputed.
    on_demand: bool = False
    epoch_check_steps: int = 0  # If `speed` is from checks of two epochs, their length.


def without_keeping(
    runs: Sequence[Observation], point: Parameters, today: Candidate
) -> list[Observation]:
    """A point's runs, but for those that tried `recompute:on_demand`."""
    own = (run for run in runs if run.candidate.parameters == point)
    return [run for run in own if run.candidate == today or not run.candidate.config.on_demand]


@dataclass(frozen=True)
class Points:
    """What the runs so far show about all points."""

    job: Job
    runs: Sequence[Observation]
    need_of: Callable[[Observation], Need]
    limit_bytes: int | None = None  # None on the CPU, where every point fits.
    todays_setting: Config = field(default_factory=lambda: Config(DEFAULT))
    last_resort: str | None = None  # The setting for a point that torch's cannot fit.
    unfit: Collection[Parameters] = ()  # No setting could run these within the limit after all.
    keeping: Config | None = None  # The setting that recomputes on demand, if it may be tried.
    _endings: dict[int, tuple[Ending, str]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def tried(self) -> dict[Parameters, Tried]:
        """The points that have run, in the order of their first runs."""
        surveyed = dict.fromkeys(run.candidate.parameters for run in self.surveys())
        return {point: self._over_epochs(self._read(point)) for point in surveyed}

    @cached_property
    def on_demand(self) -> dict[Parameters, Tried]:
        """The points that have also run under `keeping`."""
        able = filter(self.may_keep, self.tried.values())
        read = filter(None, map(self._read_on_demand, able))
        return {one.point: self._over_epochs(one) for one in read}

    def may_keep(self, tried: Tried) -> bool:
        """Whether it checkpoints blocks that `keeping` could keep, and does not do so today."""
        does_so = tried.on_demand or self.keeps_today(tried.point)
        is_open = self.keeping and tried.ending == "ok" and not does_so
        return bool(is_open) and any(run.checkpoints for run in tried.surveys)

    def is_slowed_by_recording(self, point: Parameters) -> bool:
        """Whether its surveys hide its speed: while they record, no activation is kept or moved."""
        keeps, worked = self.keeps_today(point), (run for run in self.surveys(point) if run.ok)
        return any(run.peak_spilled_bytes or (keeps and run.checkpoints) for run in worked)

    def keeps_today(self, point: Parameters) -> bool:
        """Whether it is today's point, and today's setting already recomputes on demand."""
        return self.todays_setting.on_demand and point == self.job.grid.today

    @cached_property
    def plain_twins(self) -> dict[Parameters, Parameters]:
        """Each point that checkpoints, with the same point that does not.

        The value that checkpoints is known once two runs differ in it alone, or also in the batch.
        """
        grid = self.job.grid
        choices = {p: frozenset(x for x in p if x[0] in grid.choices) for p in grid.points}
        named = {values: point for point, values in choices.items()}
        return {
            point: twin
            for on, off in self._checkpointing_switches()
            for point, values in choices.items()
            if on <= values and (twin := named.get(values - on | off))
        }

    def _checkpointing_switches(self) -> Iterator[tuple[set[_Value], set[_Value]]]:
        """Yields each value that alone turned checkpointing on, with the one that it replaced."""
        names = self.job.grid.choices.keys() - {self.batch_parameter}
        worked = [run for run in self.surveys() if run.ok]
        for ours, theirs in itertools.permutations(worked, 2):
            on, off = ({x for x in r.candidate.parameters if x[0] in names} for r in (ours, theirs))
            if ours.checkpoints and not theirs.checkpoints and len(on - off) == 1:
                yield on - off, off - on

    @cached_property
    def phase_seconds(self) -> float | None:
        """The most that a recurring evaluation or save cost, if step times include those.

        They do once a run has seen them recur, and every point has met one.
        """
        whole = self._counting(self.surveys())
        recurring = (run for run in self.runs if run.ok and phases.recur(run))
        costs = (max(step_time.timed(run).aside.values(), default=0) for run in recurring)
        return max(costs, default=None) if all(map(phases.may_recur, whole)) else None

    @cached_property
    def epoch_check(self) -> tuple[Ending | None, str]:
        """How today's first check of two epochs ended, if it has had one, and why."""
        return next(map(self._ending, self._todays_checks), (None, ""))

    @property
    def checks_epochs(self) -> bool:
        """Whether checks last two epochs. Today's goes first, so no rival is blamed for the job."""
        return self.epoch_check[0] == "ok"

    @property
    def owes_epoch_check(self) -> bool:
        return not self.epoch_check[0] and epochs.are_short(self.job, self.today.surveys[-1])

    def steps_of_a_check(self, point: Parameters) -> int:
        """Two epochs if they are short, or else enough to see an evaluation or a save recur."""
        if self.checks_epochs:
            return epochs.steps_of_a_check(self.job, self.tried[point].surveys[-1])
        return self.job.step_limit if any(run.has_phases for run in self.runs) else self.job.steps

    def checks(self, tried: Tried) -> list[Observation]:
        """A point's repeats. Once checks last two epochs, only those that did."""
        return [r for r in tried.repeats if not self.checks_epochs or epochs.is_check(self.job, r)]

    def lacks_epoch_check(self, tried: Tried) -> bool:
        """Whether its speed is of its first steps, and so does not compare with today's."""
        return bool(tried.speed and self.today.epoch_check_steps and not tried.epoch_check_steps)

    @cached_property
    def batch_parameter(self) -> str | None:
        return counted_work.batch_parameter(self.job, self.surveys())

    @property
    def all(self) -> list[Tried]:
        return [*self.tried.values(), *self.on_demand.values()]

    @property
    def today(self) -> Tried:
        return self.tried[self.job.grid.today]

    @property
    def working(self) -> list[Tried]:
        return [tried for tried in self.all if tried.ending == "ok"]

    def samples(self, point: Parameters) -> float:
        """Those of a step: as counted against today's, or else as `samples_per_step` says."""
        pairs = zip(self._todays_surveys, (r for r in self.surveys(point) if r.ok), strict=False)
        found = (counted_work.samples_of(self.job, today, run) for today, run in pairs)
        return next(found, self.job.grid.samples[point])

    def speedup(self, tried: Tried) -> Ratio | None:
        """A point's speed over today's. None if either was never timed."""
        theirs = self.today.speed
        return speedup.over(tried.speed, theirs) if tried.speed and theirs else None

    def is_counted(self, tried: Tried) -> bool:
        """Whether its work could be held against today's."""
        return all(counted_work.counted(each.surveys[-1]) for each in (tried, self.today))

    def contradiction(self) -> str | None:
        """Says which parameter did not take effect, if any."""
        if not (today := self._counting(self._todays_surveys)):
            return None
        runs = self._counting(self.surveys())
        found = (ignored_parameters.contradiction(self.job, today[0], run) for run in runs)
        return next(filter(None, found), None)

    def unconfirmed_samples(self) -> str | None:
        """A warning if the counted work does not bear out the samples of a step."""
        worked = [run for run in self.surveys() if run.ok]
        return ignored_parameters.unconfirmed_samples(self.job, worked)

    def surveys(self, point: Parameters | None = None) -> list[Observation]:
        """The recording runs of one point, or of all that the job file still has."""
        wanted = self.job.grid.samples if point is None else [point]
        traced = (run for run in self.runs if run.purpose in ("survey", "record"))
        return [run for run in traced if run.candidate.parameters in wanted]

    def _repeats(self, point: Parameters) -> list[Observation]:
        """The runs that only time a point, with those from its latest export."""
        own = without_keeping(self.runs, point, Candidate(self.todays_setting, self.job.grid.today))
        exports = [run.exported_script for run in own if run.exported_script and run.ok]
        return [r for r in own if r.purpose == "repeat" or r.exported_script in exports[-1:]]

    def _read(self, point: Parameters) -> Tried:
        surveys, repeats = self.surveys(point), self._repeats(point)
        ran = [run for run in surveys if run.ok] or surveys[-1:]
        ending, reason = self._first_fault(ran)
        need = max(map(self.need_of, ran), key=lambda need: need.needed_bytes)
        if ending != "ok":
            return Tried(point, surveys, repeats, ending, reason, need)
        first, again = self._timed(ran), self._timed(repeats)
        # Recording slows a point that the host bounds, so none goes without it unless today's does.
        today = self.job.grid.today
        is_fair = self._timed(self._repeats(today)) or not self._timed(self.surveys(today))
        samples, both = self.samples(point), [*again, *first]
        if again and self.is_slowed_by_recording(point):
            first, both = again[:1], again
        chosen_by = Speed(samples, first, both)
        if again and point != today:
            chosen_by = self._reconsidered(chosen_by, again)
        if point in self.unfit:
            return Tried(point, surveys, repeats, "oom", "Its final run ran out.", need, chosen_by)
        speed = Speed(samples, (is_fair and again) or first, both)
        return Tried(point, surveys, repeats, ending, reason, need, chosen_by, speed)

    def _reconsidered(self, surveyed: Speed, repeats: list[step_time.Timed]) -> Speed:
        """The speed by which a point is chosen, once it has repeats."""
        if replace(surveyed, counted=repeats).rate * _LUCKY < surveyed.rate:
            return replace(surveyed, counted=surveyed.runs)
        # A rival that recomputes on demand was not slowed by recording either.
        has_rival = any(run.candidate.config == self.keeping for run in self.runs)
        unrecorded = replace(surveyed, counted=repeats[:1])
        return unrecorded if has_rival and unrecorded.rate > surveyed.rate else surveyed

    def _read_on_demand(self, usual: Tried) -> Tried | None:
        """Judges a point under `keeping`: its first run chooses it, and the others check."""
        own = [run for run in self.runs if run.candidate.parameters == usual.point]
        if not (own := [run for run in own if run.candidate.config == self.keeping]):
            return None
        ending, reason = self._first_fault(own)
        tried = Tried(usual.point, own[:1], own[1:], ending, reason, usual.need, on_demand=True)
        if ending != "ok":
            return tried
        samples, timed = self.samples(usual.point), self._timed(own)
        first, later = Speed(samples, timed[:1], timed), Speed(samples, timed[1:] or timed, timed)
        return replace(tried, chosen_by=first, speed=later)

    def _over_epochs(self, tried: Tried) -> Tried:
        """Gives a point the speed or the fault that its checks of two epochs showed.

        Today's keeps the speed of its first steps until another point has passed one.
        """
        late = (  # A final run that fails in its first steps is its setting's fault.
            run
            for run in self.runs
            if run.purpose == "final" and not run.ok and run.steps_done >= self.job.steps
            if run.candidate.parameters == tried.point
            if (run.candidate.config == self.keeping) == tried.on_demand
        )
        checks = [run for run in (*tried.repeats, *late) if epochs.is_check(self.job, run)]
        if not (checks and tried.speed and self.checks_epochs):
            return tried
        if not (passed := self._counting(checks)):
            ending, reason = self._ending(checks[-1])
            return replace(tried, ending=ending, reason=f"In a longer run: {reason}", speed=None)
        if all(
            r in self._todays_checks for r in self.runs if r.ok and epochs.is_check(self.job, r)
        ):
            return tried
        speed = replace(tried.speed, counted=list(map(epochs.timed, passed)))
        return replace(tried, speed=speed, epoch_check_steps=passed[-1].steps)

    def _timed(self, runs: list[Observation]) -> list[step_time.Timed]:
        whole = [step_time.timed(run, self.job.steps) for run in self._counting(runs)]
        most = self.phase_seconds
        return whole if most is None else [one.with_phases(most) for one in whole]

    @cached_property
    def _todays_surveys(self) -> list[Observation]:
        return [run for run in self.surveys(self.job.grid.today) if run.ok]

    @cached_property
    def _todays_checks(self) -> list[Observation]:
        return [r for r in self._repeats(self.job.grid.today) if epochs.is_check(self.job, r)]

    def _counting(self, runs: list[Observation]) -> list[Observation]:
        return [run for run in runs if self._ending(run)[0] == "ok"]

    def _first_fault(self, runs: list[Observation]) -> tuple[Ending, str]:
        return next((found for found in map(self._ending, runs) if found[0] != "ok"), ("ok", ""))

    def _ending(self, run: Observation) -> tuple[Ending, str]:
        if id(run) not in self._endings:
            checks = self._todays_checks if epochs.is_check(self.job, run) else []
            alike = next((one for one in checks if one.ok), None)
            self._endings[id(run)] = endings.of(self.job, run, self._todays_surveys, alike)
        return self._endings[id(run)]
