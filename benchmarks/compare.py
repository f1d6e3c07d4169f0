"""Runs the example jobs under four allocators, interleaved and repeated, and prints a table.

Usage: python benchmarks/compare.py [--rounds N] [JOB ...]
Finished runs are kept in benchmark-runs/ and not run again.
"""

import argparse
import os
import shlex
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import examples
import numpy as np
from scipy import stats

from autotune import configs
from autotune.files import write_atomic
from autotune.model.runs import RankResult, TrialResult, TrialSpec
from autotune.trials.local.runner import run_trial

WARM_UP_STEPS = 3


def result_path(job: str, name: str) -> Path:
    return examples.RESULTS / job / f"{name}.json"


def missing_runs(job: str, rounds: int, turns: Path) -> list[TrialSpec]:
    """Each round starts with another allocator, so that none always follows the same one."""
    allocators = list(examples.allocators(job).items())
    gate = Path(__file__).resolve().with_name("gate.py")
    described = examples.load(job)
    words = shlex.split(described.command_line or "")
    script = words.index("train.py")
    return [
        TrialSpec(
            name=name,
            command=[*words[:script], str(gate), str(turns / name), *words[script:]],
            cwd=str(described.folder),
            config=config,
            allocator_env=configs.environment(configs.parse(config)),
            steps=described.steps,
            timeout_seconds=1800,
        )
        for round_ in range(rounds)
        for label, config in allocators[round_ % 4 :] + allocators[: round_ % 4]
        if not result_path(job, name := f"{label}-{round_}").exists()
    ]


def run(job: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(4 * rounds) as threads:
        turns = Path(folder)
        runs = {
            spec.name: threads.submit(run_trial, spec, examples.RESULTS / job)
            for spec in missing_runs(job, rounds, turns)
        }
        while not all((turns / f"{n}.ready").exists() or r.done() for n, r in runs.items()):
            time.sleep(0.1)
        for name, running in runs.items():
            (turns / name).touch()
            result = running.result()
            print(job, name, result.status, result.reason, file=sys.stderr, flush=True)
            if result.status == "ok":
                write_atomic(result_path(job, name), result.model_dump_json())


def kept_runs(job: str, label: str) -> list[RankResult]:
    paths = sorted((examples.RESULTS / job).glob(f"{label}-*.json"))
    return [TrialResult.model_validate_json(path.read_text()).ranks[0] for path in paths]


def rows(job: str) -> list[str]:
    """Step time is against the fastest peer, with a 95% interval from the spread between runs."""
    runs = {label: found for label in examples.allocators(job) if (found := kept_runs(job, label))}
    logs = {
        label: np.log([np.mean(one.step_seconds[WARM_UP_STEPS:]) for one in found])
        for label, found in runs.items()
    }
    fastest = min((logs[label] for label in logs if label != "tuned"), key=np.mean)
    freedom = sum(len(times) - 1 for times in logs.values())
    variance = sum(np.var(times) * len(times) for times in logs.values()) / max(freedom, 1)
    requested = max(one.peak_requested_bytes for one in runs["default"])
    lines = []
    for label, found in runs.items():
        reserved = max(one.peak_reserved_bytes for one in found)
        efficiency = (max(one.peak_requested_bytes for one in found) or requested) / reserved
        error = stats.t.ppf(0.975, freedom) * np.sqrt(
            variance * (1 / len(found) + 1 / len(fastest))
        )
        ratio = f"{np.expm1(logs[label].mean() - fastest.mean()):+.1%} ± {error:.1%}"
        lines.append(
            f"| {job} | {label} | {reserved / 2**30:.2f} | {efficiency:.2%} "
            f"| {np.exp(logs[label].mean()) * 1000:.1f} "
            f"| {'fastest peer' if logs[label] is fastest else ratio} | {len(found)} |"
        )
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=examples.NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for job in args.jobs:
        run(job, args.rounds)
    print("| Job | Allocator | Reserved, GiB | Efficiency | Step, ms | Step time | Runs |")
    print("|---|---|--:|--:|--:|--:|--:|")
    failed = [job for job in args.jobs if not kept_runs(job, "default")]
    for job in args.jobs:
        if job not in failed:
            print("\n".join(rows(job)))
    if failed:
        sys.exit(
            f"No run of {', '.join(failed)} finished under torch's default, so there is nothing to "
            f"compare with. The logs are in {examples.RESULTS}."
        )


if __name__ == "__main__":
    main()
