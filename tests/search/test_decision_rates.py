"""A short run of benchmarks/decision_rates.py."""

import importlib.util
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def benchmark():
    path = Path(__file__).parents[2] / "benchmarks" / "decision_rates.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_an_equally_fast_smaller_configuration_wins_on_a_quiet_job(benchmark):
    assert benchmark.rates(benchmark.EQUAL, "quiet", 100).finalist >= 0.9


@pytest.mark.parametrize("noise", ["quiet", "noisy"])
def test_a_slower_configuration_is_rarely_exported(benchmark, noise):
    rates = [benchmark.rates(scenario, noise, 80) for scenario in benchmark.SLOW]
    assert sum(found.slow for found in rates) / len(rates) < 0.05
    assert all(found.runs <= 15 for found in rates)
