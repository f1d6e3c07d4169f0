"""Autotune from Python. Each function does what the command of its name does, and raises the
errors of `autotune.errors` where the command would exit with their codes.

Heavy libraries are imported by the function that needs them.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from autotune import configs, traces
from autotune import replay as replaying
from autotune.errors import BadInput, NothingFits
from autotune.units import parse_size

if TYPE_CHECKING:
    from autotune.diagnosis import Answer
    from autotune.model.result import SearchResult
    from autotune.search.verifying import Verification

__all__ = ["diagnose", "replay", "search", "verify"]


def _quiet(_line: str) -> None:
    pass


def search(
    job: str | Path,
    out: str | Path | None = None,
    *,
    ray_address: str | None = None,
    tracking_uri: str | None = None,
    progress: Callable[[str], None] = _quiet,
) -> SearchResult:
    """Searches, or resumes. The result is the content of result.json."""
    from autotune import jobfile
    from autotune.search.loop import run_search

    folder = None if out is None else Path(out)
    result = run_search(jobfile.load(job), folder, ray_address, tracking_uri, progress)
    if result.best is None:
        raise NothingFits(result.verdict.headline)
    return result


def replay(
    trace: str | Path, config: str, capacity: str | int | None = None
) -> replaying.ReplayResult:
    """Predicts the memory that a configuration would reserve for a trace."""
    from autotune.doctor import prices

    loaded = traces.load(Path(trace))
    parsed = configs.parse(config, loaded.stated_torch)
    return replaying.replay_in_full(loaded, parsed, parse_capacity(capacity), prices.load())


def diagnose(trace: str | Path, capacity: str | int | None = None) -> Answer:
    """Explains a trace or snapshot as a `Diagnosis`, and a log or health lines as a `Brief`."""
    from autotune.diagnosis.inputs import Reader
    from autotune.doctor import prices

    return Reader(parse_capacity(capacity), prices=prices.load()).answer(Path(trace))


def verify(
    folder: str | Path,
    *,
    job: str | Path | None = None,
    ray_address: str | None = None,
    tracking_uri: str | None = None,
    progress: Callable[[str], None] = _quiet,
) -> Verification:
    """Checks that a result still holds. A regression is no error: see `ok` and `regressions`."""
    from autotune.search import verifying
    from autotune.search.store.lookup import opened

    with opened(str(folder), tracking_uri, progress) as found:
        return verifying.verify(found, Path(job) if job else None, ray_address, progress)


def parse_capacity(text: str | int | None) -> int | None:
    if text is None:
        return None
    try:
        capacity_bytes = parse_size(text)
    except BadInput as error:
        raise BadInput(f"--capacity: {error}") from None
    if capacity_bytes < 1 << 20:
        raise BadInput(f"--capacity: `{text}` is less than 1 MiB. Give a unit, as in 40GiB.")
    return capacity_bytes
