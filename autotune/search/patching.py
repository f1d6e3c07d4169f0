"""Writes a result's values into the user's settings files: all of them, or none."""

from contextlib import ExitStack
from pathlib import Path

from autotune import jobfile
from autotune.errors import BadInput
from autotune.jobfile.settings.settings_file import SettingsFile
from autotune.model.result import SearchResult
from autotune.search.store.folder import RunFolder, job_file_of, moved_along
from autotune.trials.secrets import redact


def apply(folder: RunFolder) -> list[str]:
    """Sets the values by their keys, and returns a line on each that it changed."""
    result = folder.result()
    if not (applied := result.apply):
        raise BadInput(f"The search `{result.name}` found nothing that fits, and has no values.")
    texts, said = {}, []
    for name, entries in applied.needs.files.items():
        file = SettingsFile.read(_located(Path(applied.needs.folder, name), result, folder))
        secrets = _secrets(result, file, applied.secret_keys.get(name, []))
        changes = {k: text for k, text in (entries | secrets).items() if not file.holds(k, text)}
        for key, text in changes.items():
            if key not in (*file.values, *applied.new_keys.get(name, ())):
                raise BadInput(f"{file.path} no longer has `{key}`. Search again.")
            change = f"{key}={text}, was {file.values.get(key, 'unset')}"
            said.append(redact(f"{file.path}: {f'{key} is set' if key in secrets else change}."))
        if changes:
            texts[file.path] = file.changed(entries | secrets).text
    with ExitStack() as stack:  # In place, so that a file keeps its owner and its links.
        for opened in [stack.enter_context(path.open("r+b")) for path in texts]:
            opened.write(texts[Path(opened.name)].encode())
            opened.truncate()
    return said


def _secrets(result: SearchResult, file: SettingsFile, keys: list[str]) -> dict[str, str]:
    """The values of these keys, from the job file, since no result holds them."""
    if not (keys and result.apply):
        return {}
    job = jobfile.load(job_file_of(result, "Apply best.patch instead."))
    job = job.at(job.point_with(result.apply.parameters))
    own = (job.real_files[n] for n, one in job.originals.items() if one.path == file.path.resolve())
    values = next(own, {})
    for key in set(keys) - values.keys():
        raise BadInput(f"{job.path} no longer sets `{key}` in {file.path}. Search again.")
    return {key: values[key] for key in keys}


def _located(path: Path, result: SearchResult, folder: RunFolder) -> Path:
    """Where a file lies now. Raises BadInput if it may be that of another copy of the project."""
    now = Path(moved_along(str(path), result.run_folder, folder.path))
    job_file, here = Path(result.job_file), Path.cwd()
    is_near = now != path or path.is_relative_to(here) or job_file.parent == here
    is_in_place = Path(result.run_folder).resolve() == folder.path.resolve()
    if not (now.is_file() and (is_near or (is_in_place and not Path(job_file.name).exists()))):
        raise BadInput(
            f"This result is for {path}, which is gone or outside this folder. Start in a folder "
            "above that file. In a copied or moved project, name its own run folder, or apply "
            "best.patch."
        )
    return now
