"""Small real jobs, and trials of them."""

import shlex
import sys
import textwrap

from autotune import configs
from autotune.model.runs import TrialSpec
from autotune.trials.local.runner import run_trial

PYTHON = shlex.quote(sys.executable)

# Step n has the loss n. The file `saved` shows that the script got to its final save.
TRAINING = """
import pathlib, torch
weight = torch.nn.Parameter(torch.zeros(()))
optimizer = torch.optim.SGD([weight], lr=0.0)
try:
    for step in range(1, 101):
        (weight + step).backward()
        optimizer.step()
finally:
    pathlib.Path("saved").touch()
"""

# The same losses. It starts in half the time, since an optimizer imports torch's compiler.
WITHOUT_OPTIMIZER = """
import torch
for step in range(1, 101):
    (torch.zeros((), requires_grad=True) + step).backward()
"""


def make_spec(folder, command=f"{PYTHON} train.py", config=configs.DEFAULT, **fields):
    parsed = configs.parse(config)
    defaults = {"name": "trial", "steps": 3, "gpus": 0, "timeout_seconds": 200}
    defaults["writable"] = ["."]  # So that a job can leave files for its test.
    return TrialSpec(
        command=command,
        cwd=str(folder),
        config=parsed.text,
        allocator_env=configs.environment(parsed),
        **defaults | fields,
    )


def run_script(folder, script, **fields):
    """Runs `script` as train.py. The trial's files land in `folder / "trial"`."""
    (folder / "train.py").write_text(textwrap.dedent(script))
    return run_trial(make_spec(folder, **fields), folder)


def ranks_of(result):
    """The ranks of a trial that must have worked."""
    assert result.status == "ok", f"{result.status}: {result.reason}\n{result.log_tail}"
    return result.ranks
