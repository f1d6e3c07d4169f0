"""What is checked before the bundled allocator is installed."""

import os

import pytest

from autotune.errors import BadInput
from autotune.runtime.activate import adapter, host_memory


def cgroup(root, line, file, limit):
    for path, text in (("proc/self/cgroup", line), (f"sys/fs/cgroup/{file}", limit)):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/pod/job", "pod/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_all_local_ranks_together_must_fit_in_the_cgroup(tmp_path, line, file):
    cgroup(tmp_path, line, file, 1 << 30)
    host_memory.check_spill("backend:vmm,spill:512MiB", {}, tmp_path)
    with pytest.raises(BadInput, match=r"each of 2 ranks.*cgroup has 1\.0 GiB.*409MiB or less"):
        host_memory.check_spill("backend:vmm,spill:512MiB", {"LOCAL_WORLD_SIZE": "2"}, tmp_path)


def test_without_a_cgroup_limit_the_machine_decides(tmp_path):
    cgroup(tmp_path, "0::/", "memory.max", "max")
    with pytest.raises(BadInput, match="this machine has"):
        host_memory.check_spill("backend:vmm,spill:4TiB", {}, tmp_path)


@pytest.mark.parametrize(("version", "value"), [((2, 27, 5), "0"), ((2, 28, 9), None)])
def test_old_nccl_registers_no_buffers_of_graphs(monkeypatch, version, value):
    monkeypatch.setattr(os, "environ", {})
    adapter.guard_nccl(version)
    assert os.environ.get("NCCL_GRAPH_REGISTER") == value


def test_the_users_own_choice_for_old_nccl_stays_with_a_warning(monkeypatch):
    monkeypatch.setenv("NCCL_GRAPH_REGISTER", "1")
    with pytest.warns(UserWarning, match="NCCL_GRAPH_REGISTER=0"):
        adapter.guard_nccl((2, 26, 2))
    assert os.environ["NCCL_GRAPH_REGISTER"] == "1"
