"""Finds a job's run folder, and goes on from the search in it or sets that aside."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

from autotune.configs import Config
from autotune.errors import BadInput
from autotune.jobfile import Job
from autotune.model.journal import Began
from autotune.search.store import fingerprint
from autotune.search.store.folder import (
    DEFAULT_ROOT,
    JOURNAL,
    MANIFEST,
    OLD_REPLAYS,
    RESULT,
    TRIALS,
    Damaged,
    RunFolder,
)
from autotune.search.store.journal import Journal

FORMAT = 2  # Of the folder as a whole. Format 1 had no journal.

_PARTS = {"command": "command, its script, `steps`, `gpus` or `seed`"}  # They share one digest.

Say = Callable[[str], None]


def folder_of(job: Job, out: Path | None) -> RunFolder:
    """The job's run folder. Two job files of one name never share one."""
    if out:
        return RunFolder(out)
    usual = RunFolder(DEFAULT_ROOT / job.name)
    mark = hashlib.sha256(os.fsencode(job.path)).hexdigest()[:6]
    apart = RunFolder(DEFAULT_ROOT / f"{job.name}-{mark}")
    owner = _owner(usual)
    is_taken = owner not in (None, job.path) and owner and owner.exists()  # Or it has only moved.
    return apart if is_taken or apart.path.exists() else usual


def resume(folder: RunFolder, job: Job, marks: Mapping[str, str], say: Say) -> Journal:
    journal = Journal(folder)
    try:
        began = _manifest(folder) or next(iter(journal.of(Began)), None)
    except Damaged:
        if not journal.of(Began):
            if not {JOURNAL, OLD_REPLAYS, TRIALS} & set(folder.has_ours()):
                raise BadInput(_not_ours(folder, MANIFEST)) from None
            return begin(folder, job, marks, say, f"{folder.path / MANIFEST} is damaged")
        began = journal.of(Began)[0]
    if began is None:
        if clash := folder.has_ours():
            raise BadInput(_not_ours(folder, clash[0]))
        return begin(folder, job, marks, say)
    old = began.fingerprint
    if changed := [_PARTS.get(key, key) for key in old if old[key] != marks.get(key)]:
        return begin(folder, job, marks, say, f"The {' and the '.join(changed)} changed")
    if edited := fingerprint.edited_source(job, journal.observations()):
        return begin(folder, job, marks, say, f"{edited} changed")
    if _spill_of_result(folder) > job.spill:  # Nothing may fit now, and that result must not go.
        return begin(folder, job, marks, say, "`spill` is lower than in the last result")
    if journal.damaged_lines:
        say(f"{journal.damaged_lines} damaged line(s) of {JOURNAL} are dropped, and done again.")
    if is_copy := _is_a_copy(folder, began):  # It must not replace the original in MLflow.
        began.search_id = (journal.of(Began) or [began])[0].search_id = uuid.uuid4().hex
    if is_copy or journal.damaged_lines or not journal.of(Began):
        journal.rewrite([*([] if journal.of(Began) else [began]), *journal.records])
    _write_manifest(folder, job, began)
    if runs := len(journal.observations()):
        say(f"Going on from the {runs} run(s) in {folder.path}. For new runs, use another --out.")
    return journal


def begin(
    folder: RunFolder, job: Job, marks: Mapping[str, str], say: Say, why: str = ""
) -> Journal:
    if folder.has_ours():
        say(f"{why}, so this search starts afresh. The old one is now in {folder.set_aside()}.")
    began = Began(search_id=uuid.uuid4().hex, job_file=str(job.path), fingerprint=dict(marks))
    _write_manifest(folder, job, began)
    journal = Journal(folder)
    journal.rewrite([began])
    return journal


def _is_a_copy(folder: RunFolder, began: Began) -> bool:
    """Whether the same search still lies in the folder where its result was written."""
    with contextlib.suppress(BadInput, OSError):
        original = RunFolder(Path(folder.result().run_folder))
        theirs = None if original.path.samefile(folder.path) else _manifest(original)
        return bool(theirs and theirs.search_id == began.search_id)
    return False


def _spill_of_result(folder: RunFolder) -> int:
    """The `spill` of the stored winner, if it needed any."""
    with contextlib.suppress(BadInput):
        if (best := folder.result().best) and best.peak_spilled_bytes:
            return Config(best.config).spill_bytes
    return 0


def _manifest(folder: RunFolder) -> Began | None:
    content = folder.read(MANIFEST, FORMAT)
    return content if content is None else folder.parse(MANIFEST, Began, content)


def _write_manifest(folder: RunFolder, job: Job, began: Began) -> None:
    content = began.model_dump(include={"search_id", "fingerprint"})
    folder.write(MANIFEST, {"format": FORMAT, **content, "job_file": str(job.path)})


def _owner(folder: RunFolder) -> Path | None:
    """The job file that a folder was made for. Format 1 named it only in the result."""
    with contextlib.suppress(BadInput):
        result = folder.result()
        if Path(result.run_folder).resolve() != folder.path.resolve():  # It came with its project.
            return Path(result.job_file)
    for name in (MANIFEST, RESULT):
        try:
            job_file = (folder.read(name, FORMAT) or {}).get("job_file")
        except BadInput:
            continue
        if job_file:
            return Path(str(job_file))
    return None


def _not_ours(folder: RunFolder, name: str) -> str:
    return f"{folder.path} holds a `{name}` that no search wrote. Choose another folder with --out."
