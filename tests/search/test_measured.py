"""Whole measured searches, with a stand-in for the GPU."""

import math

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage
from stand_in_gpu import MIB, Local, Simulated, configs_of, write_trace
from trial_jobs import PYTHON

from autotune import traces
from autotune.configs import DEFAULT, EXPANDABLE, Config
from autotune.errors import BadInput, JobBroken
from autotune.jobfile.job import config_in
from autotune.model.candidate import Candidate
from autotune.model.result import Screened
from autotune.outputs import progress, terminal
from autotune.outputs.export import read_env_file
from autotune.search.evidence.plan import Plan
from autotune.search.evidence.tried_settings import Settings
from autotune.search.propose import turn_order
from autotune.search.todays_setting import TodaysSetting
from autotune.trials.local.runner import run_trial
from autotune.trials.protection.refusals import NETWORK_WARNING

WITH_PROBES = "space: {vmm: {page_size: [16MiB, 64MiB]}, async: , cudaMallocAsync: }\n"


def slower(part, factor):
    def change(spec, result):
        rank = result.ranks[0]
        pairs = zip(rank.step_seconds, configs_of(spec), strict=True)
        rank.step_seconds = [s * (factor if part in config else 1) for s, config in pairs]

    return change


def runs_of(gpu, part):
    return [spec for spec in gpu.specs if any(part in config for config in configs_of(spec))]


def gpu_study(tmp_path):
    storage = JournalStorage(JournalFileBackend(str(tmp_path / "run/study.log")))
    return optuna.load_study(study_name="confirm", storage=storage)


def test_records_times_in_turn_and_runs_once_more_from_the_export(search, trace, tmp_path, capsys):
    gpu = Simulated(trace)
    result = search(gpu, "samples_per_step: 8\n")
    best = result.best
    assert (result.evidence, result.verdict.kind, result.unproven) == ("measured", "bundled", False)
    assert 0.99 < best.time_ratio.low < best.time_ratio.high < 1.01
    assert best.samples_per_second == pytest.approx(8 / 0.4, rel=0.03)
    assert [t.purpose for t in result.trials] == ["record", *["confirm"] * 3, "final"]
    assert {spec.turns[0].config for spec in gpu.specs[1:4]} == {DEFAULT, EXPANDABLE, best.config}
    assert gpu.specs[-1].exported_script == (tmp_path / "run/best.sh").read_text()
    assert result.steps_seen == gpu.specs[-1].steps == 60
    variables = read_env_file(tmp_path / "run/best.env")
    assert variables["AUTOTUNE_ALLOC_CONF"] == best.config
    assert variables["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    assert all((tmp_path / "run" / p).exists() for p in (*result.traces, result.trials[-1].log))
    fastest = min(baseline.step_seconds for baseline in result.baselines.all())
    assert best.step_seconds / fastest == pytest.approx(best.time_ratio.estimate)
    terminal.show(result)
    step_time = f"{best.step_seconds * 1000:.4g} ms"
    assert step_time in result.verdict.headline
    assert capsys.readouterr().out.count(step_time) >= 2
    assert any("highest measured peak" in line for line in result.verdict.details)


def test_a_peak_that_replay_missed_is_reported_as_measured_beside_the_prediction(search, trace):
    def needs_more(spec, result):
        if "vmm" in spec.config and not spec.turns:
            rank = result.ranks[0]
            rank.reserved_bytes_per_step = [(5020 + step) * MIB for step in range(spec.steps)]
            rank.peak_reserved_bytes = rank.reserved_bytes_per_step[-1]

    result = search(Simulated(trace, needs_more), "space: {vmm: {page_size: 16MiB}}\n")
    (ours,) = (one for one in result.finalists if "vmm" in one.config)
    assert (ours.evidence, ours.peak_reserved_bytes) == ("measured", 5059 * MIB)
    assert ours.highest_reserved_bytes == 5079 * MIB  # Its final run has 60 steps, not 40.
    assert ours.predicted_reserved_bytes == 5008 * MIB


@pytest.mark.parametrize(("max_steps", "lengths"), [(40, {40}), (300, {40, 60, 300})])
def test_no_run_exceeds_max_steps(search, trace, max_steps, lengths):
    gpu = Simulated(trace)
    assert search(gpu, f"max_steps: {max_steps}\n").verdict.kind == "bundled"
    assert {spec.steps for spec in gpu.specs} == lengths
    assert all(len(configs_of(spec)) == spec.steps for spec in gpu.specs)


def test_turns_are_laid_out_within_a_job_that_ends_by_itself(search, trace):
    def ends(_, result):
        del result.ranks[0].step_seconds[38:]

    gpu = Simulated(trace, ends)
    assert search(gpu, "max_steps: 400\n").verdict.kind == "bundled"
    assert {spec.steps for spec in gpu.specs if spec.turns} == {38}


def test_progress_says_what_a_run_is_for_how_far_it_is_and_where_its_log_is(
    search, trace, monkeypatch
):
    monkeypatch.setattr(progress, "_EVERY_SECONDS", 0)
    said = []
    search(Simulated(trace), said=said)
    start = next(line for line in said if line.startswith("Run 2 of at most 15. Timing `backend"))
    assert "torch's default and expandable segments in turn" in start
    assert start.endswith("run/trials/02-confirm-in-turn/log.txt")
    assert said[said.index(start) + 1] == "  Run 2: step 4 of 60, about 28 s left."


def test_optuna_proposes_the_rule_repeats_and_the_storage_is_live(search, trace, tmp_path):
    running = []

    def look(spec, _):
        if spec.mode == "timed":
            states = [trial.state.name for trial in gpu_study(tmp_path).trials]
            running.append((states.count("RUNNING"), states.count("COMPLETE")))

    result = search(Simulated(trace, look), WITH_PROBES)
    assert running[:3] == [(1, 0), (1, 3), (1, 4)]
    study = gpu_study(tmp_path)
    assert [direction.name for direction in study.directions] == ["MINIMIZE", "MAXIMIZE"]
    proposed = [t for t in study.trials if t.user_attrs["proposed_by"] == "sampler"]
    assert {t.params["backend"] for t in proposed} == {"vmm", "async", "cudaMallocAsync"}
    assert study.trials[-1].values == [
        result.best.peak_reserved_bytes,
        1 / result.best.step_seconds,
    ]
    search(Simulated(trace), WITH_PROBES)
    assert len(gpu_study(tmp_path).trials) == len(study.trials)


def test_a_backend_that_cannot_be_replayed_runs_only_if_it_could_save_enough(search, trace):
    gpu = Simulated(trace)
    search(gpu, "space: default\nbudget: {replays: 40}\n")
    assert not runs_of(gpu, "sync")
    gpu = Simulated(trace, slower("vmm", 2))
    search(gpu, "space: default\nbudget: {replays: 40}\n", fresh=True)
    assert len(runs_of(gpu, "sync")) == 2


def test_a_slow_finalist_corrects_the_prediction_for_the_next(search, trace):
    smallest = search(Simulated(trace)).best.config
    result = search(Simulated(trace, slower(smallest, 1.03)), fresh=True)
    assert [c.config for c in result.finalists if c.outcome == "slow"] == [smallest]
    assert (result.verdict.kind, len(result.trials)) == ("bundled", 7)


def test_a_small_setting_at_half_speed_fits_but_is_slow(search, trace):
    result = search(Simulated(trace, slower("vmm", 2)))
    assert result.best.config.startswith(EXPANDABLE)
    assert any(line.startswith("Fits, but slow: `backend:vmm") for line in result.verdict.details)


def test_undecided_exports_the_one_liner_as_unproven_and_a_larger_budget_goes_on(search, trace):
    def change(spec, result):
        slower("expandable", 0.98)(spec, result)
        slower("vmm", 0.98)(spec, result)

    text = "space: {vmm: {page_size: 16MiB}}\nbudget: {trials: %d}\n"
    result = search(Simulated(trace, change, noise=0.15), text % 5)
    assert (result.verdict.kind, result.best.config) == ("cannot_tell", EXPANDABLE)
    assert result.unproven
    assert "unproven" in result.verdict.headline
    (smaller,) = (c for c in result.finalists if c.outcome == "undecided")
    assert smaller.runs_to_settle > 10
    assert any(smaller.config in line and "more run" in line for line in result.verdict.details)
    gpu = Simulated(trace, change, noise=0.15)
    assert len(search(gpu, text % 30).trials) == 5 + len(gpu.specs) > 5


def test_the_one_liner_wins_unless_a_bundled_backend_gains_enough(search, trace):
    gpu = Simulated(trace)
    result = search(gpu, "min_gain: 30%\nspace: {vmm: {page_size: [16MiB, 64MiB]}}\n")
    assert (result.verdict.kind, result.best.config) == ("one_liner", EXPANDABLE)
    assert "AUTOTUNE_ALLOC_CONF" not in result.apply.variables
    assert not runs_of(gpu, "vmm")
    assert len(gpu.specs) == 4


def test_the_users_own_setting_is_a_baseline(search, trace, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:128")
    result = search(Simulated(trace))
    assert result.baselines.current.config == "backend:native,max_split_size_mb:128"
    assert result.baselines.current.runs > 1
    assert result.verdict.kind == "bundled"


def test_a_rehearsal_shows_the_setting_that_the_script_chooses(search, tmp_path):
    own = "per_process_memory_fraction:0.5,max_split_size_mb:128"
    (tmp_path / "train.py").write_text(
        f"import os; os.environ.setdefault('PYTORCH_CUDA' + '_ALLOC_CONF', '{own}')\n"
        "import torch, autotune.runtime; autotune.runtime.mark_step()"
    )
    result = search(Local(), f"command: {PYTHON} train.py\ngpus: 0\ntrace: trace.csv\n")
    assert result.baselines.current.config == "backend:native,max_split_size_mb:128"
    assert "per_process_memory_fraction:0.5" in result.apply.variables["PYTORCH_ALLOC_CONF"]


def test_torchs_default_takes_the_place_of_a_shells_default(search, tmp_path):
    (tmp_path / "go.sh").write_text(
        'export PYTORCH_CUDA_ALLOC_CONF="${PYTORCH_CUDA_ALLOC_CONF:-max_split_size_mb:128}"\n'
        f"{PYTHON} -c 'import torch, autotune.runtime; autotune.runtime.mark_step()'"
    )
    result = search(Local(), "command: sh go.sh\ngpus: 0\ntrace: trace.csv\n")
    assert result.baselines.current.config == "backend:native,max_split_size_mb:128"
    todays = TodaysSetting(Config(result.baselines.current.config))
    variables = todays.environment(Config(DEFAULT))
    assert all(variables.values()) and config_in(variables, "") == Config(DEFAULT)


@pytest.mark.parametrize(("peak_gib", "takes_turns"), [(40, True), (78, False)])
def test_a_split_limit_that_fills_the_card_takes_no_turns(peak_gib, takes_turns):
    peaks = {f"{DEFAULT},max_split_size_mb:512": peak_gib << 30, EXPANDABLE: 30 << 30}
    screened = {
        Candidate(Config(text)): Screened(
            config=text, peak_requested_bytes=1, peak_reserved_bytes=size, predicted_slowdown=0
        )
        for text, size in peaks.items()
    }
    settings = Settings(Plan(tuple(screened), screened, card_bytes=80 << 30), [])
    assert (not turn_order.problem(settings, list(screened))) == takes_turns


class OnTheCpu(Simulated):
    """Asks a real process which setting it would be served by, and makes up the rest."""

    def run(self, batches, folder, on_progress=None):
        for result in super().run(batches, folder, on_progress):
            if (spec := self.specs[-1]).mode == "record":
                spec = spec.model_copy(update={"gpus": 0, "mode": "timed", "steps": 1})
                real = run_trial(spec, folder / "real")
                result = result if real.status == "ok" else real
            yield result


@pytest.mark.parametrize(
    ("line", "gives_way"),
    [
        ("environ.setdefault('PYTORCH_CUDA_ALLOC_CONF', own)", True),
        ("environ['PYTORCH_ALLOC_CONF'] = own", True),
        ("environ['PYTORCH_CUDA_ALLOC_CONF'] = own", False),
    ],
)
def test_a_setting_that_the_script_chooses_is_the_present_one(
    search, trace, tmp_path, line, gives_way
):
    (tmp_path / "train.py").write_text(
        f"from os import environ; own = 'max_split_size_mb:128'; {line}\n"
        "import torch, autotune.runtime; autotune.runtime.mark_step()"
    )
    gpu, text = OnTheCpu(trace), f"command: {PYTHON} train.py\n"
    if not gives_way:
        with pytest.raises(JobBroken, match="overridden by the job"):
            search(gpu, text)
        assert len(gpu.specs) == 2
        return
    said = []
    for result in (search(gpu, text, said=said), search(gpu, text)):  # The second goes on.
        assert [line for line in said if line.startswith("Run ")][-1].startswith(
            f"Run {len(result.trials)} of"
        )
        assert result.baselines.current.config == "backend:native,max_split_size_mb:128"
        assert {trial.status for trial in result.trials} == {"ok"}


def test_options_that_are_not_searched_stay_in_every_run_and_the_export(search, trace, monkeypatch):
    kept = ["per_process_memory_fraction:0.8", "graph_capture_record_stream_reuse:True"]
    kept.append("pinned_use_cuda_host_register:True")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", ",".join(["expandable_segments:True", *kept]))
    gpu = Simulated(trace)
    result = search(gpu)
    assert (result.verdict.kind, len(gpu.specs)) == ("bundled", 5)
    assert "has expandable segments today" in result.verdict.details[0]
    settings = [s.exported_script or s.allocator_env["PYTORCH_ALLOC_CONF"] for s in gpu.specs]
    settings += [turn.config for s in gpu.specs for turn in s.turns if "vmm" not in turn.config]
    settings.append(result.apply.variables["PYTORCH_CUDA_ALLOC_CONF"])
    assert all(",".join(kept) in setting for setting in settings)


def test_a_memory_limit_that_forces_flushes_gives_separate_runs_under_it(search, trace):
    limit = traces.load(trace).peak_requested_bytes + 100 * MIB
    gpu = Simulated(trace)
    result = search(gpu, f"memory_limit: {limit}\n")
    assert {spec.memory_limit_bytes for spec in gpu.specs if spec.mode == "timed"} == {limit}
    assert result.baselines.default.outcome == "oom"
    assert result.best.peak_reserved_bytes <= limit


def test_no_run_is_spent_on_a_limit_below_the_live_memory(search, trace, tmp_path):
    gpu = Simulated(trace)
    result = search(gpu, f"memory_limit: 1GiB\n{WITH_PROBES}")
    assert (result.best, len(gpu.specs)) == (None, 1)
    assert not (tmp_path / "run/best.env").exists()
    assert search(gpu, f"memory_limit: {result.smallest_limit_bytes}\n{WITH_PROBES}").best


def test_a_job_that_captures_graphs_gets_separate_runs_in_parallel(search, trace):
    def captures(_, result):
        result.ranks[0].turns_problem = "It captures CUDA graphs."

    gpu = Simulated(trace, captures, slots=2)  # Its second GPU is a fifth slower.
    result = search(gpu)
    assert not any(spec.turns for spec in gpu.specs)
    assert [len(batch) for batch in gpu.batches[1]] == [3, 3]
    assert result.verdict.kind == "bundled"
    assert result.best.time_ratio.high < 1.02


def test_runs_in_turn_go_to_several_gpus_at_once(search, trace):
    gpu = Simulated(trace, slots=4)
    assert search(gpu).best.time_ratio.high < 1.01
    assert [len(batches) for batches in gpu.batches] == [1, 3, 1]


def test_an_unseeded_job_is_compared_by_efficiency_and_warned_of_in_five_runs(search, trace):
    def other_data(spec, result):
        rank, demand = result.ranks[0], 1 + int(spec.name[:2]) / 10
        rank.requested_bytes_per_step = [int(n * demand) for n in rank.requested_bytes_per_step]
        rank.peak_requested_bytes = int(rank.peak_requested_bytes * demand)
        rank.peak_reserved_bytes = int(rank.peak_reserved_bytes * demand)

    result = search(Simulated(trace, other_data), "budget: {trials: 5}\n")
    assert (result.seeded, result.verdict.kind) == (False, "bundled")
    assert any("`seed: 0`" in warning for warning in result.warnings)


def test_a_job_that_sizes_itself_gets_no_claim_of_speed(search, trace):
    def shrinks(spec, result):
        rank, share = result.ranks[0], 0.9 if "vmm" in spec.config else 0.7
        rank.ooms = 3
        rank.requested_bytes_per_step = [int(n * share) for n in rank.requested_bytes_per_step]
        rank.step_seconds = [seconds * share for seconds in rank.step_seconds]

    result = search(Simulated(trace, shrinks))
    assert (result.sizes_itself, result.best.config) == (True, DEFAULT)
    assert "sizes itself" in result.verdict.headline
    assert not any(c.step_seconds or c.time_ratio for c in result.candidates())
    assert not any(
        "measured peak" in line or "less than" in line for line in result.verdict.details
    )


def test_an_option_that_the_jobs_torch_lacks_is_refused_after_recording(search, tmp_path):
    old = tmp_path / "old.csv"
    old.write_text("op,id,bytes,stream,step_us,note\nm,,,,,torch=2.8.0\na,1,4096,0,,\n")
    with pytest.raises(BadInput, match=r"job.yaml, line 5.*needs torch 2\.11"):
        search(Simulated(old))


def test_host_options_win_only_by_being_faster(search, trace):
    assert search(Simulated(trace), "space: pinned\n").best.config == EXPANDABLE
    best = search(Simulated(trace, slower("background", 0.9)), "space: pinned\n", fresh=True).best
    assert best.config == f"{EXPANDABLE},pinned_use_background_threads:True"


def test_growth_is_inspected_and_what_was_not_seen_is_reported(search, tmp_path):
    def rising(spec, result):
        rank = result.ranks[0]
        rank.reserved_bytes_per_step[-1] *= 2
        if rank.inspection:
            rank.inspection.unseen = "Compiled code was not seen."

    gpu = Simulated(write_trace(tmp_path / "leak.csv", steps=40, leak_mib=64), rising)
    warnings = search(gpu, "network: true\n").warnings
    assert [spec.mode for spec in gpu.specs].index("inspect") == 1
    assert any("still rising" in warning for warning in warnings)
    assert {NETWORK_WARNING, "Compiled code was not seen."} <= set(warnings)


@pytest.mark.parametrize("trials", [1, 4, 5])
def test_the_budget_counts_every_run(search, trace, trials):
    gpu = Simulated(trace)
    result = search(gpu, f"budget: {{trials: {trials}}}\n")
    assert len(gpu.specs) <= trials
    assert result.evidence == result.best.evidence == ("measured" if trials > 4 else "predicted")


def test_a_smaller_setting_that_the_budget_left_untimed_is_named(search, trace):
    smallest = search(Simulated(trace)).best.config
    gpu = Simulated(trace, slower(smallest, 1.03))
    result = search(gpu, "budget: {trials: 5}\n", fresh=True)
    (waiting,) = (c for c in result.finalists if c.outcome == "undecided")
    assert (result.verdict.kind, waiting.runs, waiting.runs_to_settle) == ("cannot_tell", 0, 3)
    assert search(gpu, "budget: {trials: 9}\n").verdict.kind == "bundled"


def test_a_cluster_s_workers_give_the_prices(search, trace):
    usual = search(Simulated(trace), address="cluster").screened
    gpu = Simulated(trace)
    gpu.prices = {"map_page": 1e5}
    dear = search(gpu, address="cluster", fresh=True).screened
    assert max(e.predicted_slowdown for e in dear) > 10 * max(e.predicted_slowdown for e in usual)
    assert search(Simulated(trace), address="cluster").screened == dear


def wrong_under_vmm(factor):
    def change(spec, result):
        pairs = zip(result.ranks[0].losses, configs_of(spec), strict=True)
        result.ranks[0].losses = [loss * (factor if "vmm" in c else 1) for loss, c in pairs]

    return change


@pytest.mark.parametrize("factor", [math.nan, 1.01])
def test_a_wrong_loss_is_rejected(search, trace, factor):
    result = search(Simulated(trace, wrong_under_vmm(factor)))
    assert [c.outcome for c in result.finalists if "vmm" in c.config] == ["wrong_loss"]
    assert "vmm" not in result.best.config
    assert search(Simulated(trace)).best == result.best  # NaN survives storage.


def test_a_loss_that_varies_by_itself_costs_one_more_run(search, trace):
    def varies(spec, result):
        factor = 1 + int(spec.name[:2]) / 100
        result.ranks[0].losses = [loss * factor for loss in result.ranks[0].losses]

    result = search(Simulated(trace, varies))
    assert (result.verdict.kind, len(result.trials)) == ("bundled", 6)


def test_says_so_when_no_loss_was_seen(search, trace):
    result = search(Simulated(trace, lambda _, result: result.ranks[0].losses.clear()))
    assert any("No loss was seen" in warning for warning in result.warnings)


def test_the_goal_speed_keeps_todays_setting_unless_another_is_shown_to_be_faster(search, trace):
    result = search(Simulated(trace), "goal: speed\n")
    assert (result.verdict.kind, result.best.config) == ("keep", DEFAULT)
    assert any("`goal: memory` may take `backend:vmm" in line for line in result.verdict.details)
    faster = search(Simulated(trace, slower("vmm", 0.9)), "goal: speed\n", fresh=True)
    assert faster.verdict.kind == "bundled"
