"""What a diagnosis says. `autotune diagnose --json` and result.json hold it as it stands here."""

from dataclasses import asdict, dataclass, field
from typing import Any

from autotune.units import format_size


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str  # The cause, with its size.
    next_step: str
    figures: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Split:
    """The peak reserved memory, by what it held when most was requested. The parts add up to it."""

    live_bytes: int
    pending_bytes: int
    rounding_bytes: int
    holes_bytes: int


@dataclass(frozen=True)
class Prediction:
    config: str
    peak_reserved_bytes: int
    predicted_slowdown: float | None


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
class Diagnosis:
    summary: str
    findings: list[Finding]  # The most pressing first. Empty for a healthy job.
    config: str  # Of the recorded run.
    device: str
    evidence: str  # For the reserved figure: `measured` or `predicted`.
    peak_requested_bytes: int
    peak_reserved_bytes: int
    available_bytes: int | None  # The part of the card that an allocator can have.
    split: Split
    max_gain_bytes: int  # What a perfect allocator would save.
    max_gain: float
    predictions: list[Prediction]
    largest_at_peak: list[Tensors]
    temporaries: list[Temporaries]
    steps: int
    inspection: dict[str, Any] | None

    def to_json(self) -> dict[str, Any]:
        content = asdict(self)
        for finding in content["findings"]:
            finding.update(finding.pop("figures"))
        return content
