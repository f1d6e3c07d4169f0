"""The search without a GPU: everything about memory comes from the job's `trace:`."""

from __future__ import annotations

import shutil

from autotune.configs import DEFAULT
from autotune.errors import BadInput
from autotune.jobfile import Space
from autotune.native import library
from autotune.runtime.adapter_build import find_compiler
from autotune.search import stages
from autotune.search.folder import TRACES
from autotune.search.stages import Search


def rehearse(search: Search) -> None:
    """Runs the command once under the probe, on no GPU."""
    result = search.runs.once("rehearse", DEFAULT)
    if result.status != "ok":
        raise search.runs.broken(result, "The command does not work.")
    search.torch_version = next((rank.torch_version for rank in result.ranks), None)
    if not search.traces:
        raise BadInput(
            f"{search.job.path}: the command ran for {search.runs.done[-1].summary().steps} steps, "
            "but `gpus: 0` takes its memory from `trace`, which is missing."
        )


def predict(search: Search) -> None:
    _keep_trace(search)
    search.torch_version = search.torch_version or search.traces[0].torch_version
    space = _usable(search, search.job.space.for_torch(search.torch_version))
    stages.explain(search)
    stages.screen(search, space, search.job.memory_limit)
    stages.pick_from_screening(search)


def _usable(search: Search, space: Space) -> Space:
    is_built = any(library.cache_directory().glob("adapter-*.so"))
    if space.torch_only() == space or is_built or find_compiler():
        return space
    search.warnings.append(
        "No C++ compiler was found, and the bundled backends need one to build their torch "
        "adapter. Only torch's own settings were tuned. Install g++ or set CXX to search them all."
    )
    return space.torch_only()


def _keep_trace(search: Search) -> None:
    source = search.traces[0].path
    kept = search.folder.path / TRACES / source.name
    if not kept.exists():
        kept.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, kept.with_name(".partial")).replace(kept)
