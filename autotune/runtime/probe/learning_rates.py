"""Notes the learning rates of each step, so that two points' schedules can be compared."""

from __future__ import annotations

from typing import Any


class LearningRates:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._latest: list[float] = []
        self.per_step: list[list[float]] = []
        self.follow_a_metric = False  # From then on they differ by chance, and are not noted.

    def see(self, optimizer: Any) -> None:
        """Reads each group's rate, but for a tensor on the GPU: the host would wait for it."""
        rates = (group.get("lr") for group in getattr(optimizer, "param_groups", ()))
        self._latest = [
            float(one)
            for one in rates
            if isinstance(one, float)
            or (type(one) is self._torch.Tensor and one.is_cpu and one.numel() == 1)
        ]

    def end_step(self, number: int) -> None:
        """Notes the end of step `number`, from 1. A later end of the same step replaces it."""
        if not self.follow_a_metric:
            self.per_step[number - 1 :] = [self._latest]
