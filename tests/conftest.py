import functools

import pytest


@functools.cache
def has_gpu():
    from autotune.trials.machine import local_gpus

    return bool(local_gpus())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")
