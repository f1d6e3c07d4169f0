"""What `autotune run` hands to DeepSpeed's launcher."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.errors import BadInput
from autotune.outputs.export import deepspeed

SETTING = "expandable_segments:True,roundup_power2_divisions:[256:1,>:4]"
VARIABLES = {"PYTORCH_CUDA_ALLOC_CONF": SETTING}


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "cache"))
    Path(".deepspeed_env").write_text("MINE=kept\nAUTOTUNE_ALLOC_CONF=backend:pool\n")


def forwarded(line):
    return Path(deepspeed.forwarding(line.split(), VARIABLES)["DS_ENV_FILE"]).read_text()


def test_the_users_lines_stay_and_slurm_gets_the_setting_by_inheritance_alone():
    assert forwarded("/bin/deepspeed t.py") == f"MINE=kept\nPYTORCH_CUDA_ALLOC_CONF={SETTING}\n"
    assert forwarded("deepspeed --launcher=SLURM t.py") == "MINE=kept\n"
    assert deepspeed.forwarding(["python", "t.py", "--deepspeed", "ds.json"], VARIABLES) == {}


def test_the_file_is_refused_where_slurm_would_cut_it(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(BadInput, match="autotune run RUN_FOLDER -- deepspeed"):
        deepspeed.check_usable(VARIABLES)


# Stand-ins for the programs that reach other nodes. Each passes on what the real one does.
PDSH = 'while [ "$1" != -w ]; do shift; done; shift 2\n'
PDSH += 'exec env -i PATH="$PATH" sh -c "$(echo "$*" | sed "s/%n/0/")"'
SRUN = 'IFS=,; for pair in ${3#--export=ALL}; do case $pair in *=*) export "$pair";; esac; done\n'
SRUN += 'shift 3; exec "$@"'


@pytest.mark.parametrize("options", ["", "--force_multi", "--force_multi --launcher slurm"])
def test_a_rank_of_the_real_launcher_gets_the_whole_setting(tmp_path, options):
    pytest.importorskip("deepspeed")
    for name, script in {"pdsh": PDSH, "srun": SRUN, "sinfo": ""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    Path("hosts").write_text("127.0.0.1 slots=1\n")
    Path("best.env").write_text(f"PYTORCH_CUDA_ALLOC_CONF={SETTING}\n")
    Path("t.py").write_text("import os; print('got', os.environ['PYTORCH_CUDA_ALLOC_CONF'])")
    command = [sys.executable, "-m", "autotune", "run", "best.env", "--", sys.executable, "-m"]
    command += ["deepspeed.launcher.runner", "--hostfile", "hosts", "--no_ssh_check"]
    command += ["--master_addr", "127.0.0.1", *options.split(), "t.py"]
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert f"got {SETTING}\n" in done.stdout, done.stdout + done.stderr
