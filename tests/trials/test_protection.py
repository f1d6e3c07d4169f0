"""No trial changes a file or leaves one, whichever way the machine offers and whoever runs it."""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from machines import (
    COLLEAGUE,
    TEAM,
    WITH_LANDLOCK,
    WITH_MOUNTS,
    WITH_NEITHER,
    hand_over,
    on,
    run_trial_on,
)
from trial_jobs import PYTHON, make_spec, ranks_of

from autotune.trials.protection import job_variables

EVERY_MACHINE = [*WITH_MOUNTS, *WITH_LANDLOCK]
USERS = ["user", "user in a container"]
AUTOTUNE = [sys.executable, "-m", "autotune"]

# No command, variable or settings file names any of these places.
SAVES_ELSEWHERE = """
import os, pathlib, shutil, safetensors.torch, torch
from torch.utils.data import DataLoader
from autotune.runtime import mark_step
from constants import PLACE
loader = DataLoader([torch.ones(2)] * 4, num_workers=1)
print("loaded", sum(batch.sum() for batch in loader).item())
weights = {"w": torch.ones(3)}
beside = pathlib.Path(__file__).resolve().parents[1] / "storage" / f"run{3 + 4}"
for folder in (pathlib.Path.home() / "run7", pathlib.Path(os.environ["SCRATCH"][::-1]), PLACE):
    try:
        safetensors.torch.save_file(weights, f"{folder}/last.pt")
        print("saved")
    except Exception:
        print("denied")
shutil.rmtree(beside / "epoch_3", ignore_errors=True)
torch.save(weights, beside / "last.pt")
assert torch.load(beside / "last.pt")["w"].sum() == 3
mark_step()
"""


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def state(*roots):
    """All that can be told about each entry, down to when anything about it last changed."""
    return {
        path: (found.st_ctime_ns, found.st_mode, path.is_file() and path.read_bytes())
        for root in roots
        for path in (root, *root.rglob("*"))
        if (found := path.lstat())
    }


def folder_in(parent):
    with tempfile.TemporaryDirectory(dir=parent) as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def disk():
    """A folder that any user can reach. No mount option could hold its name."""
    for parent in folder_in("/tmp"):
        (parent / "my disk, a:b é" / "job").mkdir(parents=True)
        yield parent / "my disk, a:b é"


@pytest.fixture
def memory():
    yield from folder_in("/dev/shm")


def trial(machine, disk, command, env=None, within=(), **fields):
    spec = make_spec(disk / "job", command, **{"writable": [], "steps": 1} | fields)
    return run_trial_on(machine, spec, env, within)


@pytest.mark.parametrize(("seed", "machine"), list(enumerate(EVERY_MACHINE)))
def test_random_writes_to_paths_that_nothing_names_change_nothing(disk, memory, machine, seed):
    shutil.copy(Path(__file__).parents[1] / "support/vandal.py", disk / "job")
    for root in (disk / "far", memory):
        write(root, {f"{a}/{b}/{c}.pt": "old" for a in "abcd" for b in "abcd" for c in "abcd"})
        hand_over(machine, root)
    (disk / "job/places").write_text(f"{disk}/far\n{memory}\n")
    before = state(disk, memory)
    command = f'while read -r place; do {PYTHON} vandal.py "$place" {seed}; done < places'
    result = trial(machine, disk, command)
    assert state(disk, memory) == before
    accounts = list(map(json.loads, result.log_tail.splitlines()))
    assert len(accounts) == 2
    for account in accounts:
        assert account["undone" if machine in WITH_MOUNTS else "did"] == [], account


@pytest.mark.parametrize("machine", ["root", "user", "root in a container", WITH_LANDLOCK[2]])
def test_a_job_that_saves_elsewhere_runs_on_copies_or_is_told_where_to_save(disk, memory, machine):
    runs = ("storage/run7", "home/run7", "scratch")
    write(disk, {f"{run}/{name}": "3 weeks" for run in runs for name in ("last.pt", "epoch_3/a")})
    write(disk / "job", {"train.py": SAVES_ELSEWHERE, "constants.py": f"PLACE = '{memory}'"})
    write(memory, {"last.pt": "3 weeks"})
    for root in (disk, memory):
        hand_over(machine, root)
    kept = [disk / "job", memory, *(disk / run for run in runs)]
    before, in_memory = state(*kept), set(Path("/dev/shm").glob("sem.*"))
    env = {"HOME": str(disk / "home"), "SCRATCH": str(disk / "scratch")[::-1]}
    result = trial(machine, disk, f"{PYTHON} train.py --data {memory}", env)

    assert state(*kept) == before
    assert set(Path("/dev/shm").glob("sem.*")) <= in_memory
    lines = result.log_tail.splitlines()
    assert "loaded 8.0" in lines
    if machine in WITH_MOUNTS:
        assert ranks_of(result)
        assert lines.count("saved") == 3
    else:
        assert (result.failure.kind, result.failure.scope) == ("write_denied", "job")
        assert f"change {disk}/storage/run7/last.pt," in result.reason
        assert "Send outputs to {trial_dir}. Only if this is a cache" in result.reason
    assert list(result.sources) == ["constants.py", "train.py"]


KILLED_IN_A_TRANSACTION = """
import os, sqlite3, sys
store = sqlite3.connect("cache.db")
store.executescript(f"PRAGMA journal_mode={sys.argv[1]}; PRAGMA cache_size=1")
store.execute("INSERT INTO rows VALUES ('committed')"), store.commit()
store.executemany("INSERT INTO rows VALUES (?)", [[os.urandom(200).hex()] for _ in range(2000)])
os._exit(0)
"""


@pytest.mark.parametrize("mode", ["delete", "wal"])
@pytest.mark.parametrize("machine", WITH_MOUNTS)
def test_a_writable_database_keeps_what_killed_trials_committed(disk, machine, mode):
    write(disk, {"job/fill.py": KILLED_IN_A_TRANSACTION})
    with closing(sqlite3.connect(disk / "job/cache.db")) as store:
        store.execute("CREATE TABLE rows (text UNIQUE ON CONFLICT IGNORE)")
    hand_over(machine, disk)
    for _ in range(2):
        trial(machine, disk, f"{PYTHON} fill.py {mode}", writable=["cache.db"])
    with closing(sqlite3.connect(disk / "job/cache.db")) as store:
        assert store.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert store.execute("SELECT * FROM rows").fetchall() == [("committed",)]


@pytest.mark.parametrize("machine", ["root", "user", "root in a container", WITH_LANDLOCK[2]])
def test_the_next_trial_finds_the_writable_paths_and_the_caches_and_nothing_else(disk, machine):
    write(disk, {"job/kept/a": "", "job/tally": "", "job/log": "", "home/.cache/mine/a": ""})
    (disk / "temporary").mkdir()
    hand_over(machine, disk)
    kept = ["kept/a", "tally", "fresh", "../new/folder/a", "~/.triton/cache/a"]
    kept += ["~/.cache/huggingface/hub/a", "~/.cache/torch_extensions/a", "$INDUCTOR/a"]
    dropped = ["log", "out/a", "~/.cache/mine/a", "~/.cache/huggingface/a", "$TMPDIR/a"]
    command = f"""
        INDUCTOR=${{TORCHINDUCTOR_CACHE_DIR:-$TMPDIR/torchinductor_me}}
        for name in {" ".join(f'"{name}"'.replace("~", "$HOME") for name in kept + dropped)}; do
            (mkdir -p "$(dirname "$name")" && printf + >> "$name") 2>/dev/null
            echo "[$(cat "$name" 2>/dev/null)]"
        done
        cd {{trial_dir}} && mkdir a && touch b && mv b a && ln a/b c && echo moved
    """
    env = {"HOME": str(disk / "home"), "TMPDIR": str(disk / "temporary"), "LOGNAME": "me"}
    writable = ["kept", "tally", "fresh", "../new/folder"]
    for _ in range(2):
        *seen, last = trial(machine, disk, command, env, writable=writable).log_tail.split()
    assert seen[: len(kept)] == ["[++]"] * len(kept)
    assert set(seen[len(kept) :]) <= {"[+]", "[]"}
    assert last == "moved"
    assert (disk / "job/log").read_text() == (disk / "home/.cache/mine/a").read_text() == ""
    assert sorted(path.name for path in (disk / "job").iterdir()) == [
        "fresh",
        "kept",
        "log",
        "tally",
    ]


@pytest.mark.parametrize(
    ("variable", "own"),
    [
        ("HF_HUB_CACHE", "models--team--base/refs/main"),
        ("HF_DATASETS_CACHE", "wikitext/default/0.0.0/1f/dataset_info.json"),
        ("TRITON_CACHE_DIR", f"{'K7' * 26}/kernel.cubin"),
        ("TORCHINDUCTOR_CACHE_DIR", "fxgraph/ab/entry"),
        ("TORCH_EXTENSIONS_DIR", "cpu_adam/build.ninja"),
    ],
)
def test_a_folder_that_holds_anything_else_is_no_cache(tmp_path, variable, own):
    def is_open():
        env = {"HOME": "/home/me", variable: "../scratch"}
        return tmp_path / "scratch" in job_variables.caches(env, tmp_path / "job")

    (tmp_path / "job").mkdir()
    assert is_open()
    write(tmp_path / "scratch", {own: ""})
    assert is_open()
    write(tmp_path / "scratch", {"run1/last.pt": "3 weeks"})
    assert not is_open()


def test_a_jobs_own_metrics_beside_the_hubs_cache_are_no_cache(tmp_path):
    def is_open():
        env = {"HOME": "/home/me", "HF_HOME": str(tmp_path)}
        return tmp_path / "metrics" in job_variables.caches(env, tmp_path / "job")

    assert is_open()
    write(tmp_path / "metrics", {"glue/mrpc/run-1-0.arrow.lock": "", "bleurt/a/downloads/b/c": ""})
    assert is_open()
    write(tmp_path / "metrics", {"run1/eval/scores.json": "3 weeks"})
    assert not is_open()


def test_a_user_writes_in_a_teams_folder_on_copies(disk):
    write(disk, {"job/log": "a", "job/out/a": "", "team/runs/log": "b", "team/runs/1/2/a": ""})
    write(disk, {"team/runs/large": "c" * (1 << 20), "open/file": "d"})
    for folder in ("job", "team", "open"):
        hand_over("user", disk / folder, COLLEAGUE, COLLEAGUE if folder == "open" else TEAM)
        subprocess.run(["chmod", "-R", "a+w" if folder == "open" else "g+w", disk / folder])
    before = state(disk)
    files = "log ../team/runs/log ../open/file"
    command = f"""set -e
        printf + | tee -a {files} ../team/runs/large >/dev/null
        mkdir out/new ../team/runs/new && rm -r ../team/runs/1
        cat {files} && tail -c 2 ../team/runs/large
    """
    assert trial("user", disk, command).log_tail == "a+b+d+c+"
    assert state(disk) == before


@pytest.mark.parametrize("machine", WITH_MOUNTS)
def test_a_folder_that_holds_other_mounts_is_protected_with_them(disk, machine):
    write(disk, {"job/top": "a", "job/sub/deep/file": "b", "volume/file": "c", "single": "d"})
    write(disk, {"job/sub/data/hidden": "", "job/mounted": "", "job/large": "e" * (1 << 20)})
    (disk / "job/link").symlink_to("top")
    hand_over(machine, disk)
    before = state(disk)
    files = "link sub/deep/file sub/data/file mounted"
    command = f"printf + | tee -a {files} new large >/dev/null && cat {files} && rm top sub/*/file"
    mounts = (
        'mount --bind "$0/volume" "$0/job/sub/data" && mount --bind "$0/single" "$0/job/mounted"'
    )
    within = ["unshare", "-m", "sh", "-c", f'{mounts} && exec "$@"', disk]
    assert trial(machine, disk, command, within=within).log_tail == "a+b+c+d+"
    assert state(disk) == before


@pytest.mark.parametrize("machine", ["root", *USERS])
def test_a_large_file_opened_for_writing_is_named_with_the_remedy(disk, machine):
    with (disk / "tokens.bin").open("wb") as file:
        file.truncate(256 << 20)
    hand_over(machine, disk)
    command = f"""{PYTHON} -c 'open("../tokens.bin", "r+b")'"""
    result = trial(machine, disk, command)
    (said,) = result.warnings if machine in WITH_MOUNTS else [result.reason]
    assert f"{disk}/tokens.bin" in said
    assert 'np.memmap(mode="r")' in said


@pytest.mark.parametrize("machine", ["root", "root in a container"])
def test_a_server_behind_a_socket_is_out_of_reach_unless_it_is_listed(disk, machine):
    (disk / "db").mkdir()
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(disk / "db/socket"))
        server.listen()
        script = "import socket; socket.socket(socket.AF_UNIX).connect('../db/socket'); print('in')"
        command = [sys.executable, "-c", script]
        assert f"the server at {disk}/db/socket" in trial(machine, disk, command).reason
        assert trial(machine, disk, command, writable=["../db"]).log_tail == "in"


def test_a_machine_with_no_means_refuses_until_the_user_accepts_the_risk(disk):
    write(disk, {"job/last.pt": "old"})
    record = [*on(WITH_NEITHER), *AUTOTUNE, "record", "--steps", "1"]
    job = ["--", "sh", "-c", "printf new > last.pt"]
    refused = subprocess.run([*record, *job], cwd=disk / "job", capture_output=True, text=True)
    assert refused.returncode == 2
    assert "`--writable /` accepts the risk" in " ".join(refused.stderr.split())
    assert (disk / "job/last.pt").read_text() == "old"
    subprocess.run([*record, "--writable", "/", *job], cwd=disk / "job", capture_output=True)
    assert (disk / "job/last.pt").read_text() == "new"

    write(disk, {"job/job.yaml": "command: printf newer > last.pt\ngpus: 0\n"})
    search = [*on(WITH_NEITHER), *AUTOTUNE, "search", "job.yaml"]
    refused = subprocess.run(search, cwd=disk / "job", capture_output=True, text=True)
    assert refused.returncode == 2
    assert "`writable: [/]` accepts the risk" in " ".join(refused.stderr.split())
    assert (disk / "job/last.pt").read_text() == "new"


@pytest.mark.parametrize("machine", ["root", *USERS])
def test_a_recording_that_is_cut_short_is_shut_in(disk, machine):
    write(disk, {"job/last.pt": "old", "team/last.pt": "old", "cache/a": "old", "home/a": ""})
    hand_over(machine, disk)
    hand_over(machine, disk / "team", COLLEAGUE, TEAM)
    (disk / "team/last.pt").chmod(0o664)
    script = "printf new | tee last.pt ../cache/a ../team/last.pt"
    options = ["--steps", "5", "--writable", "../cache", "--", "sh", "-c", script]
    env = os.environ | {"HOME": str(disk / "home")}
    command = [*on(machine), *AUTOTUNE, "record", *options]
    done = subprocess.run(command, cwd=disk / "job", env=env, capture_output=True, text=True)
    files = [(disk / name).read_text() for name in ("job/last.pt", "team/last.pt", "cache/a")]
    assert files == ["old", "old", "new"]
    said = " ".join(done.stderr.split())
    assert ("give its folder to --writable" in said) == (machine in WITH_LANDLOCK), said


@pytest.mark.parametrize(
    ("arguments", "said"),
    [("--steps 5 -- sbatch train.sh", "`sbatch` starts"), ("--network -- true", "need --steps")],
)
def test_record_refuses_what_it_cannot_honour(tmp_path, arguments, said):
    command = [*AUTOTUNE, "record", *arguments.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, said in done.stderr) == (2, True)
    assert not any(tmp_path.iterdir())


def test_record_ends_a_job_that_it_cannot_reach_and_blames_no_refusal_for_a_bug(disk):
    (disk / "job/train.py").write_text("import time, torch; time.sleep(300)")
    record = [*on("root in a container"), *AUTOTUNE, "record", "--steps", "3", "--", "bash", "-ec"]
    hidden = f"PYTHONPATH={sysconfig.get_path('purelib')} {PYTHON} -S train.py"
    buggy = f"echo start > /dev/stderr; touch '{disk}/lock' || {PYTHON} -c 1/0"
    for command, said in ((hidden, "keep `$PYTHONPATH` in it"), (buggy, "Before that, it was")):
        with (disk / "output").open("w") as output:
            subprocess.run([*record, command], cwd=disk / "job", stdout=output, stderr=output)
        text = " ".join((disk / "output").read_text().split())
        assert said in text
        assert "--network" not in text and "--writable" not in text
