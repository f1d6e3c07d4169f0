"""A result is applied whole or not at all, and `verify` guards it afterwards."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from stand_in_gpu import Simulated

from autotune import jobfile
from autotune.cli.export import export
from autotune.cli.patch import patch
from autotune.cli.run import run
from autotune.errors import BadInput
from autotune.model.journal import Began
from autotune.model.runs import RankResult
from autotune.outputs.export import FORMATS
from autotune.search.loop import run_search
from autotune.search.store.folder import RunFolder
from autotune.search.store.journal import Journal
from autotune.search.verifying import verify

SETTINGS = "hub_token: swordfish\n\n# Keep this.\nbatch: 2  # Small.\n"
JOB = """
command: echo {accumulate} {note} $WORKERS $MODE {other}; [[ -f sft.yaml ]]
env: {WORKERS: "{batch}", MODE: a-long-value}
files: {sft.yaml: {batch: "{batch}"}}
parameters: {batch: [2, 8], accumulate: 8 / batch, other: 16 / batch, note: ["a#1"]}
samples_per_step: batch * accumulate
gpus: 0
steps: 12
"""


def cpu(trace, slowdown=1, processor="2 cores"):
    def change(spec, result):
        seconds = slowdown * (0.1 if "batch: 8" in spec.files["sft.yaml"] else 0.4)
        each = {"step_seconds": seconds, "loader_seconds_per_step": 0.06, "rows_per_step": 8}
        lists = {name: [value] * spec.steps for name, value in each.items()}
        lists["elements_per_step"] = lists["passes_per_step"] = lists["rows_per_step"]
        result.ranks, result.processor = [RankResult(**lists, loader_workers=0)], processor

    return Simulated(trace, change)


@pytest.fixture
def result(tmp_path, trace, monkeypatch):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (job := tmp_path / "jobs/sft").mkdir(parents=True)
    (job / "sft.yaml").write_text(SETTINGS)
    (job / "job.yaml").write_text(JOB)
    monkeypatch.chdir(job)
    return run_search(jobfile.load("job.yaml"), job / "run", cluster=cpu(trace), followers=())


@pytest.fixture
def autotune_run(monkeypatch):
    """Returns what the command prints. It runs as a child, since it may not replace the test."""

    def start(*words):
        printed = []

        def execute(_program, command, env):
            printed.append(subprocess.check_output(command, env=env, text=True).strip())

        monkeypatch.setattr(os, "execvpe", execute)
        monkeypatch.setattr("signal.signal", lambda *_: None)
        run(list(words))
        return printed[0]

    return start


def test_the_stored_line_patches_the_file_and_runs_the_job(result, tmp_path):
    job = tmp_path / "jobs/sft"
    assert (job / "sft.yaml").read_text() == SETTINGS
    stored = "".join(path.read_text() for path in (job / "run").glob("*.*"))
    assert "swordfish" not in stored and "a-long-value" not in stored
    for _ in ("start", "restart"):
        printed = subprocess.check_output(["bash", "-c", result.apply.commands[0]], text=True)
        assert printed == "1 a#1 8 a-long-value 2\n"
    assert (job / "sft.yaml").read_text() == SETTINGS.replace("2", "8")
    assert "60% of a step is spent waiting for the data loader" in " ".join(result.verdict.details)


def test_the_patch_repeats_as_few_secrets_as_it_can(result, trace):
    Path("sft.yaml").write_text("batch: 2\nhub_token: hunter2-a\ndb:\n  password: hunter2-b\n")
    found = run_search(jobfile.load("job.yaml"), Path("run"), cluster=cpu(trace), followers=())
    assert "+batch: 8" in found.apply.patch_text and "hunter2-b" not in found.apply.patch_text


def test_the_next_line_sets_only_its_key_in_a_file_that_was_edited(result, trace, tmp_path):
    block = "".join(f"  {key}: 2\n" for key in ("a", "b", "c", "batch", "d", "e", "f"))
    settings = f"eval:\n{block}train:\n{block}"
    Path("sft.yaml").write_text(settings)
    text = JOB.replace('{batch: "', '{train.batch: "').replace("command: ", "command: true; ")
    Path("job.yaml").write_text(text.replace(" $WORKERS $MODE", "").replace("env:", "#"))
    found = run_search(jobfile.load("job.yaml"), Path("run"), cluster=cpu(trace), followers=())
    line = ["bash", "-c", found.apply.commands[0]]
    edited = block.replace("d: 2", "d: 3")
    Path("sft.yaml").write_text(f"train:\n{edited}eval:\n{block}")
    assert subprocess.check_output(line, text=True) == "1 a#1 2\n"
    assert Path("sft.yaml").read_text() == f"train:\n{edited.replace('h: 2', 'h: 8')}eval:\n{block}"


def test_the_patch_fits_one_place_only(result, trace):
    block = "".join(f"  {key}: 2\n" for key in ("a", "b", "c", "batch", "d", "e", "f"))
    Path("sft.yaml").write_text(settings := f"eval:\n{block}train:\n{block}")
    text = JOB.replace('{batch: "', '{train.batch: "')
    searched_again(trace, text)
    Path("sft.yaml").write_text("#\n" * 8 + settings)
    subprocess.run(["git", "apply", "run/best.patch"], check=True)
    assert Path("sft.yaml").read_text().endswith(f"{block}train:\n{block.replace('h: 2', 'h: 8')}")


def test_no_file_is_patched_unless_all_can_be(result, trace):
    Path("more.yaml").write_text("other: 8\n")
    searched_again(trace, JOB.replace('"{batch}"}}', '"{batch}"}, more.yaml: {other: "{other}"}}'))
    Path("more.yaml").write_text("renamed: 8\n")
    with pytest.raises(BadInput, match="no longer has `other`"):
        patch("run")
    assert Path("sft.yaml").read_text() == SETTINGS


def test_only_the_searched_values_are_patched_and_in_place(result, trace, capsys):
    searched_again(trace, JOB.replace('{batch: "', '{new.key: "{other}", batch: "'))
    Path("job.yaml").write_text(JOB.replace('{batch: "', '{rate: "1", batch: "'))
    os.link("sft.yaml", "twin.yaml")
    patch("run")
    assert Path("twin.yaml").read_text() == SETTINGS.replace("2", "8") + "new:\n  key: 2\n"
    assert "batch=8, was 2." in capsys.readouterr().err


def test_a_value_with_a_secret_is_patched_from_the_job_file(result, trace, capsys):
    Path("sft.yaml").write_text("batch: 2\nurl: db://me:hunter2-old@db/a?rows=2\n")
    url = "db://me:hunter2-old@db/a?rows={batch}"
    searched_again(trace, JOB.replace('{batch: "', f'{{url: "{url}", batch: "'))
    patch("run")
    assert Path("sft.yaml").read_text().count("8") == 2
    assert "hunter2" not in capsys.readouterr().err + Path("run/result.json").read_text()


def test_a_copy_of_the_project_never_patches_the_original(result, tmp_path, monkeypatch):
    job = tmp_path / "jobs/sft"
    monkeypatch.chdir(shutil.copytree(job, tmp_path / "copy"))
    with pytest.raises(BadInput, match="outside this folder"):
        patch(str(shutil.copytree("run", "fetched")))
    with pytest.raises(BadInput, match="outside this folder"):
        patch(result.run_folder)
    Path("job.yaml").unlink()
    patch("run")
    assert "batch: 8" in Path("sft.yaml").read_text()
    assert (job / "sft.yaml").read_text() == SETTINGS


@pytest.mark.parametrize("source", ["run", "run/best.env", "run/best.sh"])
def test_a_part_of_a_result_is_refused(result, autotune_run, source, monkeypatch):
    whole = ["echo", "{accumulate}", "{other}", "{note}"]
    with pytest.raises(BadInput, match=r"applied: sft\.yaml must have batch=8.*`autotune patch"):
        autotune_run(source, *whole)
    patch("run")
    assert autotune_run(source, *whole) == "1 2 a#1"
    with pytest.raises(BadInput, match=r"only a part .* Add \{other\}"):
        autotune_run(source, "echo", "{accumulate}")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64")
    script = "echo $WORKERS $PYTORCH_CUDA_ALLOC_CONF"
    assert autotune_run(source, "sh", "-c", script, *whole) == "8 max_split_size_mb:64"
    with pytest.raises(BadInput, match=r"only a part .* Add \{accumulate\}, \{other\}"):
        autotune_run(source, "sh", "-c", script)


@pytest.mark.parametrize("source", ["run", "run/best.sh"])
def test_values_from_the_cpu_come_with_a_warning(result, autotune_run, source, capsys):
    subprocess.run(["git", "apply", "run/best.patch"], check=True)
    autotune_run(source, "echo", "{accumulate}", "{other}")
    assert capsys.readouterr().err.count("nothing has checked that its parameters fit") == 1


def test_the_patch_is_looked_for_in_the_file_that_the_command_reads(result, autotune_run, tmp_path):
    job, whole = tmp_path / "jobs/sft", "{accumulate} {other}"
    shutil.copytree(job, job / "copy", ignore=shutil.ignore_patterns("run"))
    shutil.copy("sft.yaml", "old.yaml")
    subprocess.run(["git", "apply", "run/best.patch"], check=True)
    Path("go.sh").write_text("echo old.yaml")
    elsewhere = ("cd copy; echo", "echo copy/t.py", "sh go.sh")
    for line in ("echo copy/sft.yaml", "echo --config=old.yaml", *elsewhere):
        with pytest.raises(BadInput, match=r"applied: (copy/sft|old)\.yaml must have batch=8"):
            autotune_run("run", "sh", "-c", f"{line} {whole}")
    assert autotune_run("run", "sh", "-c", f"echo old.yaml sft.yaml {whole}").endswith("1 2")


def test_a_link_is_followed_when_the_job_runs(result, trace, autotune_run, tmp_path):
    job = tmp_path / "jobs/sft"
    shutil.copy("sft.yaml", "old.yaml")
    (job / "sft.yaml").rename("real.yaml")
    (job / "sft.yaml").symlink_to("real.yaml")
    (job / "job.yaml").write_text(JOB.replace("; [[ -f sft.yaml ]]", ""))
    run_search(jobfile.load("job.yaml"), job / "run", cluster=cpu(trace), followers=())
    subprocess.run(["git", "apply", "run/best.patch"], check=True)
    assert autotune_run("run").startswith("1 ")
    (job / "sft.yaml").unlink()
    (job / "sft.yaml").symlink_to("old.yaml")
    with pytest.raises(BadInput, match="has not been applied"):
        autotune_run("run")


def test_the_jobs_own_command_needs_its_patch_and_its_job_file(result, autotune_run):
    with pytest.raises(BadInput, match="has not been applied"):
        autotune_run("run")
    shutil.move("job.yaml", "moved.yaml")
    with pytest.raises(BadInput, match="is not here"):
        autotune_run("run")


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_a_copied_or_renamed_project_uses_its_own_job_file(
    result, trace, autotune_run, tmp_path, transfer
):
    subprocess.run(["git", "apply", "run/best.patch"], check=True)
    other = transfer(tmp_path / "jobs/sft", tmp_path / "other")
    (other / "job.yaml").write_text(JOB.replace("; [[ -f sft.yaml ]]", " $PWD"))
    assert autotune_run(str(other / "run")).endswith(f" {other}")
    gpu, said = cpu(trace), []
    verify(RunFolder(other / "run"), say=said.append, cluster=gpu)
    assert said[0] == f"Checking {other}/job.yaml."
    assert all(spec.command.endswith("$PWD") for spec in gpu.specs)


def test_a_copy_searches_in_its_own_run_folder_and_never_runs_the_original(
    result, trace, autotune_run, tmp_path, monkeypatch
):
    def search_here():
        return run_search(jobfile.load("job.yaml"), cluster=cpu(trace), followers=())

    search_here()
    monkeypatch.chdir(copy := shutil.copytree(tmp_path / "jobs/sft", tmp_path / "sft"))
    assert search_here().run_folder == str(copy / "autotune-runs/sft")
    with pytest.raises(BadInput, match="has a copy of"):
        autotune_run(result.run_folder)
    with pytest.raises(BadInput, match=r"has a copy of.*--job-file"):
        verify(RunFolder(Path(result.run_folder)))


def test_a_copied_run_folder_goes_on_as_a_search_of_its_own(result, trace):
    def ids_after_a_search_in(name):
        again = run_search(jobfile.load("job.yaml"), Path(name), cluster=cpu(trace), followers=())
        assert again.resumed_trials == len(result.trials)
        return [one.search_id for one in Journal(RunFolder(Path(name))).of(Began)]

    original = ids_after_a_search_in("run")
    shutil.copytree("run", "copy")
    assert original != ids_after_a_search_in("copy") == ids_after_a_search_in("copy")
    shutil.move("run", "moved")
    assert ids_after_a_search_in("moved") == original


def test_verify_leaves_a_users_folder_of_its_name(result, trace, tmp_path):
    folder = RunFolder(tmp_path / "jobs/sft/run")
    assert verify(folder, cluster=cpu(trace)).ok and verify(folder, cluster=cpu(trace)).ok
    (mine := folder.path / "verify/check.py").write_text("mine")
    with pytest.raises(BadInput, match=r"Move your `check\.py`"):
        verify(folder, cluster=cpu(trace))
    assert mine.read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "cause"), [(["WORKERS=2", "echo"], "sets WORKERS=8"), (["{trial_dir}"], "scratch")]
)
def test_a_command_that_would_not_run_as_searched_is_refused(result, autotune_run, words, cause):
    subprocess.run(["git", "apply", "run/best.patch"], check=True)
    with pytest.raises(BadInput, match=cause):
        autotune_run("run", *words, "{accumulate}", "{other}")


@pytest.mark.parametrize(
    ("written", "meant"), [("~/a", "/h/a"), ("${HOME}/a", "/h/a"), ("$UNSET/a", "YOUR_OUTPUT_DIR")]
)
def test_the_real_output_folder_is_expanded(tmp_path, monkeypatch, written, meant):
    monkeypatch.setenv("HOME", "/h")
    (tmp_path / "job.yaml").write_text(f"command: t {{trial_dir}}\noutput_dir: {written}")
    assert jobfile.load(tmp_path / "job.yaml").real_command == f"t {meant}"


def test_a_run_folder_that_moved_alone_takes_no_strangers_job_file(result, tmp_path):
    (tmp_path / "job.yaml").write_text(JOB)
    assert RunFolder(shutil.move("run", tmp_path / "tuned")).result().job_file == result.job_file
    (tmp_path / "jobs/sft/job.yaml").unlink()
    with pytest.raises(BadInput, match="--job-file"):
        verify(RunFolder(tmp_path / "tuned"))


def test_an_export_says_which_values_only_the_command_can_carry(result, capsys):
    export("run", out=Path("-"))
    printed = capsys.readouterr()
    assert "your command must use accumulate=1, other=2" in printed.err
    assert "the job's environment must have WORKERS=8" in printed.err
    assert "AUTOTUNE_PARAMETER_batch=8" in printed.out


@pytest.mark.parametrize("form", FORMATS)
def test_an_export_replaces_only_an_earlier_export(result, tmp_path, form):
    (link := tmp_path / "link").symlink_to(out := tmp_path / "out")
    for earlier in FORMATS:
        export("run", earlier, link)
    export("run", form, link)
    for text in (out.read_text() + "NCCL_DEBUG=INFO\n", JOB, "# Notes", "PYTORCH_ALLOC_CONF="):
        out.write_text(text)
        with pytest.raises(BadInput, match="left as it is"):
            export("run", form, link)
        assert link.is_symlink() and out.read_text() == text


def test_an_edit_of_the_settings_file_starts_the_search_afresh(result, trace, tmp_path):
    job = tmp_path / "jobs/sft"
    (job / "sft.yaml").write_text(f"{SETTINGS}seed: 1\n")
    again = run_search(jobfile.load("job.yaml"), job / "run", cluster=cpu(trace), followers=())
    assert again.resumed_trials == 0


@pytest.mark.parametrize("value", ["auto", "${size}", "null"])
def test_a_value_that_the_program_works_out_may_be_todays(result, trace, value):
    Path("sft.yaml").write_text(f"batch: {value}\n")
    found = run_search(jobfile.load("job.yaml"), Path("run"), cluster=cpu(trace), followers=())
    assert "+batch: 8" in found.apply.patch_text


def test_a_file_without_todays_value_is_refused_and_the_result_stays(result, trace, tmp_path):
    job = tmp_path / "jobs/sft"
    (job / "sft.yaml").write_text(SETTINGS.replace("2", "4"))
    with pytest.raises(BadInput, match=r"in sft\.yaml is not the first value of its parameter"):
        run_search(jobfile.load("job.yaml"), job / "run", cluster=cpu(trace), followers=())
    assert RunFolder(job / "run").result().best == result.best


def test_verify_fails_on_a_slower_job_unless_the_machine_is_another(result, trace, tmp_path):
    folder = RunFolder(tmp_path / "jobs/sft/run")
    assert "checked as if patched" in verify(folder, cluster=cpu(trace)).unchecked
    subprocess.run(["git", "apply", "run/best.patch"], check=True)
    found = verify(folder, cluster=cpu(trace, slowdown=1.04))
    assert (found.ok, found.unchecked) == (True, None)
    found = verify(folder, cluster=cpu(trace, slowdown=4))
    assert found.regressions == ["A step took 100 ms, and now takes 400 ms."]
    found = verify(folder, cluster=cpu(trace, slowdown=4, processor="1 core"))
    assert found.ok and "Cannot compare speed: the search ran on 2 cores" in found.unchecked
    (tmp_path / "jobs/sft/sft.yaml").write_text(SETTINGS.replace("2", "4"))
    found = verify(folder, cluster=cpu(trace))
    assert not found.ok and "do not hold today's values either" in found.regressions[0]


@pytest.mark.parametrize(
    ("busy", "loader", "said"),
    [
        (0.4, 0.0, "For 60% of a step the GPU waits for the CPU"),
        (0.7, 0.2, "30% of a step is spent waiting for the data loader"),
        (0.98, 0.2, "The GPU computes for 98% of a step"),
    ],
)
def test_the_result_says_what_the_gpu_waits_for(search, trace, busy, loader, said):
    def change(spec, result):
        result.gpu_busy_share, result.ranks[0].loader_seconds_per_step = busy, [loader] * spec.steps

    details = search(Simulated(trace, change), "space: {pool: }\n").verdict.details
    assert any(line.startswith(said) for line in details)


def test_verify_fails_on_an_unseeded_job_that_has_doubled(search, trace, tmp_path):
    def doubled(_spec, result):
        result.ranks[0].peak_reserved_bytes *= 2
        result.ranks[0].peak_requested_bytes *= 2

    result = search(Simulated(trace), "space: {pool: }\n")
    folder = RunFolder(tmp_path / "run")
    folder.write("result.json", result.model_dump() | {"seeded": False})
    assert "rose" in verify(folder, cluster=Simulated(trace, doubled)).regressions[0]


def searched_again(trace, job):
    Path("job.yaml").write_text(job)
    return run_search(jobfile.load("job.yaml"), Path("run"), cluster=cpu(trace), followers=())


def test_a_private_settings_file_and_its_patch_stay_private(result, trace):
    Path("sft.yaml").chmod(0o600)
    Path("shared.yaml").write_text("other: 8\n")
    Path("shared.yaml").chmod(0o664)
    job = JOB.replace("files: {", 'files: {shared.yaml: {other: "{other}"}, ')
    line = searched_again(trace, job).apply.commands[0]
    Path("shared.yaml").chmod(0o660)
    subprocess.run(["bash", "-c", f"umask 022; {line}"], check=True)
    assert "batch: 8" in Path("sft.yaml").read_text()
    modes = [Path(one).stat().st_mode for one in ("sft.yaml", "run/best.patch", "shared.yaml")]
    assert [mode & 0o777 for mode in modes] == [0o600, 0o600, 0o660]


def test_the_patch_of_a_read_only_file_can_be_written(result, trace):
    Path("sft.yaml").chmod(0o400)
    searched_again(trace, JOB)
    assert Path("run/best.patch").stat().st_mode & 0o777 == 0o600


def test_a_value_that_shares_a_variable_with_a_secret_is_not_lost(result, trace, autotune_run):
    job = JOB.replace("echo {accumulate}", "echo $ARGS").replace(" MODE: a-long-value", " @")
    found = searched_again(trace, job.replace("@", 'ARGS: "{accumulate} --token=hunter2"'))
    (line,) = found.apply.commands
    assert subprocess.check_output(["bash", "-c", line]).startswith(b"1 --token=hunter2")
    with pytest.raises(BadInput, match="also changes accumulate=1"):
        autotune_run("run", "echo", "{other}")


def test_a_value_that_has_moved_into_a_file_must_be_there(result, autotune_run):
    subprocess.run(["git", "apply", "run/best.patch"], check=True)
    Path("more.yaml").write_text("other: 8\n")
    moved = JOB.replace(" {other};", ";").replace(
        "files: {", 'files: {more.yaml: {other: "{other}"}, '
    )
    Path("job.yaml").write_text(moved)
    with pytest.raises(BadInput, match=r"more\.yaml must have other=2"):
        autotune_run("run")
