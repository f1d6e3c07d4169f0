import os

import pytest

from autotune.errors import BadInput
from autotune.outputs import mlflow as tracking
from autotune.outputs.mlflow import Entry, Mirror
from autotune.outputs.mlflow.server import session
from autotune.runtime.probe.ports import free_port


@pytest.fixture(autouse=True)
def no_team_server(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def test_syncing_again_adds_no_duplicate_and_follows_a_moved_folder(tmp_path):
    folder = tmp_path / "données 100% #1?"
    folder.mkdir()
    (folder / "best.env").write_text("A=1\n")
    uri, environment = tracking.choose_uri(None, folder), dict(os.environ)
    for peak in (2, 1):
        mirror = Mirror(uri)
        parent = mirror.parent("search", "job")
        child = Entry("01", "first", {"page_size": "2MiB"}, {"peak": peak}, {}, failed=True)
        mirror.sync(
            parent, [Entry("", "job", {}, {"peak": peak}, {}), child], [folder / "best.env"]
        )
    assert dict(os.environ) == environment
    with session(uri):
        from mlflow import MlflowClient

        child, root = MlflowClient(uri).search_runs([mirror.experiment_id])
    assert (root.info.run_id, root.info.status) == (parent, "FINISHED")
    assert (child.data.tags["mlflow.parentRunId"], child.info.status) == (parent, "FAILED")
    assert (child.data.params, child.data.metrics) == ({"page_size": "2MiB"}, {"peak": 1})
    assert [path.name for path in tmp_path.iterdir()] == [folder.name]
    assert tracking.download(uri, child.info.run_id, "best.env", tmp_path).read_text() == "A=1\n"
    with pytest.raises(BadInput, match="has no run"):
        tracking.download(uri, "0" * 32, "best.env", tmp_path)

    moved = tracking.choose_uri(None, folder.rename(tmp_path / "moved"))
    assert tracking.download(moved, parent, "best.env", tmp_path).read_text() == "A=1\n"
    mirror = Mirror(moved)
    mirror.sync(
        mirror.parent("new", "job"), [Entry("", "job", {}, {}, {})], [tmp_path / "best.env"]
    )
    assert not folder.exists()


def test_a_server_that_is_down_is_reported_without_its_password():
    with pytest.raises(tracking.Unreachable, match=r"http://ann@127\.0\.0\.1") as error:
        Mirror(f"http://ann:hunter2@127.0.0.1:{free_port()}")
    assert "hunter2" not in str(error.value)


def test_the_option_wins_over_the_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:1")
    assert tracking.choose_uri(None, tmp_path) == "http://127.0.0.1:1"
    assert tracking.choose_uri("http://127.0.0.1:2", tmp_path) == "http://127.0.0.1:2"
