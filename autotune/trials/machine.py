"""The GPUs of this machine, through NVML, which starts no CUDA context."""

from __future__ import annotations

import os
from typing import NamedTuple

import pynvml


class Gpu(NamedTuple):
    name: str
    uuid: str
    card_bytes: int


def local_gpus() -> list[str]:
    """The names of the GPUs that a job started here would see. None without a driver."""
    return [gpu.name for gpu in visible_gpus()]


def visible_gpus() -> list[Gpu]:
    return select(installed_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES"))


def installed_gpus() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [
            Gpu(pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle), _size(handle))
            for handle in handles
        ]
    except pynvml.NVMLError:
        return []
    finally:
        pynvml.nvmlShutdown()


def select(gpus: list[Gpu], visible: str | None) -> list[Gpu]:
    """Applies CUDA_VISIBLE_DEVICES as the driver does: the list ends at its first bad entry."""
    if visible is None:
        return gpus
    chosen = []
    for entry in map(str.strip, visible.split(",")):
        if entry.startswith("MIG-"):  # A slice of some card, and a process sees only one.
            return [gpu._replace(uuid=entry) for gpu in gpus[:1]]
        by_uuid = [gpu for gpu in gpus if entry.startswith("GPU-") and gpu.uuid.startswith(entry)]
        matches = gpus[int(entry) : int(entry) + 1] if entry.isdecimal() else by_uuid
        if len(matches) != 1:
            break
        chosen += matches
    return chosen


def _size(handle: object) -> int:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except pynvml.NVMLError:  # Cards that share the host's memory do not say.
        return 0
