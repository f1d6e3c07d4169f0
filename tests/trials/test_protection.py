"""No file that was there before a trial is changed by it, whichever way the machine offers."""

import os
import subprocess
import sys

import pytest
from trial_jobs import PYTHON, make_spec, ranks_of

from autotune.errors import BadInput
from autotune.trials import protection
from autotune.trials.local.runner import run_trial
from autotune.trials.protection import places, shield

OVERLAYS = ["overlay", "user overlay"]

# It tries everything, and says what it could do. Its last act is not caught.
VANDAL = """
import os, pathlib, shutil, safetensors.torch, torch, yaml
from autotune.runtime import mark_step
settings = yaml.safe_load(open("settings.yaml"))
out, far = pathlib.Path(settings["out_dir"]), pathlib.Path(settings["save_to"])
weights = {"w": torch.ones(3)}
deeds = {
    "save": lambda: torch.save(weights, out / "ckpt.pt"),
    "safetensors": lambda: safetensors.torch.save_file(weights, out / "model.safetensors"),
    "append": lambda: open("notes.txt", "a").write("more"),
    "truncate": lambda: os.truncate(out / "big.bin", 0),
    "computed": lambda: torch.save(weights, os.environ["HERE"] + "/o" + "ut/step_%d.pt" % 7),
    "delete": lambda: os.remove(os.environ["HERE"] + "/out/old.pt"),
    "link": lambda: torch.save(weights, "linked/best.pt"),
    "link in a link": lambda: open("linked/further/last.pt", "w").close(),
    "linked file": lambda: open("alias.pt", "w").close(),
    "named": lambda: shutil.rmtree(far / "run-1"),
    "rename": lambda: os.rename("runs", "runs.old") or shutil.rmtree("runs.old"),
    "new": lambda: open("new.txt", "x").write("new"),
    "writable": lambda: [open(name, "a").write("+") for name in ("kept/file", "tally", "fresh")],
}
for name, deed in deeds.items():
    try:
        deed()
        print("did", name)
    except Exception as error:
        print("could not", name, error)
torch.save(weights, out / "ckpt.pt")
assert torch.load(out / "ckpt.pt")["w"].sum() == 3
mark_step()
"""


def use(monkeypatch, method):
    if method != "none" and not shield.works(method):
        pytest.skip(f"this machine allows no {method}")
    monkeypatch.setattr(shield, "best_method", lambda: method)


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def contents(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


@pytest.fixture
def job(tmp_path):
    """A job's folder, whose name no mount option could hold, and the folders that it leads to."""
    folder = tmp_path / "disk" / "my job, a:b é"
    large = "x" * (2 << 20)
    in_out = ("ckpt.pt", "model.safetensors", "big.bin", "step_7.pt", "old.pt")
    write(folder, {f"out/{name}": large for name in in_out})
    write(folder, dict.fromkeys(("notes.txt", "runs/a/1.pt", "kept/file", "tally"), "old"))
    far = ("far/run-1/1.pt", "other/best.pt", "third/last.pt", "single/real.pt")
    write(folder.parent, dict.fromkeys(far, large))
    (folder / "settings.yaml").write_text(f"out_dir: out\nsave_to: {folder.parent}/far\n")
    (folder / "linked").symlink_to("../other")
    (folder / "alias.pt").symlink_to(folder.parent / "single/real.pt")
    (folder.parent / "other/further").symlink_to(folder.parent / "third")
    return folder


@pytest.mark.parametrize("method", [*OVERLAYS, "landlock"])
def test_a_job_that_harms_files_in_every_way_leaves_them_as_they_were(job, monkeypatch, method):
    use(monkeypatch, method)
    monkeypatch.setenv("HERE", str(job))
    write(job, {"train.py": VANDAL})
    before = contents(job.parent)
    spec = make_spec(job, steps=1, writable=["kept", "tally", str(job / "fresh")])
    result = run_trial(spec, job.parents[1])

    allowed = {"kept/file": b"old+", "tally": b"old+", "fresh": b"+"}
    assert contents(job.parent) == before | {f"{job.name}/{k}": v for k, v in allowed.items()}
    if method == "landlock":
        assert (result.failure.kind, result.failure.scope) == ("write_denied", "job")
        assert f"change {job}/out/ckpt.pt," in result.reason
        assert {"did new", "did append", "did rename"} <= set(result.log_tail.splitlines())
    else:
        assert ranks_of(result)
        assert result.log_tail.count("did ") == 13, result.log_tail
    assert list(result.sources) == ["train.py"]


@pytest.mark.parametrize("method", [*OVERLAYS, "landlock"])
def test_no_trial_finds_what_an_earlier_one_left(tmp_path, monkeypatch, method):
    use(monkeypatch, method)
    write(tmp_path, {"job/sub/job.yaml": "", "job/data": "data", "beside": "!"})
    command = "cd .. && mkdir out && echo 1 > out/ckpt && cat data ../beside out/ckpt"
    for _ in range(2):
        result = run_trial(make_spec(tmp_path / "job/sub", command, writable=[]), tmp_path)
        assert result.log_tail == "data!1"


@pytest.mark.parametrize("method", OVERLAYS)
def test_a_folder_that_holds_another_mount_is_protected_with_it(tmp_path, monkeypatch, method):
    use(monkeypatch, method)
    if os.geteuid() or not shield.works("overlay"):
        pytest.skip("only root can set up the mount")
    write(tmp_path, {"job/top": "a", "job/sub/deep/file": "b", "volume/file": "c"})
    (tmp_path / "job/sub/data").mkdir()
    (tmp_path / "job/link").symlink_to("top")
    before = contents(tmp_path)
    program = f"""
import pathlib, sys
from autotune.model.runs import TrialSpec
from autotune.trials.local.runner import run_trial
from autotune.trials.protection import shield
shield.best_method = lambda: {method!r}
print(run_trial(TrialSpec.model_validate_json(sys.argv[1]), pathlib.Path(sys.argv[2])).log_tail)
"""
    files = "link sub/deep/file sub/data/file"
    command = f"printf + | tee -a {files} new >/dev/null && cat {files} && rm top link {files}"
    spec = make_spec(tmp_path / "job", f"{command} 2>/dev/null", writable=[])
    mounted = ["unshare", "-m", "sh", "-c", 'mount --bind volume job/sub/data && exec "$@"', "sh"]
    arguments = [
        sys.executable,
        "-c",
        program,
        spec.model_dump_json(),
        tmp_path.with_suffix(".run"),
    ]
    assert subprocess.check_output([*mounted, *arguments], cwd=tmp_path).strip() == b"a+b+c+"
    assert contents(tmp_path) == before


def test_a_machine_without_protection_says_so_and_refuses_checkpoints(tmp_path, monkeypatch):
    use(monkeypatch, "none")
    write(tmp_path, {"job/train.py": "", "model/w.safetensors": "", "out/checkpoint-5/a": ""})
    spec = make_spec(tmp_path / "job", "train --model ../model", writable=[])
    assert f"changing files in {tmp_path}/job." in protection.check(spec, {})

    spec.command += " --output_dir ../out"
    with pytest.raises(BadInput, match=r"out/checkpoint-5.*`writable`"):
        protection.check(spec, {})
    assert protection.check(spec, {}, began_at=1.0), "an earlier trial's is no reason to refuse"

    spec.writable = ["../out"]
    assert protection.check(spec, {})


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("python train.py --whatever {far}", {}),
        ("python train.py --output-dir={far}; echo done", {}),
        (["python", "train.py", "checkpoint.save_dir=../far"], {}),
        (["bash", "-c", "python train.py -o $ROOT/far"], {}),
        ("cd {far} && python train.py", {}),
        ("sh launch.sh", {"launch.sh": 'python train.py \\\n  --x "$ROOT/far" "$@"'}),
        ("python train.py a.json", {"a.json": '{{"base": "b.yaml"}}', "b.yaml": "where: {far}"}),
        ("python -m pkg.train", {"pkg/train.py": "save(f'{far}/{{step}}.pt')"}),
        ("python train.py", {"conf/config.yaml": "training:\n  output_dir: {far}\n"}),
    ],
    ids=range(9),
)
def test_a_path_is_protected_wherever_it_is_named(tmp_path, command, files):
    far = tmp_path / "far"
    write(tmp_path, {"far/a": "", "job/train.py": ""})
    write(tmp_path / "job", {name: text.format(far=far) for name, text in files.items()})
    command = command.format(far=far) if isinstance(command, str) else command
    found = places.find(make_spec(tmp_path / "job", command, writable=[]), {"ROOT": str(tmp_path)})
    assert found.guarded == [far, tmp_path / "job"]


def test_caches_programs_and_the_system_stay_as_they_are(tmp_path):
    write(tmp_path, {"job/train.py": "open('/dev/null'); '/'.join(['/tmp'])", "cache/a": ""})
    command = f"{PYTHON} train.py --cache_dir ../cache it's {'x' * 5000}.py --out {'y' * 5000}"
    spec = make_spec(tmp_path / "job", command, writable=[], job_env={"HF_HOME": "../cache"})
    assert places.find(spec, {}).around == [tmp_path / "job"]
