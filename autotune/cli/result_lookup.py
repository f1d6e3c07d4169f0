"""Finds the export that `export` and `run` are asked for, and says where it may not fit."""

import contextlib
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

from autotune.cli.options import say
from autotune.commands import script_of
from autotune.errors import BadInput
from autotune.model.result import Apply, SearchResult
from autotune.outputs.export import env_file, formats
from autotune.outputs.mlflow import choose_uri, fetch
from autotune.search.store.folder import DEFAULT_ROOT, EXPORTS, RunFolder
from autotune.search.store.lookup import opened
from autotune.trials.machine import local_gpus

_FIT_UNCHECKED = (
    "This result was searched on the CPU, so nothing has checked that its parameters fit on a GPU."
)


def find_result(
    source: str | None,
    job: str | None,
    gpu: str | None,
    experiment: str | None,
    tracking_uri: str | None,
    command: list[str] | None = None,
) -> tuple[SearchResult, Apply]:
    """The result in a run folder, of an MLflow run id, or of the job that runs `command`.

    An empty `command` stands for that of the job file in the current folder.
    """
    if bool(source) == bool(job):
        raise BadInput("Name one of these: a run folder, an MLflow run id, or --job-name NAME.")
    gpu = gpu or next(iter(local_gpus()), None)
    if job:
        uri = choose_uri(tracking_uri, DEFAULT_ROOT)
        script, within = script_of(command or [], Path.cwd()), Path.cwd() if command == [] else None
        found = fetch.newest(job, gpu, uri, experiment, script, within)
        say(f"Using {found}.")
        if found.doubt:
            say(f"Warning: {found.doubt}")
        source = found.run_id
    assert source
    with opened(source, tracking_uri, say) as folder:
        result = folder.result()
        if result.apply is None:
            raise BadInput(f"The search {source} found nothing that fits, and has no export.")
        _follow_edits(result.apply, folder.path / EXPORTS["env"])
    for doubt in _doubts(result, gpu):
        say(f"Warning: {doubt}")
    return result, result.apply


def _follow_edits(apply: Apply, path: Path) -> None:
    """Takes the variables from `best.env` if it was edited, since `verify` checks those."""
    if path.is_file():
        stored = env_file.read_env_file(path).items()
        variables = {k: v for k, v in stored if not k.startswith(formats.PARAMETER_PREFIX)}
        if variables != apply.variables:
            say(f"{path} has been edited since the search, and its variables are used.")
            apply.variables = env_file.checked(path, variables)


def warn_of_export(path: Path, parameters: Mapping[str, str]) -> None:
    """Warns if the result beside an exported file has these parameters from the CPU."""
    with contextlib.suppress(BadInput):  # The file may have been copied out of its run folder.
        result = RunFolder(path.parent).result()
        chosen = result.apply.parameters if result.apply else {}
        if parameters == {n: str(one) for n, one in chosen.items()} and _changed_on_cpu(result):
            say(f"Warning: {_FIT_UNCHECKED}")


def _is_from_cpu(result: SearchResult) -> bool:
    return bool(result.tuning) and not (result.gpus or result.device_name)


def _changed_on_cpu(result: SearchResult) -> bool:
    today, apply = result.baselines.current, result.apply
    return _is_from_cpu(result) and bool(today and apply and today.parameters != apply.parameters)


def _doubts(result: SearchResult, gpu: str | None) -> Iterator[str]:
    if _changed_on_cpu(result):
        yield _FIT_UNCHECKED
    elif _is_from_cpu(result):
        yield from [f"This result was measured on the CPU, not on {gpu}."] if gpu else []
    elif not result.device_name:
        yield "This result does not say which GPU it is for."
    elif not gpu:
        yield f"This result is for {result.device_name}, and no GPU is here to compare."
    elif not fetch.is_model(gpu, result.device_name):
        yield f"This result is for {result.device_name}, not for {gpu}. Search again on this GPU."
    here = metadata.version("torch").partition("+")[0]
    if not result.torch_version:
        yield "This result does not say which torch it is for."
    elif result.torch_version.partition("+")[0] != here:
        yield (
            f"This result is for torch {result.torch_version}, and torch {here} is installed "
            "here. `autotune verify` checks whether it still holds."
        )
