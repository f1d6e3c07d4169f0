"""The content of result.json. The terminal, the report and MLflow only read it."""

import math
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, Field

from autotune.configs import Config

FORMAT = 1
CONFIDENCE = 0.98  # Of each interval. A search looks several times, so 95% would err too often.
_NOTABLY = 1.02

Evidence = Literal["measured", "predicted"]
Purpose = Literal["record", "rehearse", "survey", "repeat", "confirm", "inspect", "final"]

Outcome = Literal[
    "baseline",
    "accepted",
    "larger",  # Not enough of a saving to go on with.
    "slow",  # Fits, but slow.
    "undecided",  # The timing noise left it open.
    "wrong_loss",
    "oom",
    "unsupported",
    "failed",
]

OPEN = ("baseline", "accepted", "undecided")  # It may still win.
BROKEN = ("oom", "unsupported", "failed", "wrong_loss")
REJECTED = (*BROKEN, "slow")

VerdictKind = Literal["bundled", "torch", "one_liner", "keep", "cannot_tell", "nothing_fits"]


class Verdict(BaseModel):
    kind: VerdictKind
    headline: str
    details: list[str] = []


class Ratio(BaseModel):
    """Step time over that of the fastest baseline, with its interval. Above 1 is slower."""

    estimate: float
    low: float
    high: float

    def as_slowdown(self) -> str:
        return f"{self.estimate - 1:+z.1%} ±{(self.high - self.low) / 2:.1%}"


class Judged(BaseModel):
    """A baseline or a finalist. Memory is that of the worst rank, and None where unknown."""

    config: str
    parameters: dict[str, str | int | float] = {}
    evidence: Evidence
    outcome: Outcome
    reason: str = ""
    peak_requested_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    efficiency: float | None = None
    peak_spilled_bytes: int | None = None
    recomputed_share: float | None = None  # Of its blocks, under `recompute:on_demand`.
    highest_reserved_bytes: int | None = None  # In any run of its own, however long.
    # From replay, whatever `evidence` says. None for backends that cannot be replayed.
    predicted_reserved_bytes: int | None = None
    predicted_slowdown: float | None = None
    # From timed runs.
    runs: int = 0
    step_seconds: float | None = None  # The one step time that every output shows for it.
    samples_per_second: float | None = None
    time_ratio: Ratio | None = None
    allocator_share: float | None = None  # Of step time, in the second half of the steps.
    peak_card_used_bytes: int | None = None
    runs_to_settle: int | None = None  # More runs of the job that would settle `undecided`.

    @property
    def peaks_later(self) -> bool:
        """Whether a longer run reserved notably more than the steps that settings compare by."""
        return (self.highest_reserved_bytes or 0) > _NOTABLY * (
            self.peak_reserved_bytes or math.inf
        )


class Baselines(BaseModel):
    default: Judged
    expandable: Judged
    current: Judged | None = None  # The user's own setting, where it is neither of those.

    def all(self) -> list[Judged]:
        return [candidate for _, candidate in self if candidate]


class Screened(BaseModel):
    """One replayed configuration, at its worst rank. Every figure is predicted."""

    config: str
    peak_requested_bytes: int
    peak_reserved_bytes: int
    predicted_slowdown: float | None
    oom: bool = False
    pages_mapped: int = 0
    stream_waits: int = 0
    retries: int = 0  # Times that the cache was flushed to make room.
    peak_spilled_bytes: int = 0
    steps_spilled: int = 0

    @property
    def held_bytes(self) -> int:
        """What is spilled to the host is no saving."""
        return self.peak_reserved_bytes + self.peak_spilled_bytes


class Trial(BaseModel):
    """One run of the job."""

    name: str
    purpose: Purpose
    config: str
    in_turn: list[str] = []  # The settings that took turns in it. It then has no peak or speed.
    parameters: dict[str, str | int | float] = {}
    started_at: float | None = None  # Seconds since 1970.
    status: str  # A model.runs.Status.
    reason: str = ""
    steps: int = 0
    peak_requested_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    peak_card_used_bytes: int | None = None
    step_seconds: float | None = None  # The mean after warm-up; None for untimed runs.
    wall_seconds: float = 0.0
    node: str = ""
    log: str = ""  # Relative to the run folder.


class KnobValue(BaseModel):
    value: str
    peak_reserved_bytes: int | None  # None if it runs out of memory.
    peak_spilled_bytes: int = 0
    predicted_slowdown: float | None

    @property
    def held_bytes(self) -> int:
        return (self.peak_reserved_bytes or 0) + self.peak_spilled_bytes


class KnobEffect(BaseModel):
    """How much one knob moved peak reserved memory in screening."""

    backend: str
    knob: str
    importance: float  # The share of the variance within that backend which the knob explains.
    best_bytes_by_value: dict[str, int]  # The smallest peak reached with each value.
    base_config: str | None = None  # The winner, or else the best replay of that backend.
    alone: list[KnobValue] = []  # Replays of `base_config` with only this knob changed.


class Needs(BaseModel):
    """What a run must have besides the exported variables, if the result is to be applied whole."""

    command: list[str] = []  # The changed parameters that only the command can pass on.
    env: dict[str, str] = {}  # The job's variables that hold a changed parameter.
    files: dict[str, dict[str, str]] = {}  # By a file's path from `folder`, then by key.
    folder: str = ""  # Where the patch applies: the job's folder, unless a file lies outside it.


class Apply(BaseModel):
    variables: dict[str, str]  # The content of best.env.
    fallback: str | None = None  # What a machine without the hook gets, when `best` is bundled.
    parameters: dict[str, str | int | float] = {}
    needs: Needs = Needs()
    patch: str | None = None  # Its file in the run folder, if a settings file changes.
    patch_text: str = Field(default="", exclude=True)  # It may hold a secret of such a file.
    new_keys: dict[str, list[str]] = {}  # Those of `needs.files` that each file lacked.
    secret_keys: dict[str, list[str]] = {}  # Those left out of it. The job file has their values.
    commands: list[str] = []  # Shell lines, each a complete way to run the job with the result.


class TriedPoint(Judged):
    """One choice of the job's parameters, as it ran under `config`.

    The pick is `accepted`, and its `config` is the exported one. Today's point is `baseline`,
    unless it is the pick or failed.
    """

    label: str
    samples_per_step: float
    needed_bytes: int | None = None  # Its peak under `config`, plus `headroom_bytes`.
    # The same under the allocator that needs least, by replay. This decides whether it fits.
    least_bytes: int | None = None
    headroom_bytes: int | None = None
    on_demand: bool = False  # The same parameters again, with `recompute:on_demand`.
    epoch_check_steps: int = 0  # If its speed is from a check of two epochs, the steps it could do.
    stopped_early: bool = False  # Only in stored results: its figures rest on a few steps.


def fastest_for_their_memory(points: Iterable[TriedPoint]) -> list[TriedPoint]:
    """The points that no smaller one matches in speed, by rising memory."""
    sized = (one for one in points if one.needed_bytes and one.samples_per_second)
    front: list[TriedPoint] = []
    for one in sorted(sized, key=lambda one: (one.needed_bytes, -(one.samples_per_second or 0))):
        if not front or (one.samples_per_second or 0) > (front[-1].samples_per_second or 0):
            front.append(one)
    return front


_FAULTS = {"oom": "does not fit", "wrong_loss": "loss not finite", "failed": "rejected"}


class Tuning(BaseModel):
    """The search over the job's parameters. On the CPU it has no memory figures."""

    speedup: Ratio | None  # The pick's samples per second over today's. Above 1 is faster.
    points: list[TriedPoint]
    front: list[TriedPoint]  # By rising memory and speed, past the limit too.
    largest: TriedPoint | None  # Of those that were tried and fit, by memory.
    limit_bytes: int | None
    points_in_all: int
    searched: list[str] = []  # The parameters with several values. The others follow from them.
    allocator: Verdict | None = None  # Of the search for the pick's allocator, in full.

    @property
    def points_tried(self) -> int:
        return sum(not point.on_demand for point in self.points)

    def lacks_only_headroom(self, point: TriedPoint) -> bool:
        needed, room = point.least_bytes or 0, point.headroom_bytes or 0
        return needed - room <= (self.limit_bytes or needed) < needed

    def lacks_epoch_check(self, point: TriedPoint) -> bool:
        return not point.epoch_check_steps and any(one.epoch_check_steps for one in self.points)

    def remark(self, point: TriedPoint) -> str:
        """What stands against a point, in the words of every output."""
        if point.outcome == "oom" and self.lacks_only_headroom(point):
            return "no headroom"
        otherwise = "first steps only" if self.lacks_epoch_check(point) else ""
        return _FAULTS.get(point.outcome, otherwise)


class TimeUse(BaseModel):
    """Where the winner's step time goes, as shares of a step. None is unknown."""

    loader_share: float | None = None  # The host waits for torch's DataLoader.
    loader_workers: int | None = None
    loader_pins: bool | None = None
    aside_share: float | None = None  # What evaluations and saves add to the other steps' time.
    counts_phases: bool = False  # The result's step times include them.
    gpu_idle_share: float | None = None  # No kernel runs, whatever the cause.


class Tracking(BaseModel):
    tracking_uri: str = ""  # Without its password.
    run_id: str | None = None  # None until the server has been reached.
    experiment_id: str | None = None


class SearchResult(BaseModel):
    format: int = FORMAT
    evidence: Evidence
    verdict: Verdict
    best: Judged | None  # None only when nothing fits.
    baselines: Baselines
    finalists: list[Judged] = []
    warnings: list[str] = []
    apply: Apply | None = None
    unproven: bool = False  # The winner's speed rests on an estimate, or on uncounted work.

    name: str = ""
    job_file: str = ""
    run_folder: str = ""
    command: str | None = None
    device_name: str | None = None
    processor: str | None = None  # The CPU of the machine that ran the job.
    torch_version: str | None = None
    installed_torch: str | None = None  # On the machine that searched. A trace's may differ.
    gpus: int = 0
    goal: str | None = None
    max_slowdown: float = 0.01
    min_gain: float = 0.005
    confidence: float = CONFIDENCE
    memory_limit_bytes: int | None = None
    smallest_limit_bytes: int | None = None  # When nothing fits: the limit that would do.
    needs_at_least_bytes: int | None = None  # In its place, where the trace is cut short.
    spill_needed_bytes: int | None = None  # When nothing fits: the `spill` that would do.
    sizes_itself: bool = False  # The job shrinks its work when memory runs out.
    seeded: bool | None = None  # Whether repeated runs asked for the same sizes.
    steps_seen: int = 0
    resumed_trials: int = 0
    mlflow: Tracking = Tracking()

    traces: list[str] = []  # One per rank, the worst first. Relative to the run folder.
    diagnosis: dict[str, Any] = {}
    time_use: TimeUse | None = None
    tuning: Tuning | None = None  # Only for a job with `parameters`.
    trials: list[Trial] = []
    knobs: list[KnobEffect] = []
    configs_screened: int = 0
    screened: list[Screened] = []

    @property
    def next_command(self) -> str | None:
        """The line that applies the result, unless the verdict is to leave the job as it is."""
        today = self.baselines.current
        is_replayed = self.evidence == "predicted" and not self.tuning
        is_uncompared = is_replayed and today and not Config(today.config).replayable
        if not self.apply or self.verdict.kind == "keep" or is_uncompared:
            return None
        return next(iter(self.apply.commands), None)

    def candidates(self) -> list[Judged]:
        return [*self.baselines.all(), *self.finalists]
