"""A short run of benchmarks/decision_rates.py."""

import importlib.util
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest


@pytest.fixture(scope="module")
def benchmark():
    path = Path(__file__).parents[2] / "benchmarks" / "decision_rates.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(("group", "slower", "least"), [("QUIET", 0.02, 0.9), ("NOISY", 0.03, 0.8)])
def test_an_equally_fast_setting_wins_and_a_slower_one_rarely_does(benchmark, group, slower, least):
    jobs = getattr(benchmark, group)
    assert fmean(benchmark.rates(job, 20).finalist for job in jobs) >= least
    assert fmean(benchmark.rates(replace(job, slower=slower), 20).finalist for job in jobs) < 0.05
