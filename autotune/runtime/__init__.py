"""Code that runs inside the user's process. It imports the standard library and torch only."""

import sys


def mark_step() -> None:
    """Ends one step of a job that counts its own. It does nothing unless the job is followed."""
    for name in ("autotune.runtime.probe.rank", "autotune.runtime.watch.clock"):
        if name in sys.modules:
            sys.modules[name].mark_step()
