"""Watches the processes that a test started."""

import contextlib
import time

import psutil

MARK = "AUTOTUNE_TEST_MARK"


def wait_until(condition, seconds=120):
    """Returns the first true value of `condition()`. The limit only ends a test that hangs."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def pids_in(path):
    """The process ids that a job has written to a file so far."""
    return [int(word) for word in path.read_text().split()] if path.exists() else []


def marked(value):
    """The live processes that inherited `MARK=value`, however far they have detached."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(MARK) == str(value) and is_running(process.pid):
                found.append(process)
    return found
