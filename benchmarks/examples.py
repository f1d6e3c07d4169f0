"""The example jobs, and the setting that screening picks for each one's trace."""

import json
from pathlib import Path

from autotune import api, configs
from autotune.files import write_atomic

JOBS = Path(__file__).resolve().parents[1] / "jobs"
NAMES = ["neox-1.4b", "neox-20b-lora", "moe", "lstm", "offload"]
RESULTS = Path("benchmark-runs")


def trace_path(job: str) -> Path:
    return JOBS / job / "trace.csv.xz"


def tuned(job: str) -> str:
    """Kept with the results, so that every run of a job uses one setting."""
    kept = RESULTS / job / "tuned.txt"
    if not kept.exists():
        job_file = kept.with_name("job.yaml")
        write_atomic(job_file, json.dumps({"trace": str(trace_path(job)), "min_gain": 0}))
        best = api.search(job_file, out=kept.with_name("search")).best
        assert best is not None
        write_atomic(kept, best.config)
    return kept.read_text()


def allocators(job: str) -> dict[str, str]:
    return {
        "default": configs.DEFAULT,
        "expandable": configs.EXPANDABLE,
        "cudaMallocAsync": "backend:cudaMallocAsync",
        "tuned": tuned(job),
    }
