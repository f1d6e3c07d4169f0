"""The command line and the environment of one trial."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import psutil

from autotune.model.runs import TrialSpec
from autotune.runtime.activate import hook
from autotune.runtime.probe import ports
from autotune.variables import TRIAL_DIR

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"

_TRACKER_PREFIXES = ("WANDB_", "MLFLOW_", "COMET_", "NEPTUNE_", "CLEARML_TASK", "SWANLAB_")
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "WANDB_DIR": TRIAL_DIR,
    # MLflow has no switch, so its runs go to a store that is thrown away.
    "MLFLOW_TRACKING_URI": f"sqlite:///{TRIAL_DIR}/mlflow.db",
    "_MLFLOW_SERVER_ARTIFACT_ROOT": f"{TRIAL_DIR}/mlruns",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "COMET_START_ONLINE": "0",
    "COMET_OFFLINE_DIRECTORY": TRIAL_DIR,
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}


def make_scratch() -> Path:
    """A folder whose path needs no quoting, so `{trial_dir}` is safe inside quotes or outside."""
    root = tempfile.gettempdir()
    plain = re.fullmatch(r"[\w./+-]+", root, re.ASCII)
    scratch = Path(tempfile.mkdtemp(prefix="autotune-trial-", dir=root if plain else "/tmp"))
    for name in ("job", "probe"):
        (scratch / name).mkdir()
    return scratch


def command_line(spec: TrialSpec, scratch: Path) -> list[str]:
    shell = shutil.which("bash") or "/bin/sh"
    words = [shell, "-c", spec.command] if isinstance(spec.command, str) else spec.command
    argv = [_fill(word, scratch) for word in words]
    if spec.exported_script is None:
        return argv
    script = scratch / "best.sh"
    script.write_text(spec.exported_script)
    return [shell, "-c", f'. {script} && exec "$@"', "sh", *argv]


def for_trial(spec: TrialSpec, scratch: Path, base: Mapping[str, str]) -> dict[str, str]:
    env = {name: value for name, value in base.items() if not name.startswith(_TRACKER_PREFIXES)}
    env.update(PYTHONUNBUFFERED="1", MASTER_PORT=str(ports.free_port()))
    if spec.seed is not None:
        env["PYTHONHASHSEED"] = str(spec.seed % 2**32)
    env.update({k: _fill(v, scratch) for k, v in {**_TRACKERS_OFF, **spec.job_env}.items()})
    for name in hook.ALLOCATOR_VARIABLES:
        env.pop(name, None)
    if spec.exported_script is None:
        env.update(spec.allocator_env)
    if spec.gpus == 0:
        env[VISIBLE_DEVICES] = ""
    elif VISIBLE_DEVICES in base:  # The GPUs that Ray gave us, whatever the job file says.
        env[VISIBLE_DEVICES] = base[VISIBLE_DEVICES]
    settings = spec.model_dump(include={"mode", "steps", "memory_limit_bytes", "seed"})
    env[hook.TRIAL_VARIABLE] = json.dumps({**settings, "folder": str(scratch / "probe")})
    return hook.with_bootstrap(env)


def without_ray() -> dict[str, str]:
    """A Ray worker's environment, less what Ray put there."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with contextlib.suppress(psutil.Error, OSError):
        if "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ():
            env.pop("OMP_NUM_THREADS", None)
    for name in ("PYTHONPATH", "LD_PRELOAD"):
        kept = [path for path in env.pop(name, "").split(os.pathsep) if not _is_rays(path)]
        if any(kept):
            env[name] = os.pathsep.join(kept)
    return env


def _is_rays(path: str) -> bool:
    return bool(re.search(r"/ray/(thirdparty_files|core|_private)\b", path))


def _fill(text: str, scratch: Path) -> str:
    return text.replace(TRIAL_DIR, str(scratch / "job"))
