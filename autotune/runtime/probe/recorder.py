"""Records a rank's allocations through torch's own history."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune.runtime.patching import call_before
from autotune.runtime.probe import history
from autotune.runtime.probe.meter import Meter

# Torch keeps three entries a block, and grows the buffer only as it fills.
_MAX_ENTRIES = 30_000_000


class Recorder:
    """Create it while CUDA initialises, so that the history starts at the first allocation."""

    def __init__(self, torch: Any, meter: Meter) -> None:
        self._torch = torch
        self._emptied_at: list[dict[int, Any]] = []
        # Python stacks at allocations cost microseconds; C++ stacks would distort the step times.
        torch.cuda.memory._record_memory_history(
            enabled="all", context="alloc", stacks="python", max_entries=_MAX_ENTRIES
        )
        # A job that profiles itself must not cut the history short.
        for name in ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"):
            setattr(torch._C, name, lambda *_, **__: None)
        for name in ("_cuda_emptyCache", "_accelerator_emptyCache"):
            call_before(torch._C, name, lambda: self._emptied_at.append(meter.read()))

    def write(
        self,
        path: Path,
        entries: list[history.Entry],
        device: int,
        steps: list[history.Mark],
        facts: Mapping[str, Any],
    ) -> None:
        emptied = [history.Mark(at[device].calls, "e") for at in self._emptied_at if device in at]
        folders = (f"{Path(self._torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
        with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
            history.write_trace(file, facts, history.rows(entries, steps + emptied, folders))
