"""Notices when a job evaluates and when it saves, since its peak or a long step may lie there."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from autotune.runtime.frames import EVALUATION, SAVE
from autotune.runtime.patching import after_import, call_around, call_before

_KEPT = 100


class Phases:
    """Notes evaluations and saves from the first step on, when they meet the optimizer's state."""

    def __init__(
        self, torch: Any, steps_done: Callable[[], int], on_begin: Callable[[str], None]
    ) -> None:
        self._torch = torch
        self._steps_done = steps_done
        self._on_begin = on_begin
        self._after_steps: dict[str, deque[int]] = {
            phase: deque(maxlen=_KEPT) for phase in (EVALUATION, SAVE)
        }
        self._evaluated: Callable[[], Any] = lambda: None
        call_around(
            torch, torch.nn.Module, "train", lambda args, named: self._on_mode(*args, **named)
        )
        call_before(torch.serialization, "save", self._on_save)
        torch.save = torch.serialization.save  # Pickle wants both names to be one function.
        after_import("safetensors.torch", self._follow_safetensors)

    def evaluating(self) -> bool:
        """Whether a model has left training mode since the last step, and is still out of it."""
        module, begun = self._evaluated(), self._after_steps[EVALUATION]
        return module is not None and not module.training and self._steps_done() in begun

    def facts(self, steps_before: int = 0, gap: range = range(0)) -> dict[str, str]:
        """The phases as `m` rows, for a trace without its first `steps_before` steps and `gap`."""
        return {
            f"{phase}s": " ".join(
                str(n - steps_before - (len(gap) if n >= gap.stop else 0))
                for n in steps
                if n >= steps_before and n not in gap
            )
            for phase, steps in self._after_steps.items()
        }

    def _on_mode(self, module: Any, mode: bool = True) -> None:
        """Notes a call of `train(False)`, in which every `eval` ends, even a library's own."""
        if mode or not module.training:
            return
        # A frozen encoder, or one normalising layer, is switched in the middle of training.
        nn = self._torch.nn
        is_norm = isinstance(module, (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm))
        if not is_norm and any(parameter.requires_grad for parameter in module.parameters()):
            self._evaluated = weakref.ref(module)
            self._begin(EVALUATION)

    def _on_save(self, obj: Any = None, *_: Any, **__: Any) -> None:
        if isinstance(obj, (Mapping, self._torch.nn.Module)):  # Pickling a tensor also saves.
            self._begin(SAVE)

    def _follow_safetensors(self, module: Any) -> None:
        call_before(module, "save_file", lambda *_, **__: self._begin(SAVE))

    def _begin(self, phase: str) -> None:
        done, seen = self._steps_done(), self._after_steps[phase]
        if done and not (seen and seen[-1] == done):
            seen.append(done)
            self._on_begin(phase)
