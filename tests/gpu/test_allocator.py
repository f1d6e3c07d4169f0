"""Each test starts an unmodified program with only AUTOTUNE_ALLOC_CONF set."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

VMM = "backend:vmm,page_size:4MiB"


def run(config, *scenarios):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("scenarios.py"), *scenarios],
        env=os.environ | {"AUTOTUNE_ALLOC_CONF": config, "NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "autotune allocator:" not in done.stderr
    *printed, backend = done.stdout.splitlines()
    assert backend == ("autotune" if config else "native")
    return printed


@pytest.mark.parametrize(
    "config",
    [
        VMM,
        "backend:vmm,expandable:False,share_streams:False,min_page_size:2MiB",
        "backend:pool,round_cutoff:16MiB",
        "backend:async",
        "backend:managed,round_cutoff:16MiB",
    ],
)
def test_every_backend_serves_torch(config):
    run(config, "statistics", "cudnn_benchmark", "streams", "out_of_memory")


def test_scattered_pages_serve_one_tensor_and_a_fork_can_start_cuda():
    run("backend:vmm", "fork", "stitching", "loader")


def test_training_gives_the_same_weights_as_under_torchs_allocator():
    assert run(VMM, "weights") == run("", "weights") != []


@pytest.mark.parametrize("config", [VMM, "backend:pool"])
def test_graphs_are_captured_and_replayed(config):
    run(config, "graph")


def test_async_refuses_graphs():
    run("backend:async", "graph_refused")


@pytest.mark.parametrize(
    "scenario", ["compiled", "refusals", "distributed", "trainer", "lightning"]
)
def test_frameworks(scenario):
    if scenario == "lightning" and not importlib.util.find_spec("lightning"):
        pytest.skip("needs lightning")
    run(VMM, scenario)
