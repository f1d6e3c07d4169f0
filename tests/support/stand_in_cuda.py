"""Gives a CPU job the face of torch's CUDA allocator: statistics, history, snapshots, failures.

Import it before torch. Each real tensor takes `SCALE` times its bytes of a card of
`STAND_IN_CARD_MIB`, in a segment of its own, so lifetimes and stacks are those of real training.
"""

import collections
import itertools
import os
import sys
import traceback
import types
import weakref

from autotune.runtime.activate import hook

SCALE = 1024
CARD_BYTES = int(os.environ.get("STAND_IN_CARD_MIB", 80 << 10)) << 20


class Allocator:
    def __init__(self):
        self.observers, self.history, self.stacks = [], None, False
        self.live, self.cached = {}, collections.defaultdict(list)
        self.addresses = itertools.count(1 << 40, 1 << 37)
        self.counts = collections.Counter()

    def note(self, action, size, frames=(), **more):
        if self.history is not None:
            entry = {"action": action, "size": size, "stream": 0, "frames": list(frames), **more}
            self.history.append(entry)

    def frames(self):
        return [
            {"filename": frame.f_code.co_filename, "line": line, "name": frame.f_code.co_name}
            for frame, line in (traceback.walk_stack(sys._getframe()) if self.stacks else ())
            if frame.f_code.co_filename != __file__
        ]

    def add(self, name, size):
        self.counts[name] += size
        self.counts[f"peak_{name}"] = max(self.counts[f"peak_{name}"], self.counts[name])

    def allocate(self, size):
        if not self.cached[size]:
            if self.counts["reserved"] + size > CARD_BYTES:
                self.counts["retries"] += 1
                self.empty_cache()
            if (free := CARD_BYTES - self.counts["reserved"]) < size:
                self.counts["ooms"] += 1
                self.note("oom", size, self.frames(), device_free=free)
                for observer in self.observers:
                    observer(0, size, CARD_BYTES, free)
                raise sys.modules["torch"].OutOfMemoryError("CUDA out of memory.")
            self.cached[size].append(next(self.addresses))
            self.note("segment_alloc", size, addr=self.cached[size][-1])
            self.add("reserved", size)
        address = self.cached[size].pop()
        self.live[address] = (size, self.frames())
        self.note("alloc", *self.live[address], addr=address)
        self.add("live", size)
        self.counts.update(allocated=1, total=size)
        return address

    def free(self, address):
        size, _ = self.live.pop(address)
        self.note("free_requested", size, addr=address)
        self.note("free_completed", size, addr=address)
        self.cached[size].append(address)
        self.counts.update(freed=1, live=-size)

    def empty_cache(self):
        for size, addresses in list(self.cached.items()):
            while addresses:
                self.note("segment_free", size, addr=addresses.pop())
                self.add("reserved", -size)

    def record(self, enabled, context, _stacks, max_entries, *_):
        self.stacks = bool(enabled and context)
        kept = self.history or ()
        self.history = collections.deque(kept, max_entries) if enabled else None

    def reset_peaks(self, _device):
        for name in ("live", "reserved"):
            self.counts[f"peak_{name}"] = self.counts[name]

    def stats(self, _device):
        counts = self.counts

        def gauge(name):
            figures = {"current": counts[name], "peak": counts[f"peak_{name}"]}
            return {"all": {**figures, "allocated": counts["total"]}}

        return {
            "requested_bytes": gauge("live"),
            "allocated_bytes": gauge("live"),
            "reserved_bytes": gauge("reserved"),
            "allocation": {"all": {"allocated": counts["allocated"], "freed": counts["freed"]}},
            "num_alloc_retries": counts["retries"],
            "num_ooms": counts["ooms"],
        }

    def snapshot(self, *_):
        blocks = {
            at: (size, "active_allocated", frames) for at, (size, frames) in self.live.items()
        }
        blocks |= {at: (size, "inactive", []) for size, free in self.cached.items() for at in free}
        segments = [
            {"address": at, "total_size": n, "blocks": [{"size": n, "state": state, "frames": f}]}
            for at, (n, state, f) in blocks.items()
        ]
        return {
            "segments": segments,
            "device_traces": [[dict(entry) for entry in self.history or ()]],
            "allocator_settings": {"PYTORCH_CUDA_ALLOC_CONF": ""},
        }


allocator = Allocator()
_waiting, _started = [], []


def start():
    """Stands for the job's first use of CUDA."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    known = weakref.WeakSet()

    class Mirror(TorchDispatchMode):
        def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            for storage in (t.untyped_storage() for t in tree_leaves(result) if torch.is_tensor(t)):
                if storage.nbytes() and storage not in known:
                    address = allocator.allocate(storage.nbytes() * SCALE)
                    known.add(storage)
                    weakref.finalize(storage, allocator.free, address).atexit = False
            return result

    _started.append(Mirror().__enter__())
    for call in _waiting:
        call()


def _install(torch):
    card = types.SimpleNamespace(name="Stand-in", total_memory=CARD_BYTES)
    vars(torch._C).update(
        _cuda_memoryStats=allocator.stats,
        _cuda_resetPeakMemoryStats=allocator.reset_peaks,
        _cuda_emptyCache=allocator.empty_cache,
        _cuda_record_memory_history=allocator.record,
        _cuda_record_memory_history_legacy=None,
        _cuda_memorySnapshot=allocator.snapshot,
        _cuda_attach_out_of_memory_observer=allocator.observers.append,
        _cuda_hasPrimaryContext=lambda _: True,
    )
    vars(torch.cuda.memory).update(is_initialized=lambda: bool(_started))
    vars(torch.cuda).update(
        _lazy_call=lambda call, **kinds: kinds or _waiting.append(call),
        is_initialized=lambda: bool(_started),
        is_current_stream_capturing=lambda: False,
        device_count=lambda: 1,
        get_allocator_backend=lambda: "native",
        get_device_properties=lambda _: card,
        get_per_process_memory_fraction=lambda _: 1.0,
        mem_get_info=lambda _: (CARD_BYTES - allocator.counts["reserved"], CARD_BYTES),
    )


hook.after_import("torch", _install)
# Of the finders that wait for torch, the one that comes last calls back first.
_last = max(at for at, finder in enumerate(sys.meta_path) if type(finder) is type(sys.meta_path[0]))
sys.meta_path.insert(_last, sys.meta_path.pop(0))
