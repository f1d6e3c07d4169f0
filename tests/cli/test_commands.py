import json
import os
import shlex
import shutil
import signal

import psutil
import pytest
import yaml
from mlflow_server import answers
from processes import is_running, wait_until
from server_ports import server_port
from stand_in_gpu import write_trace

from autotune import api, jobfile
from autotune.outputs.export import read_env_file


def test_init_writes_a_job_that_loads_and_overwrites_nothing(shell):
    words = ["torchrun", "--nproc-per-node=2", "t.py", "--note", "a: b # it's", "--output_dir"]
    assert "--output_dir now goes to" in shell.run("init", "--", *words, "my runs")
    job = jobfile.load(shell.folder / "job.yaml")
    assert (shlex.split(job.command), job.gpus) == ([*words, "{trial_dir}"], 2)
    assert "exists already" in shell.run("init", "--", "python", "other.py", code=2)
    shell.run("init", "--out", "jobs/a.yaml", "python t.py | tee log")
    assert jobfile.load(shell.folder / "jobs/a.yaml").command == "cd .. && python t.py | tee log"


def test_export_from_a_folder_and_from_an_mlflow_run(searched):
    variables = read_env_file(searched.out / "best.env")
    configmap = searched.run("export", searched.out, "--format", "configmap")
    assert yaml.safe_load(configmap)["data"] == variables
    run_id = json.loads((searched.out / "result.json").read_text())["mlflow"]["run_id"]
    searched.run("export", run_id, "--format", "deepspeed", "--out", ".deepspeed_env")
    assert read_env_file(searched.folder / ".deepspeed_env") == variables
    assert "Did you mean `shell`" in searched.run(
        "export", searched.out, "--format", "shel", code=2
    )


def test_verify_fails_on_a_regression(searched, shell):
    assert "No regression" in searched.run("verify", searched.out)
    shutil.copy(searched.folder / "demo.yaml", shell.folder)
    write_trace(shell.folder / "trace.csv", leak_mib=50)
    assert "rose" in shell.run("verify", searched.out, "--job", "demo.yaml", code=4)


def test_ui_serves_a_moved_folder_on_loopback_and_ends_on_a_signal(searched, tmp_path):
    port, moved = server_port(), shutil.copytree(searched.out.parent, tmp_path / "moved") / "demo"
    text = (moved / "result.json").read_text()
    (moved / "result.json").write_text(text.replace("autotune-runs/mlflow.db", "gone/mlflow.db"))
    with searched.start("ui", moved, "--port", port) as process:
        try:
            assert f"http://127.0.0.1:{port}/#/experiments/1/runs" in process.stdout.readline()
            assert answers(f"http://127.0.0.1:{port}")
            root = psutil.Process(process.pid)
            family = [root, *root.children(recursive=True)]
            sockets = [found for member in family for found in member.net_connections()]
            assert {s.laddr for s in sockets if s.status == "LISTEN"} == {("127.0.0.1", port)}
            assert "Try another --port" in searched.run("ui", "--port", port, code=2)
        finally:
            os.kill(process.pid, signal.SIGTERM)
    wait_until(lambda: not any(is_running(member.pid) for member in family))


def test_python_gets_what_the_commands_print(shell):
    printed = json.loads(shell.run("replay", "trace.csv", "--config", "backend:vmm", "--json"))
    replayed = api.replay(shell.folder / "trace.csv", "backend:vmm")
    assert replayed.peak_reserved_bytes == printed["peak_reserved_bytes"]
    assert api.replay(shell.folder / "trace.csv", "backend:vmm", "1 GiB").oom
    findings = api.diagnose(shell.folder / "trace.csv").findings
    assert "fragmentation" in [finding.kind for finding in findings]


@pytest.mark.parametrize("words", [["--help"], ["replay", "trace.csv", "--config", "backend:vmm"]])
def test_light_commands_import_nothing_heavy(shell, words):
    shell.env["PYTHONPROFILEIMPORTTIME"] = "1"
    lines = shell.start(*words).communicate()[1].splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "optuna", "mlflow"}
