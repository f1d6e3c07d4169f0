"""`make test` builds the sdist, builds the wheel from it, and installs that."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import autotune
from autotune.errors import JobBroken
from autotune.runtime import adapter_build

ROOT = Path(__file__).parents[2]


def test_the_wheel_is_under_test_and_holds_one_package():
    assert Path(autotune.__file__).parent != ROOT / "autotune"
    tops = {file.parts[0] for file in importlib.metadata.files("alloc-autotune")}
    assert {top for top in tops if top != ".." and "dist-info" not in top} == {
        *("autotune", "autotune.pth")
    }
    assert importlib.metadata.version("alloc-autotune") == autotune.__version__


def test_the_main_job_runs_outside_the_checkout(tmp_path):
    shutil.copytree(ROOT / "jobs" / "neox-1.4b", tmp_path / "mon entraînement")
    done = subprocess.run(
        [
            Path(sys.executable).with_name("autotune"),
            "search",
            "mon entraînement/job.yaml",
            "--json",
        ],
        cwd=tmp_path,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        check=True,
    )
    result = json.loads(done.stdout)
    best, expandable = result["best"], result["baselines"]["expandable"]
    assert (result["evidence"], result["configs_screened"]) == ("predicted", 300)
    assert 0.99 < best["peak_requested_bytes"] / best["peak_reserved_bytes"] <= 1
    assert best["peak_reserved_bytes"] < expandable["peak_reserved_bytes"]
    [exported] = tmp_path.glob("autotune-runs/*/best.env")
    assert f"AUTOTUNE_ALLOC_CONF={best['config']}\n" in exported.read_text()


def test_the_adapter_compiles_without_a_warning():
    import torch

    command = adapter_build.compile_command(Path(torch.__file__).parent, cxx11_abi=True)
    done = subprocess.run(
        [*command, "-fsyntax-only", "-Wall", "-Wextra", "-Werror"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(JobBroken, match=r"no C\+\+ compiler"):
        adapter_build.compile_command(tmp_path, cxx11_abi=True)
