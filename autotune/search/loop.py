"""A whole search, from a job to its run folder."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal

from autotune import commands, traces
from autotune.errors import BadInput, JobBroken
from autotune.files import write_atomic
from autotune.jobfile import Job
from autotune.model.journal import Concluded, Follower
from autotune.model.result import Apply, SearchResult, Tracking
from autotune.outputs import export
from autotune.outputs import mlflow as tracking
from autotune.outputs.mlflow.follower import MlflowFollower
from autotune.outputs.progress import ProgressLines
from autotune.outputs.report import ReportFollower
from autotune.search import spilling
from autotune.search.explain.applying import patch_mode
from autotune.search.explain.summary import summarise
from autotune.search.findings import Findings
from autotune.search.propose.next_runs import NextRuns
from autotune.search.scripts_setting import with_scripts_setting
from autotune.search.session import Session, SetupChanged
from autotune.search.store import fingerprint, resuming
from autotune.search.store.folder import DEFAULT_ROOT, EXPORTS, PATCH, RESULT, RunFolder
from autotune.search.store.journal import Journal
from autotune.search.todays_setting import TodaysSetting, with_its_spill
from autotune.traces import Trace
from autotune.trials import machine
from autotune.trials.protection.protected_command import Permissions
from autotune.trials.ray.cluster import Cluster

Mode = Literal["measure", "rehearse", "predict"]
Say = Callable[[str], None]


def check_command(job: Job) -> None:
    """Raises BadInput if at any point the command is broken, or starts the job out of our sight."""
    try:
        commands.refuse_malformed(job.at(job.grid.today).command or "")
        for point in job.grid.samples:
            commands.refuse_leaving(job.at(point).command or "")
    except BadInput as error:
        raise BadInput(f"{job.path}: {error}") from None


def mode_of(job: Job, has_cluster: bool) -> Mode:
    if job.command and job.gpus == 0:
        return "rehearse"
    if job.command and (has_cluster or machine.local_gpus()):
        return "measure"
    if job.trace is None:
        raise JobBroken(
            f"{job.path}: there is no GPU here, and the job has no `trace` to predict from. Add "
            "one that was recorded on a GPU, search on a machine with a GPU, or name a cluster "
            "with --ray-address. With `parameters`, `gpus: 0` compares their speeds on the CPU."
        )
    return "predict"


def check(job: Job, mode: Mode) -> Trace | None:
    """Finds bad input before anything starts. Returns the job's trace, if it will be used."""
    TodaysSetting.of(job)
    for name, key in job.stale_settings():
        raise BadInput(
            f"{job.path}: `{key}` in {name} is not the first value of its parameter, so today's "
            "point would not be the job as it is. Put the file's value first. To check a patch "
            "that you have applied, use `autotune verify` instead."
        )
    if mode == "measure" or job.trace is None:
        return None
    trace = traces.load(job.trace)
    if mode == "predict":
        TodaysSetting.of(with_scripts_setting(job)[0])
        job.space.for_torch(trace.stated_torch)
    return trace


def tracking_uri_of(out: Path | None, given: str | None) -> str:
    """MLflow's address for a search. Those in the default place share one database."""
    return tracking.choose_uri(given, RunFolder(out or DEFAULT_ROOT).path)


def run_search(
    job: Job,
    out: Path | None = None,
    ray_address: str | None = None,
    tracking_uri: str | None = None,
    say: Say = lambda _line: None,
    cluster: Callable[[], Cluster] | None = None,
    followers: Sequence[Follower] | None = None,
) -> SearchResult:
    """`cluster` makes the Cluster, where that is not simply the one at `ray_address`.

    `followers` take the place of the report and MLflow.
    """
    check_command(job)
    mode = mode_of(job, bool(ray_address or cluster))
    trace = check(job, mode)
    job, doubts = with_scripts_setting(job) if mode == "predict" else (job, [])
    job, folder = with_its_spill(job), resuming.folder_of(job, out)
    if trace and folder.owns(trace.path):
        raise BadInput(
            f"{job.path}: its trace is part of the search in {folder.path}, which this one would "
            "replace. Copy the trace elsewhere, or choose another folder with --out."
        )
    uri = tracking_uri_of(out, tracking_uri)
    if mode != "predict" and not (ray_address or cluster):  # Before anything slow starts.
        Permissions(job.folder, list(map(str, job.writable))).method()
    gpus = machine.local_gpus() if mode == "measure" and not ray_address else []
    if gpus:
        spilling.check_this_machine(job)
    digest, kept = trace.digest if trace else None, TodaysSetting.of(job).kept
    make_cluster = cluster or (lambda: Cluster(ray_address, job.gpus, nodes=job.nodes))

    def attempt(journal: Journal) -> SearchResult:
        with ExitStack() as stack:
            others = followers
            if others is None:  # The report is first, since MLflow takes its files.
                others = [ReportFollower(folder.path), MlflowFollower(job, folder.path, uri)]
            listening = [ProgressLines(say, folder.path, job.budget.trials), *others]
            for follower in listening:
                stack.push(lambda _kind, error, _traceback, one=follower: one.close(error))
            journal.follow(listening)
            is_remote = bool(ray_address) and mode == "measure"
            with Session(job, folder, journal, make_cluster, say, is_remote) as session:
                session.warnings += doubts
                result, seen = _search(session, mode, trace)
            result.mlflow = Tracking(tracking_uri=tracking.without_password(uri))
            _write_exports(job, folder, result, say)
            _publish(folder, journal, result, seen)
            return result

    with folder.locked():
        if job.command and mode == "predict":
            say("There is no GPU here, so memory is predicted from the job's trace.")
        try:
            return attempt(
                resuming.resume(folder, job, fingerprint.of(job, digest, gpus, kept), say)
            )
        except SetupChanged as change:
            marks = fingerprint.of(job, digest, gpus, kept)
            return attempt(resuming.begin(folder, job, marks, say, str(change)))


def _search(session: Session, mode: Mode, trace: Trace | None) -> tuple[SearchResult, list[Trace]]:
    has_points = bool(session.job.parameters) and mode != "predict"
    findings = Findings(session, None if has_points else trace, has_points)
    session.run_all(NextRuns(findings, rehearses=mode == "rehearse"))
    return summarise(findings)


def _write_exports(job: Job, folder: RunFolder, result: SearchResult, say: Say) -> None:
    """Replaces the exports and the patch. An export that the user has edited is set aside."""
    written: dict[str, str] = {}
    with suppress(BadInput):
        written = _exports(folder.result().apply)
    texts = _exports(result.apply)
    for name in (name for name in written if (folder.path / name).is_file()):
        if (folder.path / name).read_text(errors="replace") not in (written[name], texts.get(name)):
            say(f"The earlier {name} had other lines, so it is kept in {folder.set_aside([name])}.")
    for name in {*EXPORTS.values(), PATCH} - texts.keys():
        (folder.path / name).unlink(missing_ok=True)
    for name, text in texts.items():
        write_atomic(folder.path / name, text)
    if result.apply and result.apply.patch:
        write_atomic(folder.path / PATCH, result.apply.patch_text, patch_mode(job))


def _exports(apply: Apply | None) -> dict[str, str]:
    return {
        name: export.render(apply.variables, form, apply.parameters, apply.needs)
        for form, name in EXPORTS.items()
        if apply
    }


def _publish(
    folder: RunFolder, journal: Journal, result: SearchResult, seen: Sequence[Trace]
) -> None:
    """Writes result.json, once, and then lets each follower finish."""
    for follower in journal.followers:
        follower.annotate(result)
    folder.write(RESULT, result.model_dump())
    best = result.best.config if result.best else None
    journal.append(Concluded(verdict=result.verdict.kind, best=best))
    for follower in journal.followers:
        follower.finish(result, seen)
