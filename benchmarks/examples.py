"""The example jobs, and the setting that screening picks for each one's trace."""

import json
from pathlib import Path

from autotune import api, configs, jobfile
from autotune.files import write_atomic
from autotune.model.result import SearchResult

JOBS = Path(__file__).resolve().parents[1] / "jobs"
NAMES = ["neox-1.4b", "neox-20b-lora", "moe", "lstm", "offload", "trainer"]
RESULTS = Path("benchmark-runs")


def load(job: str) -> jobfile.Job:
    return jobfile.load(JOBS / job / "job.yaml")


def trace_path(job: str) -> Path:
    return JOBS / job / "trace.csv.xz"


def screen(trace: Path, folder: Path) -> SearchResult:
    """A default search of the trace alone."""
    write_atomic(folder / "job.yaml", json.dumps({"trace": str(trace)}))
    return api.search(folder / "job.yaml", out=folder / "search")


def tuned(job: str) -> str:
    """Kept with the results, so that every run of a job uses one setting."""
    kept = RESULTS / job / "tuned.txt"
    if not kept.exists():
        best = screen(trace_path(job), kept.parent).best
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
