"""Follows one process of a trial, reports on it, and holds it still after the last step.

In the trial's folder, a process makes `<pid>.started` at its first step, and `<pid>.json` (after
`<pid>.csv`, if it records) when it has done its steps or exits. A rank that has done its steps
then sleeps until the trial is killed. Raising would run the script's `finally` blocks, and exiting
would bring down peers that have not reported yet.
"""

# ruff: noqa: B905 (Python 3.9 has no strict zip.)
from __future__ import annotations

import atexit
import contextlib
import gc
import json
import os
import random
import signal
import sys
import time
from pathlib import Path
from typing import Any

from autotune.runtime.patching import call_before
from autotune.runtime.probe import history, ports, readback
from autotune.runtime.probe.losses import Losses
from autotune.runtime.probe.meter import Meter, Reading, limit_memory
from autotune.runtime.probe.recorder import Recorder
from autotune.runtime.probe.steps import StepCounter, watch_optimizers
from autotune.runtime.probe.timeline import Timeline, fullest, increments, request_hash

_probe: Probe | None = None


def install(torch: Any, settings: str) -> None:
    """Touches no driver: what needs CUDA waits until the job initialises it."""
    global _probe
    _probe = Probe(torch, json.loads(settings))


def mark_step() -> None:
    if _probe is not None:
        _probe.mark_step()


class Probe:
    def __init__(self, torch: Any, settings: dict[str, Any]) -> None:
        self._torch = torch
        self._settings = settings
        self._allocator_seconds = readback.allocator_clock()
        self._meter = Meter(torch, self._allocator_seconds)
        self._recorder: Recorder | None = None
        self._begin()
        if settings["seed"] is not None:
            _seed(torch, settings["seed"] + self._rank())
        ports.isolate_rendezvous()
        watch_optimizers(torch, self._on_update)
        call_before(torch.autograd, "backward", self._on_backward)
        torch.cuda._lazy_call(self._on_cuda_init)
        os.register_at_fork(after_in_child=self._begin)
        atexit.register(self._on_exit)

    def _begin(self) -> None:
        self._counter = StepCounter()
        self._timeline = Timeline(self._torch)
        self._losses = Losses(self._torch)
        self._inspector = None
        self._active = self._reported = False
        self._identity = {"rank": self._rank(), "local_ranks": 1, "began": time.time()}
        if self._settings["mode"] == "inspect":
            from autotune.runtime.probe.inspection import Inspector

            self._inspector = Inspector(self._torch, self._meter)

    def _on_cuda_init(self) -> None:
        self._report_at_exit_of_fork()
        if self._settings["memory_limit_bytes"]:
            limit_memory(self._torch, self._settings["memory_limit_bytes"])
        if self._settings["mode"] == "record" and readback.is_native(self._torch):
            self._recorder = Recorder(self._torch, self._meter)

    def _report_at_exit_of_fork(self) -> None:
        """A process that multiprocessing forked skips `atexit`."""
        import multiprocessing.util

        multiprocessing.util.Finalize(None, self._on_exit, exitpriority=0)

    def _on_backward(self, tensors: Any, grad_tensors: Any = None, *_: Any, **__: Any) -> None:
        self._losses.see(tensors, grad_tensors)

    def _on_update(self, optimizer_key: int) -> None:
        cuda = self._torch.cuda
        if cuda.is_initialized() and cuda.is_current_stream_capturing():
            return
        if self._counter.update(optimizer_key):
            self._end_step()

    def mark_step(self) -> None:
        self._counter.mark()
        self._end_step()

    def _end_step(self) -> None:
        if not self._active:
            self._announce()
        self._timeline.end_step(self._counter.count, self._meter.read(), len(self._losses))
        if self._inspector:
            self._inspector.end_step(self._counter.count)
        if self._counter.reached(self._settings["steps"]):
            self._stop()

    def _announce(self) -> None:
        self._active = True
        distributed = self._torch.distributed
        joined = distributed.is_available() and distributed.is_initialized()
        world_size = distributed.get_world_size() if joined else 1
        self._identity["rank"] = distributed.get_rank() if joined else self._rank()
        self._identity["local_ranks"] = int(os.environ.get("LOCAL_WORLD_SIZE") or world_size)
        self._report_at_exit_of_fork()
        self._path("started").touch()

    def _stop(self) -> None:
        try:
            self._report(stopped=True, error="")
        except BaseException:
            sys.excepthook(*sys.exc_info())
            sys.stderr.flush()
            os._exit(1)
        while True:
            with contextlib.suppress(BaseException):
                time.sleep(3600)

    def _on_exit(self) -> None:
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        failed = isinstance(error, Exception)
        if not self._reported and Path(self._settings["folder"]).is_dir():
            self._report(stopped=False, error=f"{type(error).__name__}: {error}" if failed else "")

    def _report(self, stopped: bool, error: str) -> None:
        self._reported = True
        gc.disable()  # Reading a long history makes millions of objects.
        with contextlib.suppress(ValueError):  # A launcher ends all ranks when one fails.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        del self._timeline.ends[self._settings["steps"] :]
        record = {**self._identity, "stopped": stopped, "error": error}
        try:
            record.update(self._measure(stopped, error))
        except RuntimeError:
            if not error:  # After some errors CUDA answers nothing more. The job's is the cause.
                raise
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        self._path("part").write_text(json.dumps(record))
        self._path("part").replace(self._path("json"))

    def _measure(self, stopped: bool, error: str) -> dict[str, Any]:
        readings = self._meter.read()
        for used in readings:
            self._torch.cuda.synchronize(used)
        device = fullest(readings)
        snapshot = self._torch.cuda.memory._snapshot() if self._recorder else None
        ends = [end.losses_seen for end in self._timeline.ends] or [len(self._losses)]
        record: dict[str, Any] = {
            "torch_version": str(self._torch.__version__),
            "served_by": readback.served_by(self._torch, snapshot),
            "step_seconds": self._timeline.step_seconds(),
            "losses": self._losses.sums(ends),
        }
        if device is not None:
            record.update(self._device_figures(device, readings[device]))
            if snapshot is not None:
                entries = snapshot["device_traces"][device]
                oom = "out of memory" in error or (not stopped and history.ends_in_failure(entries))
                problem = self._save_trace(entries, device, readings[device], record, oom)
                record["trace_problem"] = problem
        if self._inspector:
            record["inspection"] = self._inspector.report(self._settings["steps"])
        return record

    def _device_figures(self, device: int, final: Reading) -> dict[str, Any]:
        card = self._torch.cuda.get_device_properties(device)
        steps = self._timeline.readings(device)
        self._timeline.sample_card(device)
        allocator_seconds = increments([step.allocator_seconds for step in steps])
        return {
            "device_name": card.name,
            "device_uuid": str(card.uuid),
            "card_bytes": card.total_memory,
            "peak_requested_bytes": final.peak_requested_bytes,
            "peak_reserved_bytes": final.peak_reserved_bytes,
            "peak_card_used_bytes": self._timeline.peak_card_used_bytes[device],
            "retries": final.retries,
            "ooms": final.ooms,
            "reserved_bytes_per_step": [step.peak_reserved_bytes for step in steps],
            "allocator_seconds_per_step": allocator_seconds if self._allocator_seconds else None,
            "request_hash": request_hash(steps or [final]),
        }

    def _save_trace(
        self, entries: Any, device: int, final: Reading, record: dict[str, Any], oom: bool
    ) -> str:
        """Returns why there is no trace, or nothing."""
        assert self._recorder is not None
        try:
            history.check_complete(entries, final.calls)
        except history.IncompleteHistory as problem:
            return str(problem)
        steps = [
            history.Mark(step.calls, "s", max(1, round(seconds * 1e6)))
            for step, seconds in zip(self._timeline.readings(device), record["step_seconds"])
        ]
        facts = {
            "torch": record["torch_version"],
            "device": record["device_name"],
            "card_bytes": record["card_bytes"],
            "config": record["served_by"],
            "peak_reserved_bytes": final.peak_reserved_bytes,
        }
        entries = history.until_last_failure(entries) if oom else entries
        self._recorder.write(self._path("csv"), entries, device, steps, facts)
        return ""

    def _path(self, suffix: str) -> Path:
        return Path(self._settings["folder"], f"{os.getpid()}.{suffix}")

    @staticmethod
    def _rank() -> int:
        rank = os.environ.get("RANK", "")
        return int(rank) if rank.isdigit() else 0


def _seed(torch: Any, seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)
