"""Real Ray: embedded, and a cluster of several nodes on loopback."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import network
import pytest
from processes import MARK, is_running, marked, pids_in, wait_until
from ray_cluster import CLIENT_ENV, ray_cluster
from trial_jobs import TRAINING, make_spec

from autotune.errors import BadInput, JobBroken
from autotune.trials.machine import installed_gpus
from autotune.trials.ray.cluster import Cluster
from autotune.trials.ray.session import short_temp_folder

HANG = "setsid sleep 600 & echo $! $$ >> pids; wait"


def session(folder, batches, address=None, gpus=0, pause=False):
    """A batch is a list of (name, command). With no command, the trial runs train.py."""
    specs = [
        [make_spec(folder, *command, name=name, gpus=gpus).model_dump() for name, *command in batch]
        for batch in batches
    ]
    return {
        "address": address,
        "gpus": gpus,
        "folder": str(folder),
        "batches": specs,
        "pause": pause,
    }


def driver(*sessions):
    return [sys.executable, Path(__file__).with_name("driver.py"), json.dumps(sessions)]


@contextlib.contextmanager
def started(command, env):
    """The driver's process and its answers."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | env) as process:
        try:
            yield process, map(json.loads, process.stdout)
        except BaseException:
            process.kill()
            raise


def test_embedded_ray_stays_on_loopback_under_a_long_tmpdir_and_starts_twice(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    long = tmp_path / ("long" * 30)
    long.mkdir()
    command = driver(
        session(tmp_path, [[("train",)]]),
        session(tmp_path, [[("env", "env > seen; nice > niceness")]]),
    )
    env = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "OMP_"))}
    env |= {"TMPDIR": str(long), MARK: str(tmp_path)}
    done, addresses = network.run_traced(command, tmp_path / "calls", env=env)
    assert done.returncode == 0, done.stderr
    network.assert_only_loopback(addresses)
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert answers[1]["ranks"][0]["losses"] == [1, 2, 3]
    seen = (tmp_path / "seen").read_text().splitlines()
    left = {line for line in seen if line.startswith(("RAY_", "OMP_"))}
    assert left <= {"RAY_CLIENT_MODE=0"}  # The driver's own import of Ray sets this one.
    assert int((tmp_path / "niceness").read_text()) <= os.nice(0)
    assert not marked(tmp_path)


def test_a_killed_driver_leaves_no_process_and_no_trial_folder(tmp_path):
    command = driver(session(tmp_path, [[("hang", f"ln -s {{trial_dir}} link; {HANG}")]]))
    with short_temp_folder() as temp:  # For Ray's own folder, which a killed driver cannot remove.
        with started(command, {MARK: str(tmp_path), "TMPDIR": temp}) as (process, _):
            job = wait_until(lambda: pids_in(tmp_path / "pids"))
            process.kill()
        wait_until(lambda: not any(map(is_running, job)) and not marked(tmp_path))
        assert not (tmp_path / "link").exists()


@pytest.mark.parametrize("address", ["no port", "host:port", "127.0.0.1:0"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(BadInput, match="HOST:PORT"), Cluster(address, 0):
        pass


def test_a_head_that_is_down_is_reported_at_once():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(JobBroken, match="cannot connect"), Cluster(address, 0):
            pass


def gpu_node(model):
    return {"num_cpus": 1, "num_gpus": 1, "resources": {f"accelerator_type:{model}": 1}}


def test_a_cluster_keeps_to_one_model_and_survives_its_nodes(tmp_path):
    if installed_gpus():
        pytest.skip("every node would report this machine's real GPU")
    where = "echo $TEST_NODE $CUDA_VISIBLE_DEVICES ${OMP_NUM_THREADS-free} ${RAY_JOB_ID-clean}"
    meet = "touch at-$TEST_NODE; until [ -e at-0 -a -e at-1 ]; do sleep 0.05; done"
    note_and_hang = f"echo $TEST_NODE >> nodes; {HANG}"
    with ray_cluster([gpu_node("A"), gpu_node("A"), gpu_node("B")]) as cluster:
        on = {"address": cluster.address, "gpus": 1}
        parallel = [[(f"{batch}1", f"{meet}; {where}"), (f"{batch}2", where)] for batch in "ab"]
        until_hung = "until [ -s pids ]; do sleep 0.05; done"
        command = driver(
            session(tmp_path, [], cluster.address, gpus=2),
            session(tmp_path, parallel, **on),
            session(tmp_path, [[("hang", HANG)], [("enough", until_hung)]], pause=True, **on),
            session(tmp_path, [[("moved", note_and_hang), ("never", "true")]], **on),
        )
        with started(command, CLIENT_ENV) as (process, answers):
            assert "none has 2 GPU" in next(answers)["error"]
            check_parallel_batches(answers, tmp_path)

            assert [next(answers).get("name") for _ in range(3)] == [None, "enough", None]
            assert not any(map(is_running, pids_in(tmp_path / "pids")))
            process.stdin.close()

            for attempt in (1, 2):
                wait_until(lambda n=attempt: len(pids_in(tmp_path / "pids")) == 2 + 2 * n)
                cluster.kill_node(pids_in(tmp_path / "nodes")[-1])
            assert [answer["status"] for answer in answers if "status" in answer] == ["lost"] * 2
    assert sorted(pids_in(tmp_path / "nodes")) == [0, 1]
    wait_until(lambda: not any(map(is_running, pids_in(tmp_path / "pids"))))


def check_parallel_batches(answers, folder):
    assert next(answers) == {"slots": 2, "model": "A"}
    logs = {result["name"]: result["log_tail"] for result in itertools.islice(answers, 4)}
    assert next(answers) == {"closed": True}
    assert (logs["a1"], logs["b1"]) == (logs["a2"], logs["b2"])
    threads = os.environ.get("OMP_NUM_THREADS", "free")
    assert sorted(logs[name] for name in ("a1", "b1")) == [f"{n} 0 {threads} clean" for n in (0, 1)]
    assert (folder / "a2/log.txt").read_text().strip() == logs["a2"]


def test_a_folder_named_autotune_where_the_search_starts_does_not_reach_the_workers(tmp_path):
    (tmp_path / "autotune").mkdir()
    (tmp_path / "autotune" / "__init__.py").write_text("raise ImportError('the wrong autotune')")
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "train.py").write_text(TRAINING)
    command = driver(session(tmp_path / "job", [[("trial",)]]))
    answers = subprocess.check_output(command, cwd=tmp_path, timeout=120).splitlines()
    assert json.loads(answers[1]).get("status") == "ok"
