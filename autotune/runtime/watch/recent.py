"""The last allocations and frees, which the allocator keeps in a ring, and their snapshot."""

from __future__ import annotations

import bisect
import contextlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from autotune.runtime.patching import call_before
from autotune.runtime.probe.history import NOTES_FORMAT, NOTES_KEY
from autotune.runtime.probe.meter import Reading
from autotune.runtime.probe.phases import Phases
from autotune.runtime.watch.failure import Failure

ENTRIES = 150_000  # Three for each tensor: ten to twenty steps of a transformer.

_KEPT_STEPS = 2000
_SWITCH_SECONDS = 10


class _StepEnd(NamedTuple):
    number: int
    step_us: int
    calls: dict[int, int]


class Recent:
    """Stacks cost microseconds an allocation, so they are kept only when asked for.

    A job that records a history of its own gets it, for as long as it does.
    """

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._ends: deque[_StepEnd] = deque(maxlen=_KEPT_STEPS)
        self._ours = self._jobs = False
        self._aside = ThreadPoolExecutor(1, "autotune-watch")
        for name in ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"):
            call_before(torch._C, name, self._on_switch)

    def keep(self, stacks: bool = False) -> None:
        """May be called at any time: the entries so far stay."""
        if not self._jobs:
            self._switch("all", "alloc" if stacks else None)

    def stop(self) -> None:
        self._switch(None, None)

    def end_step(self, number: int, step_us: int, readings: dict[int, Reading]) -> None:
        while self._ends and self._ends[-1].number >= number:
            self._ends.pop()
        calls = {device: reading.calls for device, reading in readings.items()}
        self._ends.append(_StepEnd(number, step_us, calls))

    def snapshot(self, failure: Failure, calls: int, phases: Phases) -> dict[str, Any]:
        """Torch's snapshot, with our notes. `calls` is the allocator's count at this moment."""
        snapshot = self._torch.cuda.memory._snapshot()
        entries = snapshot["device_traces"][failure.device]
        facts = failure.facts()
        event = next((entry for entry in reversed(entries) if entry["action"] == "oom"), None)
        if event is not None:
            event["frames"] = [
                {"filename": file, "line": line, "name": name} for file, line, name in failure.stack
            ]
            facts["failed_request_bytes"] = event["size"]  # Observers are told a segment's size.

        # The ring has lost its start, so positions are counted back from its end.
        counted = [i for i, e in enumerate(entries) if e["action"] in ("alloc", "free_requested")]
        first_call = calls - len(counted)
        positions = [end.calls.get(failure.device, 0) - first_call for end in self._ends]
        lost = bisect.bisect_right(positions, 0)
        ends = [
            {"event": _after(entries, counted[min(position, len(counted)) - 1]), "step_us": us}
            for position, (_, us, _) in list(zip(positions, self._ends))[lost:]  # noqa: B905
            if counted
        ]
        facts["steps_before"] = (self._ends[-1].number if self._ends else 0) - len(ends)
        facts.update(phases.facts(facts["steps_before"]), torch=self._torch.__version__)
        facts["device"] = self._torch.cuda.get_device_properties(failure.device).name
        snapshot[NOTES_KEY] = {
            "format": NOTES_FORMAT,
            "device": failure.device,
            "facts": [{"key": key, "value": f"{value!s}"} for key, value in facts.items()],
            "step_ends": ends,
        }
        return snapshot

    def _switch(self, enabled: str | None, context: str | None) -> None:
        """Torch also logs every `record_function` of the thread that starts a history, and each
        optimizer step is one. That log would grow for hours, so an idle thread starts ours."""
        self._ours = True
        try:
            switch = self._torch.cuda.memory._record_memory_history
            options = {"context": context, "stacks": "python", "max_entries": ENTRIES}
            self._aside.submit(switch, enabled=enabled, **options).result(_SWITCH_SECONDS)
        finally:
            self._ours = False

    def _on_switch(self, enabled: object = None, *_: Any, **__: Any) -> None:
        if self._ours:
            return
        if enabled and not self._jobs and self._torch.cuda.is_initialized():
            with contextlib.suppress(RuntimeError):  # No thread takes work during the exit.
                self.stop()  # A ring that has wrapped loses its order if it is resized.
        self._jobs = bool(enabled)


def _after(entries: list[dict[str, Any]], index: int) -> int:
    """The index past a call, and past the completion of a free that had nothing to wait for."""
    following = entries[index + 1 : index + 2]
    return index + 1 + any(entry["action"] == "free_completed" for entry in following)
