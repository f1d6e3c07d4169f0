from pathlib import Path

import pytest

from autotune.commands import (
    LEAVING,
    in_folders,
    programs,
    refuse_leaving,
    refuse_malformed,
    shell_scripts,
)
from autotune.errors import BadInput


@pytest.mark.parametrize("name", LEAVING)
def test_each_program_is_refused_with_its_advice(name):
    with pytest.raises(BadInput) as refusal:
        refuse_leaving(f"{name} train")
    assert f"`{name}`" in str(refusal.value)
    assert LEAVING[name] in str(refusal.value)


@pytest.mark.parametrize(
    "command",
    [
        "cd a&&srun python t.py",
        "true; srun t",
        "(case a in b) c;; esac\nsrun t)",
        "true\nsrun t",
        "cat job | srun t",
        "false || (srun t)",
        "A=1 B='x y' srun t",
        "env -u A X=1 time -p nohup timeout -k 1 5 nice -n 3 srun t",
        "exec /usr/bin/srun t",
        "2>&1 >log 'srun' t",
        "A=1 \\\n  srun t",
        "bash -euo pipefail -c 'cd a; srun t'",
        """sh -c "bash -lc 'srun t'" """,
        'id="$(srun t)"',
        "echo `srun t`",
        "for n in 1 2; do srun t; done",
        "if true; then { srun t; }; fi",
        "eval 'srun t'",
        "conda run -n torch srun t",
        "cat <<EOF | srun bash\nt\nEOF",
        "sudo -u me docker --context far container run image",
        ["srun", "t"],
        ["env", "A=1", "/bin/bash", "-c", "true && srun t"],
    ],
)
def test_it_is_found_in_any_place_of_a_command(command):
    with pytest.raises(BadInput, match=r"`(srun|docker run)`"):
        refuse_leaving(command)


@pytest.mark.parametrize(
    "command",
    [
        "python t.py --launcher srun",
        "python t.py \\\n srun",
        "echo ssh; echo 'a; ssh b' \"c && ssh\" \\; ssh '$(ssh)'",
        "echo $(date) ssh $((1 + 2)) ssh 2>&1 ssh > ssh",
        "python t.py # ; srun",
        "LAUNCHER=srun WAYS=(ssh srun) python srun.py",
        "command -v srun || python t.py",
        "sudo -u ssh timeout 5 python t.py ssh",
        "python -c 'screen = 1'",
        "bash train.sh -c ssh",
        "bash -c 'echo $0' ssh",
        "python - <<'EOF'\nscreen = 1\nEOF",
        "docker ps; ray status; wandb login; python t.py run job submit",
        "python t.py it's",
        "",
        ["python", "t.py", "&&", "srun"],
    ],
)
def test_an_argument_is_not_refused(command):
    assert refuse_leaving(command) is None


def test_commands_exit_2_and_write_nothing(shell):
    assert "batch script" in shell.run("init", "--", "sbatch", "train.slurm", code=2)
    assert "container" in shell.run("init", "cd a && docker run image", code=2)
    shell.write("far.yaml", "command: sbatch train.slurm\n")
    for words in ([], ["--dry-run"]):
        assert "far.yaml: `sbatch`" in shell.run("search", "far.yaml", *words, code=2)
    assert sorted(path.name for path in shell.folder.iterdir()) == ["far.yaml", "trace.csv"]


def test_a_makefile_and_the_scripts_that_it_names_belong_to_the_command(tmp_path):
    (tmp_path / "Makefile").write_text("-include a.mk\ntrain:\n\tpython t.py $(BATCH)\n")
    (tmp_path / "t.py").touch(), (tmp_path / "a.mk").touch()
    found = [path.name for path in shell_scripts("make train", tmp_path)]
    assert found == ["Makefile", "a.mk", "t.py"]
    assert not shell_scripts("python other.py --make", tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        "case $1 in\n  -m | --model )\n    t;;\n  ssh|srun) t\n;;\n  -h) t\nesac",
        "[[ -f a &&\n -f b || -f c ]] && t \\\n --fast",
        "t  # A remark.\ncat <<E\n-a\nE",
    ],
)
def test_a_sound_line_is_not_refused(command):
    refuse_malformed(command)
    refuse_leaving(command)
    assert any(program in ("t", "cat") for program, *_ in programs(command))


@pytest.mark.parametrize(
    ("line", "folder"),
    [
        ("cd a && env -C b python t.py", "/job/a/b"),
        ("nohup uv run --directory=../b python t.py", "/b"),
        ("conda run -n e --cwd b python t.py", "/job/b"),
        ("(cd a && make) && python t.py", "/job"),
        ("(cd a); (cd b; python t.py)", "/job/b"),
        ("bash -c 'cd a; make'; X=$(cd b; pwd) python t.py", "/job"),
        ("cd a; sh -c 'cd b && python t.py'", "/job/a/b"),
        ("numactl -C 0 python t.py", "/job"),
    ],
)
def test_a_program_starts_in_the_folder_that_a_shell_would_give_it(line, folder):
    assert list(in_folders(line, Path("/job")))[-1] == (Path(folder), ["python", "t.py"])
