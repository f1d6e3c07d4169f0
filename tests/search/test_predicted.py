"""Searches from a trace alone, and the run folder that they leave."""

import json
import shutil
from pathlib import Path

import pytest
from stand_in_gpu import write_trace

from autotune import configs, jobfile, replay, traces
from autotune.errors import BadInput
from autotune.search.folder import RunFolder
from autotune.search.pipeline import run_search
from autotune.search.replays import Replays
from autotune.search.runs import Runs

FIXTURE = Path(__file__).parents[1] / "data/formats/run-1"


def test_every_figure_is_predicted_and_matches_a_replay(search, trace):
    result = search()
    replayed = replay.replay(traces.load(trace), configs.parse(result.best.config))
    assert result.best.peak_reserved_bytes == replayed.peak_reserved_bytes
    assert result.best.predicted_slowdown <= 0.01
    assert {result.evidence, *(c.evidence for c in result.candidates())} == {"predicted"}
    assert (result.steps_seen, result.resumed_trials, result.trials) == (16, 0, [])
    assert "`async`, `cudaMallocAsync`, which can only be compared on a GPU" in result.warnings[-1]
    assert result.apply.fallback.startswith(configs.EXPANDABLE)


def test_a_tighter_slowdown_resumes_and_lists_what_fits_but_is_slow(search):
    loose, tight = search(text="max_slowdown: 100%\n"), search(text="max_slowdown: 0.01%\n")
    assert tight.resumed_trials == tight.configs_screened
    assert tight.mlflow.run_id == loose.mlflow.run_id
    assert tight.best.peak_reserved_bytes > loose.best.peak_reserved_bytes
    assert [c.config for c in tight.finalists if c.outcome == "slow"] == [loose.best.config]


def test_keep_what_you_have(search, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_ALLOC_CONF", search().best.config)
    assert search().verdict.kind == "keep"


def test_without_a_compiler_only_torchs_settings_are_tuned(search, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path))
    result = search()
    assert all(entry.config.startswith("backend:native") for entry in result.screened)
    assert "No C++ compiler" in result.warnings[0]
    (tmp_path / "adapter-built-ahead.so").touch()
    assert search().verdict.kind == "bundled"


@pytest.mark.parametrize("part", ["trace", "space", "memory limit"])
def test_a_change_starts_afresh_and_keeps_the_old_search(search, trace, tmp_path, part):
    old, said = search(), []
    if part == "trace":
        write_trace(trace, steps=12)
    text = {"space": "space: pinned\n", "memory limit": "memory_limit: 8GiB\n"}.get(part, "")
    new = search(text=text, said=said)
    assert f"The {part} changed" in said[0]
    assert new.resumed_trials == 0
    assert new.mlflow.run_id != old.mlflow.run_id
    assert RunFolder(tmp_path / "run/earlier-1").result() == old


def test_a_trace_inside_the_run_folder_is_not_moved_away(search, tmp_path):
    search()
    (tmp_path / "again.yaml").write_text("trace: run/trace/trace.csv\n")
    with pytest.raises(BadInput, match="Copy the trace elsewhere"):
        run_search(jobfile.load(tmp_path / "again.yaml"), tmp_path / "run")
    assert (tmp_path / "run/trace/trace.csv").exists()


def test_a_folder_that_cannot_be_made_is_bad_input(tmp_path):
    with (
        pytest.raises(BadInput, match="Cannot write in"),
        RunFolder(tmp_path / ("x" * 300)).locked(),
    ):
        pass


def test_two_searches_cannot_share_a_folder(search, tmp_path):
    with RunFolder(tmp_path / "run").locked(), pytest.raises(BadInput, match="Another search"):
        search()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("result.json", "{}", "that no search wrote"),
        ("run.json", '{"format": 2}', "has format 2"),
        ("run.json", '{"format": 1, "finger', "is damaged"),
        ("run.json", '{"format": 1, "fingerprint": 3}', "is damaged"),
    ],
)
def test_files_that_are_not_ours_or_are_newer_stay_untouched(
    search, tmp_path, name, content, cause
):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text(content)
    with pytest.raises(BadInput, match=cause):
        search()
    assert (tmp_path / "run" / name).read_text() == content


def test_opens_a_run_folder_of_format_1(tmp_path):
    folder = RunFolder(shutil.copytree(FIXTURE, tmp_path / "old"))
    result = folder.result()
    assert (result.evidence, result.verdict.kind) == ("measured", "bundled")
    assert folder.claim(json.loads((FIXTURE / "run.json").read_text())["fingerprint"]) is None
    runs = Runs(jobfile.load(FIXTURE.parent / "job-1.yaml"), folder, None, print)
    assert [run.summary() for run in runs.done] == result.trials[:2]
    stored = folder.read("replays.json")
    recorded = [traces.load(folder.path / path) for path in result.traces]
    replays = Replays(recorded, stored["conditions"]["capacity_bytes"], folder)
    assert result.best.config in replays.resumed
