"""The search on GPUs: record, screen, confirm, and run once more from the export."""

from __future__ import annotations

from autotune import traces
from autotune.configs import DEFAULT, EXPANDABLE, Config
from autotune.jobfile import Space
from autotune.model.runs import TrialResult
from autotune.outputs import export
from autotune.search import ranking, stages
from autotune.search.confirming import Confirming
from autotune.search.folder import TRIALS
from autotune.search.stages import Search
from autotune.search.standing import BROKEN, Plan, Standing

# A recording, two baselines, one finalist and the final run.
FEWEST_TRIALS = 5

_NO_CUDA = "Does the command use a GPU through torch?"


def measure(search: Search) -> Standing | None:
    """Returns None where the recording and its replays are all that there is."""
    job = search.job
    recordings = _record(search)
    space = job.space.for_torch(search.torch_version)
    findings = stages.explain(search)
    overflows = recordings[0].status == "oom"
    card_bytes = search.traces[0].card_bytes if overflows else None
    stages.screen(search, space, min(filter(None, (job.memory_limit, card_bytes)), default=None))
    if search.traces[0].peak_requested_bytes > (job.memory_limit or float("inf")):
        return None
    if job.budget.trials < FEWEST_TRIALS:
        search.warnings.append(f"Confirming on the GPU needs `budget.trials` of {FEWEST_TRIALS}.")
        stages.pick_from_screening(search)
        return None
    if "growth" in findings and search.runs.left() > FEWEST_TRIALS:
        search.runs.once("inspect", recordings[-1].config)
    standing = _confirm(search, plan(search, space), [r for r in recordings if r.status != "ok"])
    if search.runs.left() and recordings[-1].status == "ok":
        search.runs.once("inspect", recordings[-1].config)
    _use_inspection(search)
    return standing


def _record(search: Search) -> list[TrialResult]:
    """Under torch's default, and again under expandable segments if that does not fit."""
    runs = search.runs
    attempts = [runs.once("record", DEFAULT)]
    if attempts[0].status not in ("ok", "oom"):
        raise runs.broken(attempts[0], "The command does not work.")
    if attempts[0].status == "oom" and search.job.budget.trials > 1:
        attempts.append(runs.once("record", EXPANDABLE))
    for result in reversed(attempts):
        paths = sorted((search.folder.path / TRIALS / result.name).glob("trace-*.csv.xz"))
        problem = next(filter(None, (rank.trace_problem for rank in result.ranks)), None)
        if paths and not problem and result.status in ("ok", "oom"):
            break
    else:
        raise runs.broken(attempts[-1], f"No trace was recorded. {problem or _NO_CUDA}")
    search.traces = sorted(map(traces.load, paths), key=lambda trace: -trace.peak_requested_bytes)
    search.torch_version = search.traces[0].torch_version
    if result.status == "oom":
        search.warnings.append(
            "Every recording ran out of memory, so screening saw only the start of the job."
        )
    return attempts


def plan(search: Search, space: Space) -> Plan:
    job, screened = search.job, search.screened
    variants = [
        config
        for config in screened
        if config != ranking.without_host_options(config) in screened
        and config not in search.baselines
    ]
    unscreened = [
        config
        for branch in space.branches
        for config in branch.first(job.budget.trials)
        if not Config(config).replayable and config not in search.baselines
    ]
    return Plan(
        baselines=search.baselines,
        fronts=ranking.fronts(entry for c, entry in screened.items() if c not in variants),
        unscreened=tuple(dict.fromkeys(unscreened)),
        variants=tuple(variants),
        screened=screened,
        max_slowdown=job.max_slowdown,
        min_gain=job.min_gain,
        memory_limit_bytes=job.memory_limit,
    )


def _confirm(search: Search, plan: Plan, failed_recordings: list[TrialResult]) -> Standing:
    """Confirms until a winner also passes its final run, or the budget is spent."""
    runs = search.runs
    confirming = Confirming(plan, runs.results("confirm"))
    confirming.others += [*failed_recordings, *runs.results("final")]
    search.studies.append(confirming.study)

    while True:
        standing = confirming.run(
            lambda batches: runs.start("confirm", batches),
            lambda: runs.left() - 1,  # One is held back for the final run.
            lambda: runs.cluster.slots,
        )
        _adopt(search, standing)
        if not search.best or _final_run(search) or len(runs.done) >= search.job.budget.trials:
            break
        confirming.others.append(runs.once("final", search.best, _script(search)))
    if search.best is None:
        _without_winner(search, standing)
    elif not _final_run(search):
        _without_final_run(search)
    return standing


def _adopt(search: Search, standing: Standing) -> None:
    search.best = standing.winner()
    usable = standing.sizes("baseline", "accepted", "undecided")
    native = {config: size for config, size in usable.items() if Config(config).backend == "native"}
    expandable = standing.candidates.get(EXPANDABLE)
    frugal = DEFAULT if expandable and expandable.outcome in set(BROKEN) - {"oom"} else EXPANDABLE
    search.fallback = ranking.choose(native, 0) or frugal


def _script(search: Search) -> str:
    return export.render(search.exported_variables(), "shell")


def _final_run(search: Search) -> bool:
    return bool(search.best and search.runs.find("final", search.best, _script(search)))


def _without_winner(search: Search, standing: Standing) -> None:
    """Nothing fits, unless the cause is something other than memory."""
    outcomes = {candidate.outcome for candidate in standing.candidates.values()}
    if not search.runs.results("confirm") and search.runs.left() <= 1:
        search.warnings.append("The budget ran out before any timed run. Run again to go on.")
        stages.pick_from_screening(search)
        search.best = None if search.best in standing.candidates else search.best  # Seen to fail.
    elif "oom" not in outcomes:
        failed = [run.result for run in search.runs.done if run.result.status != "ok"]
        last = (failed or [search.runs.done[-1].result])[-1]
        reason = "" if failed else f" {standing.candidates[last.config].reason}"
        raise search.runs.broken(last, f"The job failed under every configuration.{reason}")


def _without_final_run(search: Search) -> None:
    if any(result.status == "oom" for result in search.runs.results("final")):
        search.best = None  # What is left needs more memory than what has just failed.
    search.warnings.append(
        "The budget left no run for a check of the exported file. Raise `budget.trials` and run "
        "again."
    )


def _use_inspection(search: Search) -> None:
    for result in search.runs.results("inspect"):
        worst = max(result.ranks, key=lambda rank: rank.peak_requested_bytes, default=None)
        if result.status == "ok" and worst and worst.inspection:
            stages.explain(search, worst.inspection.model_dump())
