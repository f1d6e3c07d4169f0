import csv
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from made_traces import GIB, MIB, RECORDED, Job

from autotune import configs, traces
from autotune.errors import BadInput
from autotune.replay import USUAL_CONFIGS, replay, replay_in_full, smallest_capacity

REPLAYED = (*USUAL_CONFIGS, "backend:pool")


@cache
def recorded(name):
    return traces.load(RECORDED / f"{name}.csv.xz")


def run(trace, text="", *arguments, **options):
    return replay(trace, configs.parse(text), *arguments, **options)


def test_the_model_matches_torch_on_a_real_gpu():
    errors = []
    for row in csv.DictReader((RECORDED / "reference.csv").read_text().splitlines()):
        result = run(recorded(row["trace"]), row["config"])
        assert result.peak_requested_bytes == int(row["peak_requested_bytes"])
        errors.append(abs(result.peak_reserved_bytes / int(row["peak_reserved_bytes"]) - 1))
    assert max(errors) < 0.001
    assert errors.count(0) >= len(errors) - 1


@pytest.mark.parametrize(("torch", "reserved_mib"), [("2.11", 100), ("2.12", 60), ("2.14", 60)])
def test_ties_go_by_the_torch_release(tmp_path, torch, reserved_mib):
    # Two holes of 20 MiB. Only if the older is taken can the newer segment be had whole.
    job = Job(torch=torch)
    older, newer = job.allocate(20 * MIB), job.allocate(40 * MIB)
    job.free(newer)
    halves = job.allocate(20 * MIB), job.allocate(20 * MIB)
    job.free(older, halves[0])
    job.allocate(20 * MIB)
    job.free(halves[1])
    job.allocate(40 * MIB)
    assert run(job.load(tmp_path)).peak_reserved_bytes == reserved_mib * MIB


@pytest.fixture
def rising(tmp_path):
    """No cached block ever fits the next request."""
    job = Job(card_bytes=GIB)
    for size_mib in range(100, 200, 10):
        job.touch(size_mib * MIB)
        job.step()
    return job.load(tmp_path)


def test_a_full_card_is_flushed_and_that_has_a_price(rising):
    unlimited, capped = run(rising), run(rising, "", 200 * MIB)
    assert (unlimited.peak_reserved_bytes, unlimited.predicted_slowdown) == (1450 * MIB, 0)
    assert (capped.oom, capped.retries, capped.peak_reserved_bytes) == (False, 9, 190 * MIB)
    priced = run(rising, "", 200 * MIB, {"allocate_plain": 400, "free_plain": 600})
    assert priced.predicted_slowdown == pytest.approx(0.01)


def test_garbage_is_collected_only_under_a_memory_fraction(rising):
    collect, half = "garbage_collection_threshold:0.1", "per_process_memory_fraction:0.5"
    assert run(rising, collect).peak_reserved_bytes == 1450 * MIB
    assert run(rising, half).retries > 0
    both = run(rising, f"{collect},{half}")
    assert (both.retries, both.peak_reserved_bytes) == (0, 190 * MIB)


def test_a_memory_fraction_is_a_share_of_the_card_that_is_asked_about(rising):
    tenth = configs.parse("per_process_memory_fraction:0.1")
    assert replay(rising, tenth).oom and not replay(rising, tenth, 2 * GIB).oom
    missing_bytes = replay_in_full(rising, tenth, GIB, None).missing_bytes
    assert missing_bytes == pytest.approx(1900 * MIB - GIB, abs=4 * MIB)


def test_oversize_blocks_are_released_before_a_flush(tmp_path):
    job = Job()
    job.touch(300 * MIB)
    job.touch(200 * MIB)
    result = run(job.load(tmp_path), "max_split_size_mb:64", 400 * MIB)
    assert (result.oom, result.retries, result.peak_reserved_bytes) == (False, 0, 300 * MIB)


@pytest.mark.parametrize("text", REPLAYED)
def test_empty_cache_gives_memory_back(tmp_path, text):
    job = Job()
    job.touch(GIB, 0)
    job.empty_cache()
    job.allocate(100)
    result = run(job.load(tmp_path), text, timeline_points=100)
    assert result.timeline[-1].reserved_bytes <= 2 * MIB
    assert result.predicted_slowdown is None


@pytest.mark.parametrize("text", REPLAYED)
def test_the_smallest_capacity_is_where_replay_starts_to_fit(text):
    trace = recorded("lstm_varlen")
    capacity_bytes = smallest_capacity(trace, configs.parse(text))
    assert run(trace, text, capacity_bytes - 2 * MIB).oom
    fitting = run(trace, text, capacity_bytes)
    assert not fitting.oom
    assert trace.peak_requested_bytes <= fitting.peak_reserved_bytes <= capacity_bytes


@pytest.mark.parametrize("text", REPLAYED)
def test_the_timeline_keeps_the_peaks(text):
    result = run(recorded("neox_410m_offload"), text, timeline_points=50)
    assert len(result.timeline) == 50
    assert max(point.requested_bytes for point in result.timeline) == result.peak_requested_bytes
    assert max(point.reserved_bytes for point in result.timeline) == result.peak_reserved_bytes


def test_threads_share_a_trace():
    trace = recorded("moe")
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda text: run(trace, text), REPLAYED * 2))
    alone = [run(trace, text).peak_reserved_bytes for text in REPLAYED]
    assert [result.peak_reserved_bytes for result in results] == alone * 2


def test_a_driver_pool_is_not_replayed(rising):
    with pytest.raises(BadInput, match="cannot be replayed"):
        run(rising, "backend:cudaMallocAsync")


def test_the_command_prints_a_line_per_configuration_and_imports_nothing_heavy(rising):
    command = [sys.executable, "-X", "importtime", "-m", "autotune", "replay", rising.path]
    options = ["--config", "backend:vmm", "--config", "expandable_segments:True", "--json"]
    done = subprocess.run(
        [*command, *options, "--capacity", "150 MB"],
        capture_output=True,
        text=True,
        check=True,
        cwd=rising.path.parent,
    )
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(line["config"], line["oom"], line["events"]) for line in lines] == [
        ("backend:vmm", True, 20),
        ("expandable_segments:True", True, 20),
    ]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "autotune.replay" in imported
    assert not imported & {"torch", "ray", "optuna", "mlflow"}
