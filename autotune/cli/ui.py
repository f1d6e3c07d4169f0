"""`autotune ui`: serves MLflow's pages for the local searches."""

from pathlib import Path
from typing import Annotated

import typer


def ui(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[RUN_FOLDER]", help="Default: ./autotune-runs.")
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port, on 127.0.0.1.")] = 5000,
) -> None:
    """Browse your searches in MLflow, on this machine only."""
    from autotune.model.result import Tracking
    from autotune.outputs.mlflow import DATABASE, database, link, ui
    from autotune.search.store.folder import DEFAULT_ROOT, RESULT, RunFolder, moved_along

    folder = folder or DEFAULT_ROOT
    path, where = folder / DATABASE, Tracking()
    if (folder / RESULT).exists():
        result = RunFolder(folder).result()
        where = result.mlflow
        if where.tracking_uri.startswith("http"):
            print(f"This search is on a server: {link(where.tracking_uri, where)}")
            return
        # The folder may have been moved alone, or with the others that share its database.
        stored = str(database.path_of(where.tracking_uri) or path)
        along = Path(moved_along(stored, result.run_folder, folder.absolute()))
        places = (path, along, folder.resolve().parent / DATABASE)
        path = next((place for place in places if place.exists()), path)
    ui.serve(path, port, where)
