"""What "best" means. Predicted and measured searches share it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from autotune.configs import Config
from autotune.model.result import Screened

# On a front, a slower configuration must save this much to be worth a run of its own.
WORTH_A_RUN = 0.001
# One map call of about 50 microseconds, as a share of a job of ten minutes.
_SHARE_PER_MAP = 1e-7


def choose(sizes: Mapping[str, float], min_gain: float) -> str | None:
    """The smallest, but a bundled backend must beat torch by `min_gain`. Ties go to the first."""
    torch = min((c for c in sizes if not Config(c).bundled), key=sizes.__getitem__, default=None)
    ours = min((c for c in sizes if Config(c).bundled), key=sizes.__getitem__, default=None)
    if torch is None or ours is None:
        return torch or ours
    gain = 1 - sizes[ours] / max(sizes[torch], 1)
    return ours if gain > 0 and gain >= min_gain else torch


def slowdown(entry: Screened) -> float:
    return entry.predicted_slowdown or 0.0


def driver_load(entry: Screened) -> float:
    """Also counts the calls that do not recur: small pages can be slow before they settle."""
    return slowdown(entry) + entry.pages_mapped * _SHARE_PER_MAP


def slowdown_limit(max_slowdown: float, baselines: Iterable[Screened]) -> float:
    """Under a memory limit even the fastest baseline may pay for flushing its cache."""
    return max_slowdown + min((slowdown(entry) for entry in baselines if not entry.oom), default=0)


def preference(entry: Screened) -> tuple[float, ...]:
    """Sorts the smaller first, then the faster, then the one that sets fewer knobs."""
    return entry.peak_reserved_bytes, slowdown(entry), entry.config.count(","), entry.pages_mapped


def best_bargain(entries: Sequence[Screened]) -> Screened:
    """The smallest, or a near-tie that saves a larger share of time than it adds in memory."""
    smallest = max(min(entry.peak_reserved_bytes for entry in entries), 1)
    near = [e for e in entries if e.peak_reserved_bytes <= smallest * (1 + WORTH_A_RUN)]
    return min(near, key=lambda entry: entry.peak_reserved_bytes / smallest + driver_load(entry))


def family(config: str) -> str:
    """Configurations of one family work or fail together on a given job and machine."""
    parsed = Config(config)
    return "expandable" if "expandable_segments" in parsed.options else parsed.backend


def fronts(screened: Iterable[Screened]) -> tuple[tuple[Screened, ...], ...]:
    """Each family's trade-offs between memory and speed, from the smallest to the fastest."""
    by_family: dict[str, list[Screened]] = {}
    for entry in sorted(screened, key=lambda entry: (driver_load(entry), preference(entry))):
        if entry.oom:
            continue
        front = by_family.setdefault(family(entry.config), [])
        enough = front[0].peak_reserved_bytes * (1 - WORTH_A_RUN) if front else float("inf")
        if entry.peak_reserved_bytes < enough:
            front.insert(0, entry)
    return tuple(map(tuple, by_family.values()))


def without_host_options(config: str) -> str:
    """Pinned-memory options can change a job's speed, but not its GPU memory."""
    return ",".join(part for part in config.split(",") if not part.startswith("pinned_"))


def within(screened: Sequence[Screened], limit: float) -> list[Screened]:
    """Those that fit and are fast enough, or else the fastest one that fits."""
    fitting = sorted((entry for entry in screened if not entry.oom), key=preference)
    fast = [entry for entry in fitting if slowdown(entry) <= limit]
    return fast or sorted(fitting, key=slowdown)[:1]
