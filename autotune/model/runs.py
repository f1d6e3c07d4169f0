"""What a trial is asked to do, and what comes back. Both travel through Ray."""

from __future__ import annotations

from pathlib import Path
from typing import Literal, NamedTuple, get_args

from pydantic import BaseModel, ConfigDict, model_validator

from autotune.model.failure import Failure

Mode = Literal["timed", "record", "survey", "inspect"]
Status = Literal["ok", "oom", "unsupported", "overridden", "crashed", "timeout", "lost"]


class Turn(BaseModel):
    """A block of steps under one allocator setting."""

    config: str
    steps: int


class TrialSpec(BaseModel):
    """One run of the user's command. It holds no part of the caller's environment."""

    name: str
    command: str | list[str]  # A string goes to the shell. `{trial_dir}` is filled in.
    cwd: str
    job_env: dict[str, str] = {}
    files: dict[str, str] = {}  # The text that the job sees at each path, absolute or from `cwd`.
    config: str  # What every rank must read back.
    is_config_checked: bool = True  # It is of no account where parameters are searched on the CPU.
    allocator_env: dict[str, str] = {}  # Replaces every inherited allocator variable.
    exported_script: str | None = None  # The text of best.sh, sourced in place of allocator_env.
    # `record` and `inspect` are untimed. `survey` is timed, and leaves a trace without sources.
    mode: Mode = "timed"
    steps: int
    gpus: int = 1
    memory_limit_bytes: int | None = None
    seed: int | None = None
    timeout_seconds: float
    # Timing in turn. `config` is the first turn's, and the last turn lasts until `steps`.
    turns: list[Turn] = []
    keep_caches: bool = False  # Between turns, flush only where two of torch's settings meet.
    stop_on_bad_loss: bool = False  # Stop early after two losses in a row that are not finite.
    writable: list[str] = []  # Paths that the job may change, absolute or from `cwd`.
    network: bool = False  # It may reach other machines than its own nodes.
    precopied: list[str] = []  # Where earlier starts found that a copy must be made beforehand.
    nodes: int = 1  # `gpus` counts those of one node.


class Progress(BaseModel):
    """A trial under way. Its log grows as it runs."""

    name: str
    step: int  # Steps that every rank has ended. 0 during start-up.
    steps: int
    seconds: float  # Since the command started.
    step_seconds: float | None = None  # The mean of the later steps, by the host's clock.
    log: Path | None = None


class Inspection(BaseModel):
    """What the untimed probes saw in one rank."""

    live_bytes_per_step: list[int] = []  # At each step's end, after Python's collector ran.
    collected_bytes_per_step: list[int] = []  # What each of those collections freed.
    collect_seconds: float = 0.0  # The median cost of one collection.
    pageable_upload_bytes_per_step: int = 0
    pageable_download_bytes_per_step: int = 0
    pinning_saves_seconds_per_step: float = 0.0  # From bandwidths measured on that machine.
    unseen: str = ""  # What the inspection could not see, as a sentence.


class GradientNotes(NamedTuple):
    """What reached an optimizer's first updates."""

    sizes: list[float]  # Of a few tensors, before clipping.
    kept_share: float  # Of the passes' gradients, what the job did not remove between them.
    shrunk_by: float = 1  # After the last pass, by the job's own code.
    averages_each_pass: bool = False  # A running average of the weights moves between passes.
    average_periods: tuple[float, ...] = ()  # The updates between the moves of each such average.


class MatrixWidth(NamedTuple):
    """The columns of a matrix near the loss."""

    place: int  # A digest of the operations from there to the loss. Matrices may share one.
    width: int
    may_hold_pairs: bool  # It is square, or a softmax is taken of it.


class LoopLimit(NamedTuple):
    """What ends one of the job's loops, as it stood after a trial's last step."""

    reached: int
    end: int
    is_outermost: bool  # It is the range of the loop around all others.


class RankResult(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")  # A NaN loss must survive storage.

    rank: int = 0
    served_by: str = ""  # The configuration, as read back from the allocator.
    torch_version: str = ""
    device_name: str = ""
    device_uuid: str = ""
    card_bytes: int = 0
    peak_requested_bytes: int = 0
    peak_reserved_bytes: int = 0  # With the memory of CUDA graphs, under every backend.
    peak_spilled_bytes: int = 0  # In pages and in moved activations.
    peak_card_used_bytes: int = 0  # The whole card, sampled at step ends.
    retries: int = 0
    ooms: int = 0  # Requests that failed, whether or not the job caught the error.
    step_seconds: list[float] = []
    reserved_bytes_per_step: list[int] = []  # The peak so far, at each step's end.
    live_bytes_per_step: list[int] = []  # In tensors, at each step's end.
    spilled_bytes_per_step: list[int] = []  # The most on the host so far, at each step's end.
    grew_per_step: list[bool] = []  # The step left more reserved than any since our last flush.
    config_per_step: list[str] = []  # In turns only. Empty text where two settings shared a step.
    # Why this job cannot be timed in turns. Every kind of run looks for it.
    turns_problem: str = ""
    requested_bytes_per_step: list[int] = []  # The sum of each step's requests. Empty if unknown.
    request_hash: str = ""  # In its place in a run of format 1: a digest of those sums.
    # Time in the bundled allocator's slow path and its driver calls, growth left out.
    allocator_seconds_per_step: list[float] | None = None
    phase_steps: list[int] = []  # Counted from 0: those known to hold an evaluation or a save.
    # The work of each step, from the first. A list ends where its counting did, or is empty.
    passes_per_step: list[int] = []  # Backward passes.
    rows_per_step: list[int] = []  # Of the tensors that entered the model, in training.
    elements_per_step: list[int] = []  # Of the same tensors.
    largest_batch_per_step: list[int] = []  # The most of those elements in one call.
    largest_inputs: list[int] = []  # The same for each tensor argument of any trained module.
    loaded_samples_per_step: list[int] = []  # What a DataLoader gave for training, if known.
    batch_cap: int | None = None  # The most that its DataLoader gives, where that shows a cap.
    checkpoints: int = 0  # Calls of torch.utils.checkpoint that are neither reentrant nor compiled.
    recomputed_share: float | None = None  # Of the blocks that `recompute:on_demand` could keep.
    loader_seconds_per_step: list[float] = []  # The host's wait for batches. Empty without one.
    # For each loader, what its workers, or the job's own thread, need for the step's batches.
    worker_seconds_per_step: list[list[float]] = []
    restart_seconds: float = 0.0  # A step's share of starting workers, where no epoch has ended.
    epoch_steps_by_loader: list[float] = []  # By the length of each that the last steps read.
    skipped_batches: int = 0  # Those of such a loader that a resumed job passed over.
    unread_batches: int = 0  # Those that it counted as done without reading them.
    dropped_share: float = 0.0  # Of the longest loader's samples, by `drop_last`.
    dataset_copies: int = 1  # The workers that may each read all of an IterableDataset.
    stream_items: int = 0  # At which those workers together cut an epoch, if they do.
    loader_workers: int | None = None  # Of the DataLoader that it waited for longest.
    loader_pins: bool | None = None
    losses: list[float] = []  # One per step, as seen at `backward`.
    loss_terms: dict[str, list[float]] = {}  # What each of the model's outputs adds to the first.
    loss_widths: list[MatrixWidth] = []  # Those that are steady.
    gradients: list[GradientNotes] = []  # Of each optimizer.
    ignores_loss_scale: bool = False  # From a fresh state, a larger loss gives the same updates.
    loads_state: bool = False  # It gave an optimizer the state of an earlier run.
    learning_rates: list[list[float]] = []  # For each step, those of the optimizer's groups.
    mean_rates_ahead: list[float] = []  # Over 2, 4, 8, ... times the steps, by torch's scheduler.
    loop_limits: dict[str, LoopLimit] = {}  # By their place in the source.
    slices: dict[int, int] = {}  # What each running `itertools.islice` had given, by its stop.
    trace_problem: str = ""  # Why a recording left no trace.
    inspection: Inspection | None = None

    @property
    def epoch_steps(self) -> float:
        """The steps of the longest loader, or 0 if none has a length."""
        return max(self.epoch_steps_by_loader, default=0)


# In the place of the digest of a source that changed while the trial ran: by the user's hand, or
# where the job itself may write.
EDITED, REWRITTEN = "edited", "rewritten"


class TrialResult(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    name: str
    config: str
    status: Status
    reason: str = ""  # One sentence, for every status but `ok`.
    failure: Failure | None = None
    ranks: list[RankResult] = []
    node: str = ""
    wall_seconds: float = 0.0
    started_at: float | None = None  # Unix time, on the worker.
    ended_at: float | None = None
    others_bytes: int = 0  # The most that others held of one card. `peak_card_used_bytes` has it.
    # Of the later steps' time, that in which a kernel ran, on the idlest card. None if unknown.
    gpu_busy_share: float | None = None
    processor: str = ""  # The node's CPU model, and the cores that the job may use.
    stopped_early: bool = False  # It gave up before `steps`.
    sources: dict[str, str] = {}  # SHA-256 of the job's modules and settings files, from `cwd`.
    log_tail: str = ""
    warnings: list[str] = []  # About the job, whatever its setting.

    @classmethod
    def of(cls, spec: TrialSpec, failure: Failure | None) -> TrialResult:
        """Makes a run's result. `status` is the coarser form of `failure` that is stored too."""
        kind = failure.kind if failure else "ok"
        status = kind if kind in get_args(Status) else "lost" if kind == "neighbour" else "crashed"
        fields = {"status": status, "reason": failure.message if failure else ""}
        return cls.model_validate(
            {"name": spec.name, "config": spec.config, "failure": failure} | fields
        )

    @model_validator(mode="after")
    def _name_the_failure(self) -> TrialResult:
        """Fills in `failure` for a run of format 1, which has only its status."""
        if self.failure is None and self.status != "ok":
            self.failure = Failure.of(self.status, self.reason)
        return self
