"""Moves tensors that only autograd holds to the host, and brings them back ahead of backward.

All copies run on one stream of their own, and overlap with the job's kernels. Once two passes in a
row have been short of memory, the next begins its copies early in the forward pass.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from autotune.runtime.activations import graph
from autotune.runtime.activations.forecast import Forecast
from autotune.runtime.activations.host import HostMemory, Piece
from autotune.runtime.activations.tally import tally

_MOVING = (
    "the GPU's memory is used up, so activations wait in host memory until backward needs them. "
    "Such steps are slower, and their results are the same."
)
_PORTIONS, _MOST_PORTION_BYTES = 64, 256 << 20  # What moves at a time: a share of the live bytes.


class _Saved:
    """A storage that autograd has saved. It is on the device, on the host, or on both."""

    def __init__(self, storage: Any) -> None:
        self.storage, self.size_bytes = storage, storage.nbytes()
        self.holders: weakref.WeakSet[_Holder] = weakref.WeakSet()
        self.copy: list[Piece] | None = None
        self.is_away = False
        self.copied: Any = None  # The event at the end of the latest copy, in either direction.
        self.stream: Any = None  # The one that its memory belongs to, since it came back.

    def __del__(self) -> None:
        tally.away_bytes -= self.size_bytes if self.is_away else 0
        if self.copy and not self.is_away:  # A copy may still be using its memory.
            self.copied.synchronize()


class _Holder:
    """What one node of the graph has in place of its tensor."""

    def __init__(self, tensor: Any, saved: _Saved) -> None:
        self.tensor, self.version, self.saved = tensor.detach(), tensor._version, saved
        saved.holders.add(self)


class Mover:
    """Moves one device's tensors. `may_move` says whether a storage's memory is the allocator's."""

    def __init__(
        self,
        torch: Any,
        device: Any,
        host: HostMemory,
        may_move: Callable[[Any], bool],
        live_bytes: Callable[[], int],
        before_use: Callable[[], None] = lambda: None,
    ) -> None:
        self._torch, self._device, self.host = torch, device, host
        self._may_move, self._live_bytes, self._before_use = may_move, live_bytes, before_use
        self._module = torch.get_device_module(device)
        self._side = self._module.Stream()
        self._known: weakref.WeakValueDictionary[int, _Saved] = weakref.WeakValueDictionary()
        self._away: list[weakref.ref[_Saved]] = []  # Backward needs the last one first.
        self._lock = threading.RLock()
        self._full_bytes = self._largest_request_bytes = self._caution_bytes = 0
        self.forecast = Forecast(torch)

    def move_oldest(self, request_bytes: int, host_allowed_bytes: int) -> bool:
        """Frees one portion of the device's memory. Returns whether there was any."""
        with self._lock:
            live_bytes = self._live_bytes()
            self._away = [one for one in self._away if (saved := one()) and saved.is_away]
            if not self._away:
                self._full_bytes = self._largest_request_bytes = 0
            self._full_bytes = max(self._full_bytes, live_bytes)
            self._largest_request_bytes = max(self._largest_request_bytes, request_bytes)
            portion_bytes = min(live_bytes // _PORTIONS + 1, _MOST_PORTION_BYTES)
            expected_bytes = self.forecast.remaining_bytes()
            for _ in range(2):  # What is expected must be under way, or else the next portion.
                copied = list(self._idle(has_copy=True))
                portion = _first(copied, portion_bytes)
                missing_bytes = expected_bytes - _size_bytes(copied)
                if missing_bytes <= 0 if expected_bytes else len(portion) < len(copied):
                    break
                self._copy_out(max(portion_bytes, missing_bytes), host_allowed_bytes)
            for saved in portion:
                self._leave(saved)
            return bool(portion)

    def copy_ahead(self, host_allowed_bytes: int) -> None:
        """Starts the copies that this pass is expected to need, as far as its tensors exist."""
        with self._lock:
            wanted_bytes = self.forecast.at_rise()
            if wanted_bytes and self._copy_out(wanted_bytes, host_allowed_bytes):
                self.forecast.rise_bytes = 0  # More would have to wait for these.

    def release_host(self) -> None:
        with self._lock:
            self._module.synchronize(self._device)
            for saved in self._all():
                saved.copy = saved.copy if saved.is_away else None
            self.host.release_idle()

    def _all(self) -> list[_Saved]:
        return [saved for reference in self._known.valuerefs() if (saved := reference())]

    def _adopt(self) -> None:
        torch = self._torch
        for tensor, slot in graph.new_slots(torch):
            is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
            is_weight = tensor.requires_grad and tensor.is_leaf
            if is_plain and not is_weight and tensor.device == self._device:
                storage = tensor.untyped_storage()
                if storage.resizable() and self._may_move(storage):
                    saved = self._known.setdefault(storage._cdata, _Saved(storage))
                    slot.register_hooks(lambda t, saved=saved: _Holder(t, saved), self._unpack)

    def _idle(self, has_copy: bool) -> Iterator[_Saved]:
        """Those on the device that nobody else holds, the oldest first."""
        users = self._torch._C._storage_Use_Count
        return (
            saved
            for saved in self._all()
            if bool(saved.copy) == has_copy and not saved.is_away
            if users(saved.storage._cdata) <= len(saved.holders) + 1
            if saved.storage.nbytes() == saved.size_bytes
        )

    def _copy_out(self, wanted_bytes: int, host_allowed_bytes: int) -> bool:
        """Queues copies of the oldest that have none. Returns whether there were any."""
        if _size_bytes(_first(self._idle(has_copy=False), wanted_bytes)) < wanted_bytes:
            self._adopt()
        places: dict[_Saved, list[Piece]] = {}
        for saved in self._idle(has_copy=False):
            if pieces := self.host.take(saved.size_bytes, host_allowed_bytes):
                places[saved], wanted_bytes = pieces, wanted_bytes - saved.size_bytes
            if wanted_bytes <= 0:
                break
        if places:
            self._module.synchronize(self._device)  # Any stream may still write or read them.
        for saved, pieces in places.items():
            self._queue(saved, [(piece.memory, saved.storage[piece.part]) for piece in pieces])
            saved.copy, saved.stream = pieces, None
        return bool(places)

    def _queue(self, saved: _Saved, pairs: list[tuple[Any, Any]]) -> None:
        with self._module.stream(self._side):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        saved.copied = self._module.Event()
        saved.copied.record(self._side)

    def _leave(self, saved: _Saved) -> None:
        tally.say_once(_MOVING)
        saved.copied.synchronize()
        if saved.stream:  # It had come back too early, so later ones will wait for more room.
            self._caution_bytes = min(self._caution_bytes + saved.size_bytes, self._full_bytes // 4)
        else:
            self.forecast.note_moved(saved.size_bytes)
        self._away.append(weakref.ref(saved))
        saved.is_away = True
        saved.storage.resize_(0)
        tally.moved_bytes += saved.size_bytes
        tally.away_bytes += saved.size_bytes
        tally.peak_away_bytes = max(tally.peak_away_bytes, tally.away_bytes)

    def _come_back(self, saved: _Saved) -> None:
        saved.storage.resize_(saved.size_bytes)
        saved.stream = self._module.current_stream(self._device)
        self._side.wait_stream(saved.stream)  # Its earlier kernels may still use that memory.
        self._queue(saved, [(saved.storage[p.part], p.memory) for p in saved.copy or ()])
        saved.is_away = False
        tally.away_bytes -= saved.size_bytes

    def _unpack(self, holder: _Holder) -> Any:
        self._before_use()
        if holder.tensor._version != holder.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: {holder.tensor.dtype} {list(holder.tensor.shape)}"
            )
        with self._lock:
            if (saved := holder.saved).is_away:
                self._come_back(saved)
            tensor = holder.tensor.detach()  # Now that we hold it, it stays.
            stream = self._module.current_stream(self._device)
            if saved.copied:
                saved.copied.wait(stream)
            if saved.stream not in (None, stream):
                tensor.record_stream(stream)
            saved.copy = None  # Backward may write to it.
            self.forecast.note_unpacked()
            self._prefetch()
        return tensor

    def _prefetch(self) -> None:
        """Brings tensors back early, but leaves backward the room for its largest request."""
        ceiling_bytes = self._full_bytes - self._largest_request_bytes - self._caution_bytes
        for _ in range(len(self._away)):
            if self._away and (saved := self._away[-1]()) and saved.is_away:
                if self._live_bytes() + saved.size_bytes > ceiling_bytes:
                    return
                self._come_back(saved)
            if self._away and not ((saved := self._away[-1]()) and saved.is_away):
                self._away.pop()


def _first(some: Iterable[_Saved], wanted_bytes: int) -> list[_Saved]:
    found = []
    for saved in some:
        found.append(saved)
        if (wanted_bytes := wanted_bytes - saved.size_bytes) <= 0:
            break
    return found


def _size_bytes(some: Iterable[_Saved]) -> int:
    return sum(saved.size_bytes for saved in some)
