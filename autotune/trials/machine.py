"""The GPUs of this machine, through NVML, which starts no CUDA context."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import psutil
import pynvml

from autotune.native import gpus as cuda_gpus

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
DEVICE_ORDER, BUS_ORDER = "CUDA_DEVICE_ORDER", "PCI_BUS_ID"


class Gpu(NamedTuple):
    name: str
    uuid: str
    card_bytes: int


class Occupant(NamedTuple):
    used_bytes: int
    who: str
    gpu: Gpu


def local_gpus() -> list[str]:
    """The names of the GPUs that a job started here would see. None without a driver."""
    return [gpu.name for gpu in visible_gpus()]


def visible_gpus(env: Mapping[str, str] = os.environ) -> list[Gpu]:
    """NVML counts cards by their place on the bus. By default, CUDA puts faster models first."""
    gpus = installed_gpus()
    if len({gpu.name for gpu in gpus}) > 1 and env.get(DEVICE_ORDER) != BUS_ORDER:
        by_uuid = {gpu.uuid: gpu for gpu in gpus}
        gpus = [by_uuid[uuid] for uuid in _cuda_order() if uuid in by_uuid] or gpus
    return select(gpus, env.get(VISIBLE_DEVICES))


def installed_gpus() -> list[Gpu]:
    with contextlib.suppress(pynvml.NVMLError), _nvml():
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [
            Gpu(pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle), _size(handle))
            for handle in handles
        ]
    return []


def variables_for(gpus: list[Gpu]) -> dict[str, str]:
    """Selects exactly these cards, by number, since some launchers cannot read a UUID."""
    numbers = {gpu.uuid: str(number) for number, gpu in enumerate(installed_gpus())}
    chosen = ",".join(numbers.get(gpu.uuid, gpu.uuid) for gpu in gpus)
    return {VISIBLE_DEVICES: chosen, DEVICE_ORDER: BUS_ORDER}


def occupants(gpus: list[Gpu]) -> list[Occupant]:
    """What is in use on each card. Ask while none of it is ours: containers hide whose it is."""
    found = []
    for gpu in gpus:
        with contextlib.suppress(pynvml.NVMLError), _nvml():
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
            used_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used
            found.append(Occupant(int(used_bytes), _largest_user(handle), gpu))
    return found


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


@contextlib.contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


@functools.cache
def _cuda_order() -> list[str]:
    env = {k: v for k, v in os.environ.items() if k not in (VISIBLE_DEVICES, DEVICE_ORDER)}
    command = [sys.executable, "-IS", cuda_gpus.__file__]
    return subprocess.run(command, env=env, capture_output=True, text=True).stdout.split()


def _largest_user(handle: object) -> str:
    with contextlib.suppress(pynvml.NVMLError, ValueError):
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        pid = max(users, key=lambda user: user.usedGpuMemory or 0).pid
        with contextlib.suppress(psutil.Error):
            return f"process {pid} ({psutil.Process(pid).name()})"
        return f"process {pid}"
    return "another process"


def _size(handle: object) -> int:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except pynvml.NVMLError:  # Cards that share the host's memory do not say.
        return 0
