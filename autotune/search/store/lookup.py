"""Opens the search that a user names, by its run folder or its MLflow run id."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from autotune.outputs.mlflow import choose_uri, fetch
from autotune.search.store.folder import DEFAULT_ROOT, RunFolder


@contextmanager
def opened(
    source: str, tracking_uri: str | None, say: Callable[[str], None]
) -> Iterator[RunFolder]:
    """Yields the run folder. For a run id it is a scratch one, with the result and its export."""
    if not fetch.is_run_id(source):
        yield RunFolder(Path(source))
        return
    with tempfile.TemporaryDirectory() as scratch:
        uri = choose_uri(tracking_uri, DEFAULT_ROOT)
        yield RunFolder(fetch.fetch_run(source, uri, Path(scratch), say))
