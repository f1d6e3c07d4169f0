"""Measures how fast pageable and pinned host memory travel to and from the GPU."""

from __future__ import annotations

import time
from typing import Any

_BYTES = 128 << 20
_COPIES = 4


def measure(torch: Any) -> dict[str, float]:
    """Bytes per second on the current device: the best of a few large copies of each kind."""
    on_device = torch.empty(_BYTES, dtype=torch.uint8, device="cuda")
    speeds = {}
    for kind in ("pageable", "pinned"):
        on_host = torch.zeros(_BYTES, dtype=torch.uint8, device="cpu", pin_memory=kind == "pinned")
        speeds[f"{kind}_upload"] = _speed(torch, on_device, on_host)
        speeds[f"{kind}_download"] = _speed(torch, on_host, on_device)
    return speeds


def _speed(torch: Any, target: Any, source: Any) -> float:
    seconds = []
    for _ in range(_COPIES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        target.copy_(source)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return _BYTES / min(seconds)
