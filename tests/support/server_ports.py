"""Ports for servers that take many seconds to start."""

import contextlib
import random
import socket

# Above the ports of Ray's workers, and below those that the kernel gives to whoever binds port 0.
_UNASKED = range(20_000, 32_768)


def server_port():
    """A free port that no other process is handed before the server has bound it."""
    while True:
        port = random.SystemRandom().choice(_UNASKED)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
