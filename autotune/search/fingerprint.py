"""What must stay the same for a search to go on from an earlier one's results.

Budgets and thresholds are left out: a larger budget goes on from the runs already made. Only
hashes are kept, since commands and variables can hold secrets.
"""

from __future__ import annotations

import hashlib
import shlex
import shutil
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from autotune import __version__
from autotune.jobfile import Job

_MAX_SCRIPT_BYTES = 2**24


def of(job: Job, trace_digest: str | None, gpus: Sequence[str]) -> dict[str, str]:
    parts = {
        "command": (job.command, job.steps, job.gpus, job.seed, _scripts(job)),
        "environment": sorted(job.trial_env.items()),
        "space": [(branch.backend, branch.knobs) for branch in job.space.branches],
        "memory limit": job.memory_limit,
        "trace": trace_digest,
        "torch version": _torch_versions(job) if job.command else None,
        "GPU": sorted(set(gpus)),
        "autotune version": __version__,
    }
    return {key: _digest(repr(value).encode()) for key, value in parts.items()}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _words(job: Job) -> list[str]:
    try:
        return shlex.split(job.command_line or "")
    except ValueError:
        return (job.command_line or "").split()


def _scripts(job: Job) -> list[str]:
    """The scripts that the command starts. Other files that it names may be its own output."""
    digests = []
    for word in _words(job):
        path = job.folder / word
        if word.endswith((".py", ".sh")) and len(word) < 250 and path.is_file():
            with path.open("rb") as script:
                digests.append(_digest(script.read(_MAX_SCRIPT_BYTES)))
    return digests


def _torch_versions(job: Job) -> list[str]:
    """Ours, and the one beside the command's program. Each run is checked again as it ends."""
    first = next(iter(_words(job)), "")
    program = shutil.which(job.folder / first if "/" in first else first, path=job.env.get("PATH"))
    beside = Path(program).parent.parent.glob("lib/python3*/*-packages") if program else []
    found = metadata.distributions(name="torch", path=[str(path) for path in beside])
    return sorted({dist.version for dist in (*found, *metadata.distributions(name="torch"))})
