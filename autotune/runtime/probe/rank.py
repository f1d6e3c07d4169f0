"""Follows one process of a trial, reports on it, and holds it still after the last step.

A rank that has done its steps sleeps until the trial is killed. Raising would run the script's
`finally` blocks, and exiting would bring down peers that have not reported yet.
"""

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
from typing import Any

from autotune.runtime.activations.tally import tally
from autotune.runtime.events import Events
from autotune.runtime.patching import after_import, call_around, call_before
from autotune.runtime.probe import (
    devices,
    figures,
    loop_limits,
    readback,
    rendezvous,
    slices,
    source_files,
)
from autotune.runtime.probe.allocator_switcher import AllocatorSwitcher
from autotune.runtime.probe.channel import Channel
from autotune.runtime.probe.gradients import Gradients
from autotune.runtime.probe.learning_rates import LearningRates
from autotune.runtime.probe.loaders import Loaders, watch_loaders
from autotune.runtime.probe.longest_batch import LoadedBatches
from autotune.runtime.probe.loss_terms import LossTerms
from autotune.runtime.probe.loss_widths import LossWidths
from autotune.runtime.probe.losses import Losses, watch_backward
from autotune.runtime.probe.meter import Meter, fullest
from autotune.runtime.probe.resuming import Resuming
from autotune.runtime.probe.timeline import Timeline
from autotune.runtime.probe.trial_recorder import TrialRecorder
from autotune.runtime.probe.work import Work


def install(torch: Any, text: str) -> None:
    """Starts the probe in this process. What needs CUDA waits until the job initialises it."""
    settings = json.loads(text)
    if settings["seed"] is not None:
        _seed(torch, settings["seed"] + _rank())
    devices.keep_to(settings["devices"])
    call_before(torch._C, "_cuda_init", lambda: devices.keep_to(settings["devices"]))
    rendezvous.isolate_rendezvous(torch, settings["folder"], settings["meeting"])
    Probe(Events(torch), settings)


class Probe:
    def __init__(self, events: Events, settings: dict[str, Any]) -> None:
        torch = self._torch = events.torch
        self._clock, self._phases = events.clock, events.phases
        self._settings = settings
        self._channel = Channel(settings["folder"])
        self._meter = Meter(torch)
        self._recorder: TrialRecorder | None = None
        self._cap: devices.MemoryCap | None = None
        self._modules = source_files.own_modules()  # At the exit, the main script has no name.
        self._opened = source_files.OpenedSettings()
        self._rates, self._resuming = LearningRates(torch), Resuming(torch)
        self._gradients = Gradients(torch, finds_averages=settings["mode"] == "survey")
        self._begin()
        events.on_cuda_started(self._on_cuda_init)
        events.on_updated(self._on_update)
        events.on_step_ended(self._end_step)
        events.on_phase_changed(self._on_phase)
        watch_backward(torch, self._on_backward, self._gradients.see_edge_of_pass)
        call_around(torch, torch.nn.Module, "__call__", lambda *call: self._work.enter(*call))
        after_import("torch.utils.checkpoint", self._watch_checkpoints)
        watch_loaders(torch, self._channel, lambda: self._loaders)
        self._loaded = LoadedBatches(torch) if settings["mode"] == "survey" else None
        os.register_at_fork(after_in_child=self._after_fork)
        atexit.register(self._on_exit)

    def _after_fork(self) -> None:
        """Starts afresh in a child, and keeps the parent's CUDA events, which it must not free."""
        self._inherited = dict(vars(self))
        self._begin()

    def _begin(self) -> None:
        torch, settings = self._torch, self._settings
        self._steps = settings["steps"]
        self._clock.restart()
        self._timeline = Timeline(torch)
        self._losses: Losses = Losses(torch)
        self._terms: LossTerms = LossTerms(torch)
        self._widths: LossWidths = LossWidths()
        is_survey = settings["mode"] == "survey"
        self._work: Work = Work(torch, self._terms.see_output if is_survey else None)
        self._loaders: Loaders = Loaders()
        self._turns = self._inspector = None
        self._active = self._reported = False
        self._identity = {"rank": _rank(), "local_ranks": 1, "began": time.time()}
        if settings["turns"]:
            self._turns = AllocatorSwitcher(torch, settings["turns"], settings["keep_caches"])
        if settings["mode"] == "inspect":
            from autotune.runtime.probe.inspection import Inspector

            self._inspector = Inspector(torch, self._meter)

    def _on_cuda_init(self) -> None:
        torch, mode = self._torch, self._settings["mode"]
        self._report_at_exit_of_fork()
        if self._turns:
            self._turns.begin()
        if self._settings["memory_limit_bytes"]:
            self._cap = devices.MemoryCap(torch, self._settings["memory_limit_bytes"])
        if mode in ("record", "survey") and readback.keeps_history(torch):
            self._recorder = TrialRecorder(torch, self._meter, self._phases, mode == "record")

    def _report_at_exit_of_fork(self) -> None:
        """Reports at the exit of a process that multiprocessing forked, which skips `atexit`."""
        import multiprocessing.util

        multiprocessing.util.Finalize(None, self._on_exit, exitpriority=0)

    def _on_backward(self, tensors: Any) -> None:
        self._work.passes += 1
        self._loaders.see_backward_pass()
        self._losses.see(tensors)
        self._widths.see(tensors)
        self._gradients.see_start_of_pass()

    def _on_update(self, optimizer: Any) -> None:
        self._rates.see(optimizer)
        self._gradients.see_update(optimizer)

    def _watch_checkpoints(self, module: Any) -> None:
        def count(*_: Any, **__: Any) -> None:
            torch = self._torch
            self._work.checkpoints += torch.is_grad_enabled() and not torch.compiler.is_compiling()

        if frame := getattr(module, "_CheckpointFrame", None):
            call_before(frame, "__init__", count)

    def _on_phase(self, _phase: str) -> None:
        self._work.phases += 1

    def _end_step(self) -> None:
        if not self._active:
            self._announce()
        number, readings = self._clock.count, self._meter.read()
        self._timeline.end_step(number, readings, len(self._losses))
        self._work.end_step(number)
        self._terms.end_step(number)
        self._loaders.end_step(number)
        self._rates.end_step(number)
        self._channel.tell_step(number)
        if self._inspector:
            self._inspector.end_step(number)
        if self._turns:
            self._turns.end_step(number)
        if self._cap:
            for device in readings:
                self._cap.cover(device)
        done = number if self._clock.reached(number) else number - 1
        if stop_step := self._channel.stop_step():
            self._steps = min(self._steps, max(stop_step, done))
        if done >= self._steps:
            self._stop()
        if self._has_seen_enough():
            self._channel.ask_to_stop()
        if self._turns and (turn := self._turns.due(done)):
            flushed = self._turns.switch(turn, list(readings))
            self._timeline.resume(self._meter.read() if flushed else None)

    def _has_seen_enough(self) -> bool:
        if self._turns and self._turns_problem():
            return True
        ends = [end.losses_seen for end in self._timeline.ends[-9:]]
        return self._settings["stop_on_bad_loss"] and self._losses.diverged(ends)

    def _turns_problem(self) -> str:
        return figures.turns_problem(self._timeline, self._meter.has_graphs, bool(self._turns))

    def _announce(self) -> None:
        self._active = True
        distributed = self._torch.distributed
        joined = distributed.is_available() and distributed.is_initialized()
        nodes = (self._settings["meeting"] or {}).get("nodes", 1)
        share = distributed.get_world_size() // nodes if joined else 1
        self._identity["rank"] = distributed.get_rank() if joined else _rank()
        self._identity["local_ranks"] = int(os.environ.get("LOCAL_WORLD_SIZE") or share)
        self._report_at_exit_of_fork()

    def _stop(self) -> None:
        try:
            self._report(stopped=True, error=None)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            sys.stderr.flush()
            os._exit(1)
        while True:
            with contextlib.suppress(BaseException):
                time.sleep(3600)

    def _on_exit(self) -> None:
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        if not self._reported and self._channel.is_open():
            self._report(stopped=False, error=error if isinstance(error, Exception) else None)

    def _report(self, stopped: bool, error: Exception | None) -> None:
        self._reported = True
        gc.disable()  # Reading a long history makes millions of objects.
        with contextlib.suppress(ValueError):  # A launcher ends all ranks when one fails.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        del self._timeline.ends[self._steps :]
        modules = sorted({*self._modules, *source_files.own_modules(), *self._opened.inputs()})
        record: dict[str, Any] = {**self._identity, "stopped": stopped, "modules": modules}
        if error:
            adapter = readback.adapter()
            record["error"] = f"{type(error).__name__}: {error}"
            record["refusal"] = (adapter and adapter.refusal()) or ""
        try:
            self._measure(record, stopped)
        except RuntimeError:
            if not error:  # After some errors CUDA answers nothing more. The job's is the cause.
                raise
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        self._channel.report(record)

    def _measure(self, record: dict[str, Any], stopped: bool) -> None:
        torch, timeline = self._torch, self._timeline
        readings = self._meter.read()
        for used in readings:
            torch.cuda.synchronize(used)
        snapshot = torch.cuda.memory._snapshot() if self._recorder else None
        ends = [end.losses_seen for end in timeline.ends] or [len(self._losses)]
        work = self._work.report(self._steps)
        record |= {
            "torch_version": str(torch.__version__),
            "served_by": "" if self._turns else readback.served_by(torch, snapshot),
            "step_seconds": timeline.step_seconds(),
            "losses": self._losses.sums(ends),
            "loss_terms": self._terms.report(),
            "loss_widths": self._widths.report(),
            "loads_state": self._resuming.loads_state,
            "unread_batches": self._resuming.unread_batches,
            "learning_rates": self._rates.per_step()[: self._steps],
            "config_per_step": self._turns.configs[: self._steps] if self._turns else [],
            "turns_problem": self._turns_problem(),
            "checkpoints": self._work.checkpoints,
            "recomputed_share": tally.recomputed_share,
            **work,
            **self._gradients.report(),
            **self._loaders.report(self._steps, self._channel, work),
        }
        if (device := fullest(readings)) is not None:
            record.update(figures.of_device(torch, timeline, device, readings[device]))
            if self._recorder and snapshot:
                steps, path = timeline.readings(device), self._channel.path("csv")
                record["trace_problem"] = self._recorder.save(
                    path, snapshot, device, [*steps, readings[device]], record, stopped
                )
        if self._inspector:
            record["inspection"] = self._inspector.report(self._steps)
        if stopped:
            record["loop_limits"] = loop_limits.of_this_thread()
            record["slices"] = slices.of_this_process()
            record["mean_rates_ahead"] = self._rates.means_ahead()
        if self._loaded and stopped:  # Last, since loading may take memory.
            record["batch_cap"] = self._loaded.cap(set(record["largest_batch_per_step"]) - {0})


def _rank() -> int:
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdigit() else 0


def _seed(torch: Any, seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)
