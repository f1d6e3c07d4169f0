import pytest

from autotune import api


@pytest.fixture
def diagnose(tmp_path):
    def of(log):
        (tmp_path / "job.log").write_bytes(log.encode() if isinstance(log, str) else log)
        return api.diagnose(tmp_path / "job.log")

    return of
