"""Tells whether a stretch of code talked to other ranks through torch.distributed."""

from __future__ import annotations

import functools
import sys
from typing import Any

from autotune.runtime.patching import after_import, call_before

# Libraries whose kernels talk to other ranks by themselves, unseen.
_OWN_KERNELS = frozenset(("deep_ep", "nvshmem", "pplx_kernels"))
# ZeRO-3 plans its gathers from the order in which modules ran, so each call concerns every rank.
_ZERO3 = "deepspeed.runtime.zero.partitioned_param_coordinator"


class Collectives:
    def __init__(self, torch: Any) -> None:
        self._distributed = torch.distributed
        self._messages = 0  # NCCL does not count sends and receives among its collectives.
        for name in ("send", "recv") if self._distributed.is_available() else ():
            call_before(self._distributed.ProcessGroup, name, self._count_message)
        after_import(_ZERO3, self._count_fetches)

    def count(self) -> int | None:
        """A number that every operation changes. None if some may go uncounted."""
        if not self._has_peers():
            return 0
        if any(name in sys.modules for name in _OWN_KERNELS):
            return None
        try:
            groups = list(self._distributed.distributed_c10d._world.pg_map)
            backends = (g._get_backend(kind) for g in groups for kind in g._device_types)
            return self._messages + sum(one._get_sequence_number_for_group() for one in backends)
        except (AttributeError, RuntimeError):
            return None

    def gathers_once(self, function: Any) -> bool:
        """Whether it calls one unit of FSDP2, whose recomputation does not gather the weights."""
        unit = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
        if not (unit and self._has_peers()):
            return False
        function = function.func if isinstance(function, functools.partial) else function
        module = getattr(function, "__self__", function)
        return isinstance(module, unit) and sum(isinstance(m, unit) for m in module.modules()) == 1

    def _has_peers(self) -> bool:
        known = self._distributed
        return bool(known.is_available() and known.is_initialized() and known.get_world_size() > 1)

    def _count_fetches(self, module: Any) -> None:
        coordinator = getattr(module, "PartitionedParameterCoordinator", None)
        call_before(coordinator, "fetch_sub_module", self._count_message)

    def _count_message(self, *_: Any, **__: Any) -> None:
        self._messages += 1
