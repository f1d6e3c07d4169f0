import functools
import signal

import pytest

# A shell starts a background job with SIGINT ignored, and children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def has_gpu():
    from autotune.trials.machine import local_gpus

    return bool(local_gpus())


@pytest.fixture(autouse=True)
def _without_torchs_own_variable(monkeypatch):
    """Torch sets it in this process once a test has imported its compiler."""
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)


def pytest_collection_modifyitems(items):
    """Starts the longest files early, so that no worker is left alone with one at the end."""
    longest = ("survival", "cluster", "network", "search", "same_training", "manual", "false_gains")
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in longest)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")
