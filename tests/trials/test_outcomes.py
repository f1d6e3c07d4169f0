import pytest
from trial_jobs import PYTHON, make_spec, run_script

from autotune import configs
from autotune.trials.local.runner import run_trial

ASYNC = "backend:cudaMallocAsync"


def test_a_script_that_sets_the_variable_overrides_the_trial(tmp_path):
    script = """
    import os; os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    import torch, autotune.runtime
    autotune.runtime.mark_step()
    """
    result = run_script(tmp_path, script, steps=1)
    assert result.status == "overridden"
    assert "overridden by the job" in result.reason
    assert result.ranks[0].served_by == configs.EXPANDABLE


@pytest.mark.parametrize(
    ("config", "last_words", "status"),
    [
        (configs.DEFAULT, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate", "oom"),
        (ASYNC, "RuntimeError: Allocation on device 0 would exceed allowed memory.", "oom"),
        (ASYNC, "[rank1]: torch.AcceleratorError: CUDA error: out of memory", "oom"),
        (configs.DEFAULT, "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "oom"),
        (ASYNC, "RuntimeError: cudaMallocAsync does not yet support shareIpcHandle", "unsupported"),
        (
            "backend:vmm",
            "RuntimeError: X is not supported by the autotune allocator",
            "unsupported",
        ),
        ("backend:vmm", "RuntimeError: no virtual memory here: set-access failed", "unsupported"),
        (
            configs.EXPANDABLE,
            "RuntimeError: CUDA driver error: operation not supported",
            "unsupported",
        ),
        (configs.DEFAULT, "RuntimeError: CUDA driver error: operation not supported", "crashed"),
        (configs.DEFAULT, "RuntimeError: DataLoader worker ran out of memory", "crashed"),
    ],
)
def test_a_failure_is_classed_by_its_words(tmp_path, config, last_words, status):
    command = f"echo '{last_words}' >&2; echo shutting down; exit 1"
    result = run_trial(make_spec(tmp_path, command, config), tmp_path)
    assert result.status == status
    assert last_words.split(": ")[-1] in result.reason


def test_an_error_that_the_job_survived_is_not_the_cause_and_a_pipe_hides_nothing(tmp_path):
    script = """
    import torch, autotune.runtime
    print("CUDA out of memory. Halving the batch.")
    autotune.runtime.mark_step()
    raise KeyError("labels")
    """
    result = run_script(tmp_path, script, command=f"{PYTHON} train.py 2>&1 | cat")
    assert (result.status, result.reason) == ("crashed", "The command failed: KeyError: 'labels'")
    assert len(result.ranks[0].step_seconds) == 1


def test_a_failed_import_leaves_its_last_lines_and_a_log(tmp_path):
    result = run_script(tmp_path, "import a_package_that_is_missing")
    assert result.status == "crashed"
    for text in (result.reason, result.log_tail, (tmp_path / "trial/log.txt").read_text()):
        assert "No module named 'a_package_that_is_missing'" in text


@pytest.mark.parametrize(
    ("command", "cause"),
    [(["no-such-program"], "no-such-program"), ("kill -SEGV $$", "signal 11"), ("true", "torch")],
)
def test_a_command_that_cannot_be_measured_says_why(tmp_path, command, cause):
    result = run_trial(make_spec(tmp_path, command), tmp_path)
    assert result.status == "crashed"
    assert cause in result.reason
