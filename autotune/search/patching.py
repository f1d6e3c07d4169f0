"""Writes a result's values into the user's settings files: all of them, or none."""

from contextlib import ExitStack
from pathlib import Path

from autotune.errors import BadInput
from autotune.jobfile.settings.settings_file import SettingsFile
from autotune.model.result import SearchResult
from autotune.search.store.folder import RunFolder, moved_along
from autotune.trials.secrets import redact


def apply(folder: RunFolder) -> list[str]:
    """Sets the values by their keys, and returns a line on each that it changed."""
    result = folder.result()
    if not (applied := result.apply):
        raise BadInput(f"The search `{result.name}` found nothing that fits, and has no values.")
    texts, said = {}, []
    for name, entries in applied.needs.files.items():
        file = SettingsFile.read(_located(Path(applied.needs.folder, name), result, folder))
        for key, text in (entry for entry in entries.items() if not file.holds(*entry)):
            if key not in (*file.values, *applied.new_keys.get(name, ())):
                raise BadInput(f"{file.path} no longer has `{key}`. Search again.")
            texts[file.path] = file.changed(entries).text
            said.append(redact(f"{file.path}: {key}={text}, was {file.values.get(key, 'unset')}."))
    with ExitStack() as stack:  # In place, so that a file keeps its owner and its links.
        for opened in [stack.enter_context(path.open("r+b")) for path in texts]:
            opened.write(texts[Path(opened.name)].encode())
            opened.truncate()
    return said


def _located(path: Path, result: SearchResult, folder: RunFolder) -> Path:
    """Where a file lies now. Raises BadInput if it may be that of another copy of the project."""
    now = Path(moved_along(str(path), result.run_folder, folder.path))
    is_apart = now == path and Path(result.run_folder).resolve() != folder.path.resolve()
    if is_apart and not path.is_relative_to(Path.cwd()):
        raise BadInput(
            f"This result is for {path}, which is outside this folder. Start in a folder above "
            "that file. For a copy of the project, name the copy's own run folder."
        )
    return now
