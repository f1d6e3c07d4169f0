"""Code that runs inside the user's process. It imports the standard library and torch only."""

import sys


def mark_step() -> None:
    """Ends one step of a job that counts its own. Outside a trial this does nothing."""
    probe = sys.modules.get("autotune.runtime.probe.rank")
    if probe is not None:
        probe.mark_step()
