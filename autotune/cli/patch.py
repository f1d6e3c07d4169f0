"""`autotune patch`: puts a result's values into the job's settings files."""

import stat
from typing import Annotated

import typer

from autotune.cli.options import TrackingUriOption, say
from autotune.errors import BadInput
from autotune.files import write_atomic
from autotune.trials.secrets import redact


def patch(
    source: Annotated[
        str, typer.Argument(metavar="RUN", help="A search's run folder, or its MLflow run id.")
    ],
    tracking_uri: TrackingUriOption = None,
) -> None:
    """Put a result's values into the job's settings files.

    It sets each value by its key, and keeps all else in the file as it is now.
    """
    from autotune import jobfile
    from autotune.outputs.settings import spell
    from autotune.search.store.folder import job_file_of
    from autotune.search.store.lookup import opened

    with opened(source, tracking_uri, say) as folder:
        result = folder.result()
    if result.apply is None:
        raise BadInput(f"The search {source} found nothing that fits, and has no patch.")
    job = jobfile.load(job_file_of(result, "Make the edits of best.patch yourself."))
    job = job.at(job.point_with(result.apply.parameters))
    wanted = {file: job.real_files[name] for name, file in job.originals.items()}
    changed = {file: file.changed(entries) for file, entries in wanted.items()}  # All, or none.
    for file in (file for file in wanted if changed[file] != file):
        mode = stat.S_IMODE(file.path.stat().st_mode)
        write_atomic(file.path, changed[file].text, 0o600)
        file.path.chmod(mode)
        new = {key: text for key, text in wanted[file].items() if not file.holds(key, text)}
        say(redact(f"{file.path} now has {spell(new)}."))
