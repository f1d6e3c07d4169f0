"""A search that a team follows on its MLflow server, which dies meanwhile and comes back."""

import json
import os
import subprocess
import sys
from collections import Counter
from importlib import metadata

import pytest
from mlflow_server import MlflowServer, client_of
from processes import wait_until
from stand_in_gpu import Simulated, fail, write_trace

from autotune import jobfile
from autotune.outputs import terminal
from autotune.outputs.mlflow.fetch import fetch_run
from autotune.outputs.mlflow.server import session
from autotune.runtime.activate.hook import ALLOCATOR_VARIABLES
from autotune.search.loop import run_search

JOB = """
name: speech
experiment: team
command: python train.py
trace: trace.csv
space: {vmm: {page_size: [2MiB, 16MiB, 64MiB]}}
"""
TRACEBACK = "Traceback (most recent call last):\nRuntimeError: no such kernel\n"


def title(run):
    """A run's name goes on with what it tried."""
    return run.info.run_name.split()[0]


def states(client):
    found = client.get_experiment_by_name("team")
    runs = client.search_runs([found.experiment_id]) if found else []
    return {title(run): run.info.status for run in runs}


class Story:
    """What happens during each run of the job. `seen` has what the server showed then."""

    def __init__(self, server, client, folder):
        self.server, self.client, self.folder = server, client, folder
        self.names, self.seen = [], {}

    def __call__(self, spec, result):
        self.names.append(spec.name)
        if len(self.names) == 1:
            self.server.wait()
            self.watch(spec.name)
        elif len(self.names) == 2:
            self.server.kill()
            (self.folder / "plots").mkdir()
            (self.folder / "plots/private.png").write_text("The user's own.")
            (self.folder / "trials" / spec.name / "log.txt").write_text(TRACEBACK)
            fail(result, "crashed", "It ended with RuntimeError: no such kernel.")
        elif len(self.names) == 4:  # So the third started and ended with no server at all.
            self.server.start()
            self.server.wait()
            self.watch(spec.name)

    def watch(self, name):
        wait_until(lambda: name in states(self.client))
        self.seen[len(self.names)] = states(self.client)


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    (folder / "job.yaml").write_text(JOB)
    with (
        pytest.MonkeyPatch.context() as patch,
        MlflowServer(tmp_path_factory.mktemp("server")) as server,
        client_of(server.uri) as client,
    ):
        for name in ALLOCATOR_VARIABLES:
            patch.delenv(name, raising=False)
        patch.setenv("LOGNAME", "ann")
        story = Story(server, client, folder / "run")
        _, *rows = write_trace(trace := folder / "trace.csv").read_text().splitlines()
        facts = ["m,,,,,device=Stand-in", f"m,,,,,torch={metadata.version('torch')}"]
        trace.write_text("\n".join(["op,id,bytes,stream,step_us,note", *facts, *rows]))
        gpu = Simulated(trace, story)
        job = jobfile.load(folder / "job.yaml")
        story.result = run_search(job, story.folder, None, server.uri, cluster=gpu)
        story.runs = client.search_runs([story.result.mlflow.experiment_id])
        yield story


def run_named(team, name):
    (run,) = (run for run in team.runs if title(run) == name)
    return run


def test_runs_are_visible_while_the_search_is_under_way(team):
    assert team.seen[1] == {"speech": "RUNNING", team.names[0]: "RUNNING"}


def test_the_server_catches_up_during_the_search_and_nothing_is_lost_or_doubled(team):
    caught_up = [team.seen[4][name] for name in ("speech", *team.names[:4])]
    assert caught_up == ["RUNNING", "FINISHED", "FAILED", "FINISHED", "RUNNING"]
    names = Counter(run.info.run_name for run in team.runs)
    assert set(names.values()) == {1}
    assert set(map(title, team.runs)) > {"speech", "default", "expandable", *team.names}
    assert {run.info.status for run in team.runs} == {"FINISHED", "FAILED"}
    assert not [warning for warning in team.result.warnings if "MLflow" in warning]
    for trial in team.result.trials[:3:2]:
        run_id = run_named(team, trial.name).info.run_id
        for key in ("step_time_ms", "reserved_gib", "loss"):
            steps = [
                point.step for point in team.client.get_metric_history(run_id, f"by_step/{key}")
            ]
            assert sorted(steps) == list(range(1, trial.steps + 1))


def test_a_run_keeps_its_own_times_although_it_was_sent_late(team):
    third, fourth = (run_named(team, name).info for name in team.names[2:4])
    assert third.start_time <= third.end_time <= fourth.start_time < fourth.end_time


def test_a_trial_shows_its_own_speed_or_none(team):
    trials = team.result.trials
    shown = [run_named(team, one.name).data.metrics.get("step_seconds") for one in trials]
    assert shown == [one.step_seconds for one in trials]
    assert None in shown and any(shown) and team.result.best.step_seconds not in shown


def test_a_row_says_what_it_is_and_the_saved_view_shows_few_columns(team):
    winner, *others = team.runs
    knobs = team.result.best.config.split(",")[1:]
    assert winner.info.run_name.split() == ["winner:", "vmm", *knobs]
    in_turn = next(run for run in others if "in_turn" in run.data.tags)
    assert "expandable" in in_turn.info.run_name
    assert "spill" not in winner.data.params  # The space does not search it.
    tags = team.client.get_experiment(team.result.mlflow.experiment_id).tags
    view = json.loads(json.loads(tags["mlflow.sharedViewState.autotune"])["state"])
    has = {f"{kind}.`{key}`" for kind in ("metrics", "tags") for key in getattr(winner.data, kind)}
    assert set(view["selectedColumns"]) - has == {"metrics.`samples_per_second`"}


def test_the_printed_link_names_the_report_and_mlflow_has_the_very_result(team, tmp_path, capsys):
    terminal.show(team.result)
    run_id = team.result.mlflow.run_id
    assert f"/runs/{run_id}/artifacts/report.html?" in capsys.readouterr().out
    fetched = fetch_run(run_id, team.server.uri, tmp_path) / "result.json"
    assert fetched.read_text() == (team.folder / "result.json").read_text()


def test_every_child_has_a_value_on_each_axis_that_mlflow_plots(team):
    children = [run.data.params for run in team.runs if run.info.run_name != "speech"]
    assert {"in turn", "vmm", "default", "expandable"} == {one["allocator"] for one in children}
    axes = {"allocator_page_mib", "backend", "page_size_mib", "expandable"}
    assert all(one.keys() > axes for one in children)


def test_a_failed_run_has_its_reason_and_its_log(team, tmp_path):
    run = run_named(team, team.names[1])
    assert "no such kernel" in run.data.tags["reason"]
    with session(team.server.uri):
        team.client.download_artifacts(run.info.run_id, "log.txt", str(tmp_path))
    assert (tmp_path / "log.txt").read_text() == TRACEBACK


def test_the_search_has_its_export_report_and_plots(team):
    with session(team.server.uri):
        files = {file.path for file in team.client.list_artifacts(team.result.mlflow.run_id)}
    plots = {"memory-over-time.png", "pareto-front.png", "parallel-coordinates.png"}
    assert files > {"best.env", "result.json", "report.html", *plots}
    assert "private.png" not in files


def test_a_second_user_needs_only_the_jobs_name_or_a_run_id(team, tmp_path):
    env = os.environ | {"LOGNAME": "bob", "MLFLOW_TRACKING_URI": team.server.uri}

    def autotune(*words):
        command = [sys.executable, "-m", "autotune", *map(str, words)]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    exported = autotune("export", "--job", "speech", "--gpu", "Stand-in")
    assert exported.stdout == (team.folder / "best.env").read_text()
    assert "the measured result of" in exported.stderr
    assert "by ann" in exported.stderr
    started = autotune("run", "--job", "speech", "--", "printenv", "AUTOTUNE_ALLOC_CONF")
    assert started.stdout.strip() == team.result.best.config
    assert "This result is for Stand-in" in started.stderr
    checked = autotune("verify", run_named(team, "default").info.run_id)
    assert team.result.best.config in checked.stdout and "is not the winner" in checked.stderr
