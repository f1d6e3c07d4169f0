"""The records of a diagnosis, which `autotune diagnose --json` and result.json hold."""

from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any, NamedTuple

from autotune.units import format_size


@dataclass(frozen=True)
class Remedy:
    """One thing that the user can change."""

    text: str
    changes_training: bool | None = None  # Beyond rounding. None for something to check.
    saving_bytes: int | None = None  # Where it can be computed.


@dataclass(frozen=True)
class Finding:
    """One reason why memory is short, and what to do about it."""

    kind: str
    message: str  # The cause, with its size.
    next_step: str
    figures: dict[str, Any] = field(default_factory=dict)
    remedies: list[Remedy] = field(default_factory=list)  # If any, the first is the next step.

    @classmethod
    def of(cls, kind: str, message: str, advice: str | list[Remedy], **figures: Any) -> "Finding":
        """Makes a finding with one next step, or with a choice of remedies."""
        if isinstance(advice, str):
            return cls(kind, message, advice, figures)
        return cls(kind, message, advice[0].text, figures, advice)

    @property
    def title(self) -> str:
        return self.kind.replace("_", " ").capitalize().replace("gpu", "GPU")


class Culprit(NamedTuple):
    """The kind of tensor to blame, if any, and the situation to give advice for."""

    name: str | None
    situation: str  # The key of its advice.
    reason: str = ""
    size_bytes: int = 0
    is_part: bool = False  # The size covers only some of them, such as the request that failed.


@dataclass(frozen=True)
class Timeline:
    """Memory over time, for a chart. The parts add up to what tensors held."""

    title: str
    axis: str  # What the positions count.
    positions: list[float]
    parts_bytes: dict[str, list[int]]


@dataclass(frozen=True)
class Split:
    """The peak reserved memory, by what it held when most was requested. The parts add up to it."""

    live_bytes: int
    pending_bytes: int
    rounding_bytes: int
    holes_bytes: int


@dataclass(frozen=True)
class Prediction:
    """What replay predicts for one allocator setting."""

    config: str
    peak_reserved_bytes: int
    predicted_slowdown: float | None
    fits: bool = True  # If not, the figures are for a larger card.


@dataclass(frozen=True)
class Uses:
    """The tensors at the peak, by what their lifetimes make them. The parts add up to the peak."""

    weights_bytes: int  # With all else that is made before training and kept.
    optimizer_bytes: int  # With gradients, if the job never frees them.
    gradients_bytes: int
    activations_bytes: int  # With temporaries.


@dataclass(frozen=True)
class Seen:
    """How much of the job a trace covers. None stands for what the trace cannot tell."""

    steps: int
    evaluation: bool | None
    save: bool | None
    step_peak_spread: float | None  # The highest peak of a training step over the median, less 1.
    complete: bool
    message: str


@dataclass(frozen=True)
class Tensors:
    """Blocks from one source line or, in a trace without stacks, of one size."""

    source: str
    count: int
    total_bytes: int

    @property
    def label(self) -> str:
        if self.source:
            return f"{self.count} from {self.source}"
        return f"{self.count} of {format_size(self.total_bytes / self.count)}"


@dataclass(frozen=True)
class Temporaries:
    """The largest single blocks that were allocated and freed within one step."""

    step: int
    largest: list[Tensors]


@dataclass(frozen=True)
class Answer:
    """The part of a diagnosis that every kind of input gives."""

    summary: str
    findings: list[Finding]  # The most pressing first. Empty for a healthy job.
    _: KW_ONLY
    available_bytes: int | None = None  # The part of the card that an allocator can have.
    missing_bytes: int | None = None  # What the job's tensors need beyond that.
    winnable_bytes: int = 0  # What could be won without the job holding less. It ranks inputs.
    culprit: str | None = None  # The kind of tensor to blame, if there is evidence.
    culprit_reason: str = ""
    timelines: list[Timeline] = field(default_factory=list)  # For a page. Not in the JSON.

    @property
    def culprit_title(self) -> str:
        """The culprit's heading. A job with no finding has only a largest part."""
        lead = "Culprit" if self.findings else "Largest part"
        return f"{lead}: {self.culprit}".replace("_", " ")

    def to_json(self) -> dict[str, Any]:
        content = asdict(self)
        del content["timelines"]
        for finding in content["findings"]:
            finding.update(finding.pop("figures"))
        return content


@dataclass(frozen=True, kw_only=True)
class Brief(Answer):
    """The diagnosis of a log or of health lines, which hold a few figures and no history."""

    figures: dict[str, Any] = field(default_factory=dict)
    unknown: str  # What such an input cannot tell, and how to find out.


@dataclass(frozen=True, kw_only=True)
class Diagnosis(Answer):
    """The diagnosis of a trace or a snapshot."""

    config: str  # Of the recorded run.
    device: str
    local_ranks: int  # Of the job, on the machine where this one was recorded.
    evidence: str  # For the reserved figure: `measured` or `predicted`.
    peak_requested_bytes: int
    peak_reserved_bytes: int
    split: Split
    max_gain_bytes: int  # What a perfect allocator would save.
    max_gain: float
    predictions: list[Prediction]
    largest_at_peak: list[Tensors]
    temporaries: list[Temporaries]
    steps: int
    inspection: dict[str, Any] | None
    uses: Uses | None
    seen: Seen
