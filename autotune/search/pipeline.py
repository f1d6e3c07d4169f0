"""A whole search, from a job to its run folder."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from autotune import traces
from autotune.errors import BadInput, JobBroken
from autotune.files import write_atomic
from autotune.jobfile import Job
from autotune.model.journal import Began
from autotune.model.result import SearchResult, Tracking
from autotune.outputs import export, followers
from autotune.outputs import mlflow as tracking
from autotune.search import fingerprint, measuring, predicting, studies
from autotune.search.folder import DEFAULT_ROOT, EXPORTS, RESULT, STUDY, RunFolder
from autotune.search.runs import Runs, SetupChanged
from autotune.search.stages import Search
from autotune.search.summary import summarise
from autotune.traces import Trace
from autotune.trials import machine
from autotune.trials.ray.cluster import Cluster

Mode = Literal["measure", "rehearse", "predict"]
Say = Callable[[str], None]


def mode_of(job: Job, has_cluster: bool) -> Mode:
    if job.command and job.gpus == 0:
        return "rehearse"
    if job.command and (has_cluster or machine.local_gpus()):
        return "measure"
    if job.trace is None:
        raise JobBroken(
            f"{job.path}: there is no GPU here, and the job has no `trace` to predict from. Add "
            "one, search on a machine with a GPU, or name a cluster with --ray-address."
        )
    return "predict"


def check(job: Job, mode: Mode) -> Trace | None:
    """Finds bad input before anything starts. Returns the job's trace, if it will be used."""
    job.current_config()
    if mode == "measure" or job.trace is None:
        return None
    trace = traces.load(job.trace)
    if mode == "predict":
        job.space.for_torch(trace.torch_version)
    return trace


def folder_of(job: Job, out: Path | None) -> RunFolder:
    return RunFolder(out or DEFAULT_ROOT / job.name)


def tracking_uri_of(out: Path | None, given: str | None) -> str:
    """Searches in the default place share one database."""
    return tracking.choose_uri(given, RunFolder(out or DEFAULT_ROOT).path)


def run_search(
    job: Job,
    out: Path | None = None,
    ray_address: str | None = None,
    tracking_uri: str | None = None,
    say: Say = lambda _line: None,
    cluster: Callable[[], Cluster] | None = None,
) -> SearchResult:
    """`cluster` makes the Cluster, where that is not simply the one at `ray_address`."""
    mode = mode_of(job, bool(ray_address or cluster))
    trace = check(job, mode)
    folder = folder_of(job, out)
    if trace and folder.owns(trace.path):
        raise BadInput(
            f"{job.path}: its trace is part of the search in {folder.path}, which this one would "
            "replace. Copy the trace elsewhere, or choose another folder with --out."
        )
    uri = tracking_uri_of(out, tracking_uri)
    gpus = machine.local_gpus() if mode == "measure" and not ray_address else []
    marks = fingerprint.of(job, trace.digest if trace else None, gpus)

    def attempt() -> SearchResult:
        with Runs(job, folder, cluster or (lambda: Cluster(ray_address, job.gpus)), say) as runs:
            search = Search(job, folder, runs, say, job.current_config().text)
            search.traces = [trace] if trace else []
            if mode == "rehearse":
                predicting.rehearse(search)
            if mode != "measure":
                predicting.predict(search)
            standing = measuring.measure(search) if mode == "measure" else None
        result = summarise(search, standing)
        _publish(search, result, uri)
        return result

    with folder.locked():
        if job.command and mode == "predict":
            say("There is no GPU here, so memory is predicted from the job's trace.")
        if note := folder.claim(marks):
            say(note)
        try:
            return attempt()
        except SetupChanged as change:
            say(folder.start(marks, str(change)) or "")
            return attempt()


def _publish(search: Search, result: SearchResult, uri: str) -> None:
    """The folder is complete before MLflow is tried, and again after it."""
    folder = search.folder
    for form, name in EXPORTS.items():
        if result.apply:
            write_atomic(folder.path / name, export.render(result.apply.variables, form))
        else:
            (folder.path / name).unlink(missing_ok=True)
    result.mlflow = Tracking(tracking_uri=tracking.without_password(uri))
    folder.write(RESULT, result.model_dump())
    studies.save(search.studies, folder.path / STUDY)
    search.say("Writing the report and the MLflow runs.")
    for follower in followers.for_search(search.job, folder.path, uri):
        try:
            follower.on(Began(search_id=folder.search_id, fingerprint={}))
            follower.finish(result, search.traces)
        finally:
            follower.close(None)
        folder.write(RESULT, result.model_dump())
