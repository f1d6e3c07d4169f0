"""Turns the journal's runs into evidence about points."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from autotune.configs import DEFAULT, EXPANDABLE, Config
from autotune.model.candidate import Candidate, Parameters
from autotune.model.journal import Observation
from autotune.search import spilling
from autotune.search.points import headroom, needs
from autotune.search.points.evidence import Evidence, Sighting, usual_step_seconds
from autotune.search.present import FRACTION
from autotune.search.session import Session

TOO_SHORT = "The job ended before a step could be timed. It may need more data."

_WASTE = 0.03  # A run that failed with this much of the limit free might fit another allocator.


class Reader:
    def __init__(self, session: Session, may_spill: bool = True) -> None:
        self._session, self._job = session, session.job
        self._read: dict[str, Sighting] = {}
        lean = spilling.lean_configs(self._job.space.for_torch(None))
        self._vmm = next((text for text in lean if "backend:vmm" in text), None)
        # Collectives on host pages are untested, so no pick for several GPUs rests on them.
        has_net = may_spill and self._vmm and self._job.gpus * self._job.nodes == 1
        self.net_bytes = self._job.spill if has_net else 0

    def surveys(self, point: Parameters | None = None) -> list[Observation]:
        """Those of today's grid. One that a neighbour spoilt says nothing about its point."""
        return [
            run
            for run in self._session.journal.observations(point)
            if run.purpose == "survey" and run.candidate.parameters in self._job.grid.samples
            if not (run.result.failure and run.result.failure.kind == "neighbour")
        ]

    def evidence(self, unfit: Collection[Parameters] = ()) -> Evidence:
        """`unfit` names points that no allocator could run within the limit after all."""
        sightings = (self._with_longer_runs(run) for run in self.surveys())
        runs = tuple(replace(run, ending="oom") if run.point in unfit else run for run in sightings)
        return Evidence(self._job.grid, runs, self.limit_bytes(), self._job.max_slowdown)

    def as_today(self) -> Candidate:
        """Today's point under the user's backend."""
        point = self._job.grid.today
        return Candidate(self._session.present.instead_of(self.candidate(point).config), point)

    def checks_of_today(self) -> list[Observation]:
        """Runs of today's point under its own setting that recorded nothing."""
        today = self.as_today()
        runs = self._session.journal.observations(today.parameters)
        return [run for run in runs if run.purpose == "confirm" and run.candidates == (today,)]

    def with_checks(self, evidence: Evidence, pick: Parameters) -> Evidence:
        """Recording slows a point that the host bounds, so both sides go without it or neither."""
        today = self._job.grid.today
        finals = [run for run in self._session.journal.observations(pick) if run.purpose == "final"]
        has_rival = pick != today and evidence.tried[today].timed
        sides = [finals, self.checks_of_today()] if has_rival else [finals]
        sides = [[run for run in side if run.ok] for side in sides]
        checks = (
            Sighting(
                run.candidate.parameters, "ok", step_seconds(run, self._job.steps), is_check=True
            )
            for side in sides
            for run in side
            if all(sides)
        )
        return replace(evidence, sightings=(*evidence.sightings, *checks))

    def candidate(self, point: Parameters) -> Candidate:
        """What a point runs under next: what has worked for it, or else one that has not failed."""
        runs = self.surveys(point)
        if worked := next((run for run in runs if run.ok), None):
            return worked.candidate
        if runs and not runs[-1].ran_out:  # The allocator may have been the cause.
            return Candidate(Config(self._todays()), point)
        failed, choices = {run.candidate.text for run in runs}, self._allocators(point)
        return Candidate(Config(next((c for c in choices if c not in failed), choices[-1])), point)

    def limit_bytes(self) -> int | None:
        """The least of `memory_limit`, the user's memory fraction, and what the card leaves."""
        ranks = [rank for run in self.surveys() for rank in run.result.ranks if rank.card_bytes]
        if not ranks:
            return self._job.memory_limit if self._job.gpus else None
        card_bytes = min(rank.card_bytes for rank in ranks)
        outside = (rank.peak_card_used_bytes - rank.peak_reserved_bytes for rank in ranks)
        room_bytes = card_bytes - min((size for size in outside if size > 0), default=0)
        share = float(self._session.present.kept.get(FRACTION, 1))
        return min(room_bytes, int(share * card_bytes), self._job.memory_limit or card_bytes)

    def _todays(self) -> str:
        """Only a run under torch's own allocator is sure to leave a trace."""
        present = self._session.present.config
        return present.text if present.backend == "native" else DEFAULT

    def _allocators(self, point: Parameters) -> list[str]:
        """Today's point runs as it does today, and the others under expandable segments.

        Not if those have only ever crashed: some jobs and machines cannot have them.
        """
        if not self._job.gpus:
            return [self._todays()]
        ran = {run.ok or run.ran_out for run in self.surveys() if run.candidate.text == EXPANDABLE}
        own = [self._todays()] * (point == self._job.grid.today or ran == {False})
        last = spilling.plainest(self.net_bytes).text if self.net_bytes else self._vmm
        return list(dict.fromkeys(filter(None, (*own, EXPANDABLE, last))))

    def _with_longer_runs(self, run: Observation) -> Sighting:
        """The pick's later runs have more steps, and may meet a batch beyond its headroom."""
        if run.name not in self._read:
            self._read[run.name] = self._look_at(run)
        seen = self._read[run.name]
        later = (
            one.peak_requested_bytes
            for one in self._session.journal.observations(seen.point)
            if one.ok and one.purpose == "final"
        )
        if not (run.ok and self._job.gpus) or seen.netted_bytes:
            return seen
        longer_bytes = max(later, default=0) - run.peak_requested_bytes
        return replace(seen, headroom_bytes=max(seen.headroom_bytes, longer_bytes))

    def _look_at(self, run: Observation) -> Sighting:
        point, failure = run.candidate.parameters, run.result.failure
        if run.ran_out:
            return self._ran_out(run)
        if failure:
            may_pass = failure.scope == "run" or run.candidate.text != self._todays()
            return Sighting(point, "failed", may_pass=may_pass)
        if self._has_wrong_loss(run):
            return Sighting(point, "wrong_loss", reason="Its loss was not finite.")
        if not (seconds := step_seconds(run, self._job.steps)):
            return Sighting(point, "failed", reason=TOO_SHORT)
        need = needs.Need()
        if self._job.gpus:
            need = needs.of(self._session, run, self.limit_bytes(), self.net_bytes)
        steps = max(len(rank.step_seconds) for rank in run.result.ranks)
        return Sighting(point, "ok", seconds, *need, run.result.stopped_early, steps=steps)

    def _ran_out(self, run: Observation) -> Sighting:
        point, traces = run.candidate.parameters, self._session.traces_of(run)
        at_least = max(
            (trace.peak_requested_bytes for trace in traces), default=0
        )  # With that request.
        is_today = (
            point == self._job.grid.today
        )  # The speed-up rests on it, so it gets every chance.
        room_bytes = (1 if is_today else 1 - _WASTE) * (self.limit_bytes() or math.inf)
        if traces and traces[0].steps >= headroom.LEAST_STEPS:  # Its usual batch fits.
            room_bytes += self.net_bytes
        has_next = run.candidate.text != self._allocators(point)[-1]
        may_pass = has_next and at_least < room_bytes and (is_today or at_least > 0)
        return Sighting(point, "oom", peak_bytes=at_least or None, may_pass=may_pass)

    def _has_wrong_loss(self, run: Observation) -> bool:
        """Where today's point overflows and recovers, as float16 jobs do, only the end counts."""
        today = self.surveys(self._job.grid.today)
        losses = (loss for one in today for rank in one.result.ranks for loss in rank.losses)
        start = 0 if all(map(math.isfinite, losses)) else -1
        return not all(math.isfinite(x) for rank in run.result.ranks for x in rank.losses[start:])


def step_seconds(run: Observation, steps: int) -> float | None:
    """Over the first `steps`, which every run has, since later batches may differ in length."""
    seconds = max((rank.step_seconds[:steps] for rank in run.result.ranks), key=sum, default=[])
    has_ended = len(seconds) < steps and not run.result.stopped_early
    return usual_step_seconds(seconds[:-1] if has_ended else seconds)  # Its last may be partial.
