"""No process outlives its trial."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import is_running, pids_in, wait_until
from trial_jobs import make_spec

from autotune.trials.local.runner import run_trial

# The child has its own session, no parent, no environment and no fear of SIGTERM.
DAEMON = """(env -i setsid sh -c 'trap "" TERM; echo $$ > pids; exec sleep 600' &)
until [ -s pids ]; do sleep 0.01; done"""


@pytest.mark.parametrize(("then", "status"), [("exit 3", "crashed"), ("sleep 600", "timeout")])
def test_a_detached_child_and_the_trial_folder_are_gone_on_return(tmp_path, then, status):
    command = f"{DAEMON}; ln -s {{trial_dir}} link; {then}"
    seconds = 4 if status == "timeout" else 200
    result = run_trial(make_spec(tmp_path, command, timeout_seconds=seconds), tmp_path)
    assert result.status == status
    [daemon] = pids_in(tmp_path / "pids")
    assert not is_running(daemon)
    assert (tmp_path / "link").is_symlink()
    assert not (tmp_path / "link").exists()


def test_the_job_ends_even_if_its_supervisor_is_killed(tmp_path):
    spec = make_spec(tmp_path, "setsid sleep 600 & echo $PPID $$ $! > pids; wait")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_trial, spec, tmp_path)
        supervisor, *job = wait_until(lambda: pids_in(tmp_path / "pids"))
        os.kill(supervisor, signal.SIGKILL)
        assert running.result().status == "crashed"
    wait_until(lambda: not any(map(is_running, job)))


def test_endless_output_keeps_its_start_and_its_end(tmp_path):
    command = "echo first; yes filler | head -c 30000000; printf '\\377last'"
    result = run_trial(make_spec(tmp_path, command), tmp_path)
    log = (tmp_path / "trial/log.txt").read_text()
    assert log.startswith("first\n")
    assert result.log_tail.endswith("last")
    assert len(log) < 10_000_000
