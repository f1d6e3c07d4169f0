"""Replays a trace on its card, under the recorded setting and under the usual others."""

from collections.abc import Mapping
from dataclasses import replace

from autotune import configs
from autotune.diagnosis import tensor_uses
from autotune.diagnosis.answers import Prediction, Split
from autotune.diagnosis.lifetimes import Lifetimes
from autotune.diagnosis.steps import Steps
from autotune.errors import BadInput
from autotune.replay import USUAL_CONFIGS, ReplayResult, replay, smallest_capacity
from autotune.traces import Trace


class ReplayedTrace:
    """A trace with all that is computed from it. Findings share it, so that no two disagree."""

    def __init__(
        self, trace: Trace, capacity_bytes: int | None, prices: Mapping[str, float] | None
    ) -> None:
        self.trace, self._prices = trace, prices
        self.lifetimes = lifetimes = Lifetimes(trace)
        self.steps = Steps(trace, lifetimes)
        self.uses = tensor_uses.classify(self.steps)
        self.available_bytes = available_bytes = capacity_bytes or trace.available_bytes
        self.needed_bytes = max(lifetimes.peak_live_bytes, trace.needed_at_failure_bytes)
        self.missing_bytes = available_bytes and max(self.needed_bytes - available_bytes, 0)
        self.config = recorded_config(trace)
        self.recorded = self._replay(self.config)

        requested_bytes = trace.peak_requested_bytes
        self.reserved_bytes = trace.recorded_reserved_bytes or 0
        self.is_measured = self.reserved_bytes >= requested_bytes
        if self.reserved_bytes > (available_bytes or self.reserved_bytes):
            self.is_measured &= bool(self.missing_bytes)  # Else it would flush on this card.
        if not self.is_measured:
            self.reserved_bytes = max(self.recorded.peak_reserved_bytes, requested_bytes)
        self.unused_bytes = self.reserved_bytes - requested_bytes
        pending_bytes = int(lifetimes.size_bytes[lifetimes.pending_at_peak].sum())
        rounding_bytes = min(self.recorded.rounding_bytes, self.unused_bytes)
        holes_bytes = self.unused_bytes - rounding_bytes
        self.split = Split(
            requested_bytes - pending_bytes, pending_bytes, rounding_bytes, holes_bytes
        )

        # A history that never asked for as much as lies unused cannot tell holes from cache.
        asked_bytes = lifetimes.size_bytes[lifetimes.inherited :].sum()
        is_short = lifetimes.inherited and trace.steps < 2 and asked_bytes < self.unused_bytes
        self.has_history = bool(trace.events) and not is_short
        is_telling = self.has_history or trace.failed_request_bytes
        self.predictions = [self._predict(text) for text in USUAL_CONFIGS if is_telling]
        # It does not fit under its own setting, and is predicted to under another.
        is_over = self.reserved_bytes > (available_bytes or self.reserved_bytes)
        self.is_rescued = is_over and any(one.fits for one in self.predictions)

    def _predict(self, text: str) -> Prediction:
        config = configs.parse(text)
        result = self.recorded if config == self.config else self._replay(config)
        fits = self._fits(result) and not self.missing_bytes
        if fits and self.trace.failed_request_bytes and self.available_bytes:
            fits = not replay(self.trace, config, self.available_bytes, with_failure=True).oom
        return Prediction(config.text, result.peak_reserved_bytes, result.predicted_slowdown, fits)

    def _replay(self, config: configs.Config) -> ReplayResult:
        """Replays on the card. Where only the allocator is too large, it gives what that needs."""
        unlimited = replay(self.trace, config, prices=self._prices)
        if self._fits(unlimited):
            return unlimited
        limited = replay(self.trace, config, self.available_bytes, self._prices)
        if not limited.oom or self.missing_bytes:
            return unlimited if limited.oom else limited
        least_bytes = max(smallest_capacity(self.trace, config), (self.available_bytes or 0) + 1)
        return replace(unlimited, peak_reserved_bytes=least_bytes)

    def _fits(self, result: ReplayResult) -> bool:
        return not self.available_bytes or result.peak_reserved_bytes <= self.available_bytes


def recorded_config(trace: Trace) -> configs.Config:
    """The setting of the recorded run, or torch's default where that cannot be replayed."""
    try:
        config = configs.parse(trace.metadata.get("config", ""))
    except BadInput:  # A newer torch may have options that we don't know.
        return configs.parse(configs.DEFAULT)
    return config if config.replayable else configs.parse(configs.DEFAULT)
