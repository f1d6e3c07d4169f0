import shutil

import pytest
from stand_in_gpu import write_trace

from autotune import jobfile
from autotune.runtime.activate.hook import ALLOCATOR_VARIABLES
from autotune.search.loop import run_search

SPACE = """
space:
  vmm: {page_size: {min: 2MiB, max: 256MiB}}
  native: {expandable_segments: true, large_segment_size_mb: [12, 40]}
"""


@pytest.fixture(autouse=True)
def plain_shell(monkeypatch):
    for name in (*ALLOCATOR_VARIABLES, "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path / "trace.csv")


@pytest.fixture
def search(tmp_path, trace):
    """Searches into `tmp_path / "run"`. With a stand-in GPU the search is a measured one.

    It leaves out the report and MLflow, which have tests of their own.
    """

    def run(gpu=None, text="", fresh=False, said=None, followers=(), address=None):
        start = "command: python train.py\n" if gpu else "trace: trace.csv\n"
        start = "" if "command:" in text else start
        (tmp_path / "job.yaml").write_text(start + text + ("" if "space:" in text else SPACE))
        if fresh:
            shutil.rmtree(tmp_path / "run")
        job = jobfile.load(tmp_path / "job.yaml")
        say = (said if said is not None else []).append
        return run_search(job, tmp_path / "run", address, None, say, gpu, followers)

    return run
