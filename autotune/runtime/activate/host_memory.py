"""Refuses a `spill` that this machine could not pin. Finding out at the peak would kill the job."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from autotune.errors import BadInput
from autotune.native import library

_GIB = 1 << 30
# Pinned memory cannot be paged out, and the job itself needs host memory too.
_PINNABLE_SHARE = 0.8
# What launchers call the number of ranks on this machine.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_NTASKS_PER_NODE",
)


def check_spill(
    canonical_config: str, environment: Mapping[str, str] = os.environ, root: Path = Path("/")
) -> None:
    knobs = dict(pair.split(":") for pair in canonical_config.split(","))
    if "spill" not in knobs:
        return
    counts = (environment.get(name, "") for name in _LOCAL_RANKS)
    ranks = next((max(1, int(count)) for count in counts if count.isdecimal()), 1)
    total_bytes, holder = min(_limits(root))
    most_bytes = int(total_bytes * _PINNABLE_SHARE) // ranks
    if library.parse_size(knobs["spill"]) > most_bytes:
        each = f" for each of {ranks} ranks" if ranks > 1 else ""
        raise BadInput(
            f"spill:{knobs['spill']}{each} is more than can be pinned: {holder} has "
            f"{total_bytes / _GIB:.1f} GiB, of which spill may take {_PINNABLE_SHARE:.0%}. "
            f"Set it to {most_bytes >> 20}MiB or less."
        )


def _limits(root: Path) -> Iterator[tuple[int, str]]:
    yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "this machine"
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (Path(group), *Path(group).parents):
            file = root / "sys/fs/cgroup" / controllers / folder.relative_to("/") / name
            if file.exists() and (text := file.read_text().strip()).isdecimal():
                yield int(text), "this job's cgroup"
