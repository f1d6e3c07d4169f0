"""Gives each trial's torchrun a port of its own, whichever one the command names."""

from __future__ import annotations

import socket
from typing import Any

from autotune.runtime.activate import hook
from autotune.runtime.patching import call_before


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def isolate_rendezvous() -> None:
    """Covers torchrun and the launchers built on it, such as `accelerate launch`."""
    hook.after_import(
        "torch.distributed.launcher.api", lambda api: call_before(api, "launch_agent", _move)
    )


def _move(config: Any, *_: Any, **__: Any) -> None:
    if config.max_nodes == 1 and config.rdzv_backend in ("static", "c10d"):
        config.rdzv_endpoint = f"127.0.0.1:{free_port()}"
