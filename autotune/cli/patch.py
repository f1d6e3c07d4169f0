"""`autotune patch`: puts a result's values into the job's settings files."""

from typing import Annotated

import typer

from autotune.cli.options import TrackingUriOption, say


def patch(
    source: Annotated[
        str, typer.Argument(metavar="RUN", help="A search's run folder, or its MLflow run id.")
    ],
    tracking_uri: TrackingUriOption = None,
) -> None:
    """Put a result's values into the job's settings files.

    It sets each value by its key, and keeps all else in the file as it is now.
    """
    from autotune.search import patching
    from autotune.search.store.lookup import opened

    with opened(source, tracking_uri, say) as folder:
        for line in patching.apply(folder) or ["No settings file needs a change."]:
            say(line)
