"""Whole measured searches, with a stand-in for the GPU."""

import json
import math

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage
from stand_in_gpu import MIB, Simulated, write_trace

from autotune import traces
from autotune.cli import terminal
from autotune.configs import DEFAULT, EXPANDABLE
from autotune.errors import BadInput, JobBroken
from autotune.outputs.export import read_env_file


def when(part, status, reason=""):
    def change(spec, result):
        if part in spec.config:
            result.status, result.reason = status, reason

    return change


def runs_of(gpu, part):
    return [spec for spec in gpu.specs if part in spec.config]


def scale(result, field, factor):
    setattr(result.ranks[0], field, [value * factor for value in getattr(result.ranks[0], field)])


def test_records_confirms_and_runs_once_more_from_the_export(search, trace, tmp_path, capsys):
    gpu = Simulated(trace)
    result = search(gpu)
    assert (result.evidence, result.verdict.kind) == ("measured", "bundled")
    assert result.best.peak_reserved_bytes == result.best.predicted_reserved_bytes
    assert result.best.time_ratio.low < 1.01 < result.best.time_ratio.high + 0.01
    assert len(gpu.specs) == len(result.trials) <= 15
    assert (gpu.specs[0].mode, gpu.specs[0].config) == ("record", DEFAULT)
    (final,) = (spec for spec in gpu.specs if spec.exported_script)
    assert final.exported_script == (tmp_path / "run/best.sh").read_text()
    assert result.steps_seen == final.steps > 40
    assert len(runs_of(gpu, "cudaMallocAsync")) == len(runs_of(gpu, ":async")) == 1
    variables = read_env_file(tmp_path / "run/best.env")
    assert variables["AUTOTUNE_ALLOC_CONF"] == result.best.config
    assert variables["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    assert all((tmp_path / "run" / path).exists() for path in (*result.traces, final_log(result)))
    storage = JournalStorage(JournalFileBackend(str(tmp_path / "run/study.log")))
    confirm = optuna.load_study(study_name="confirm", storage=storage)
    assert len(confirm.trials) == sum(trial.purpose == "confirm" for trial in result.trials)
    terminal.show(result)
    assert "measured" in capsys.readouterr().out


def final_log(result):
    return next(trial.log for trial in result.trials if trial.purpose == "final")


def test_measured_allocator_time_drops_a_finalist_and_corrects_the_next(search, trace):
    smallest = search(Simulated(trace)).best

    def costlier(spec, result):
        if "vmm" in spec.config:
            scale(result, "allocator_seconds_per_step", 0.03 / smallest.predicted_slowdown)

    gpu = Simulated(trace, costlier)
    result = search(gpu, "min_gain: 0\n", fresh=True)
    assert [spec.config for spec in gpu.specs].count(smallest.config) == 1
    assert [c.config for c in result.finalists if c.outcome == "slow"] == [smallest.config]
    assert result.verdict.kind == "bundled"
    assert result.best.allocator_share <= 0.01


def test_a_small_configuration_at_half_speed_fits_but_is_slow(search, trace):
    gpu = Simulated(trace, lambda spec, r: "vmm" in spec.config and scale(r, "step_seconds", 2))
    result = search(gpu)
    assert result.best.config.startswith(EXPANDABLE)
    assert any(line.startswith("Fits, but slow: `backend:vmm") for line in result.verdict.details)


@pytest.mark.parametrize("factor", [math.nan, 1.01])
def test_a_wrong_loss_is_rejected(search, trace, factor):
    gpu = Simulated(trace, lambda spec, r: "vmm" in spec.config and scale(r, "losses", factor))
    result = search(gpu)
    assert [c.outcome for c in result.finalists if "vmm" in c.config] == ["wrong_loss"]
    assert "vmm" not in result.best.config
    assert search(Simulated(trace)).best == result.best  # NaN survives storage.


def test_says_so_when_no_loss_was_seen(search, trace):
    result = search(Simulated(trace, lambda _, result: result.ranks[0].losses.clear()))
    assert any("No loss was seen" in warning for warning in result.warnings)


def test_a_failure_in_the_final_run_is_not_exported(search, trace):
    def late_nan(spec, result):
        if "vmm" in spec.config and spec.exported_script:
            result.ranks[0].losses[-1] = math.nan

    result = search(Simulated(trace, late_nan))
    assert "vmm" not in result.best.config
    assert len(result.trials) <= 15


def test_noise_leaves_it_open_and_a_larger_budget_goes_on(search, trace):
    result = search(Simulated(trace, noise=0.1))
    assert (result.verdict.kind, result.best.config) == ("cannot_tell", DEFAULT)
    (smaller,) = (c for c in result.finalists if c.outcome == "undecided")
    assert smaller.runs_to_settle > 10
    assert any(smaller.config in line and "more runs" in line for line in result.verdict.details)
    gpu = Simulated(trace, noise=0.1)
    assert len(search(gpu, "budget: {trials: 20}\n").trials) == 15 + len(gpu.specs) == 20


def test_the_one_liner_wins_unless_a_bundled_backend_gains_enough(search, trace):
    gpu = Simulated(trace)
    result = search(gpu, "min_gain: 30%\nspace: {vmm: {page_size: [16MiB, 64MiB]}}\n")
    assert (result.verdict.kind, result.best.config) == ("one_liner", EXPANDABLE)
    assert "AUTOTUNE_ALLOC_CONF" not in result.apply.variables
    assert not runs_of(gpu, "vmm")


def test_the_users_own_setting_is_a_baseline(search, trace, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:128")
    result = search(Simulated(trace))
    assert result.baselines.current.config == "backend:native,max_split_size_mb:128"
    assert result.baselines.current.runs > 1
    assert result.verdict.kind == "bundled"


def test_a_job_that_does_not_fit_under_the_default_is_recorded_frugally(search, trace):
    def default_overflows(spec, result):
        result.status = "oom" if spec.config == DEFAULT else result.status

    gpu = Simulated(trace, default_overflows)
    result = search(gpu)
    assert [spec.config for spec in gpu.specs if spec.mode == "record"] == [DEFAULT, EXPANDABLE]
    assert [spec.config for spec in gpu.specs].count(DEFAULT) == 1
    assert (result.baselines.default.outcome, result.verdict.kind) == ("oom", "bundled")
    assert "The job does not fit under torch's default (measured)." in result.verdict.details


def test_a_setting_that_failed_in_recording_is_never_exported(search, trace):
    def fails(spec, result):
        result.status = "oom" if spec.config == DEFAULT else "crashed"

    assert search(Simulated(trace, fails), "space: {native: }\n").best is None


def test_a_memory_limit_holds_in_every_timed_run(search, trace):
    limit = traces.load(trace).peak_requested_bytes + 100 * MIB
    gpu = Simulated(trace)
    result = search(gpu, f"memory_limit: {limit}\n")
    assert {spec.memory_limit_bytes for spec in gpu.specs if spec.mode == "timed"} == {limit}
    assert result.baselines.default.outcome == "oom"
    assert result.best.peak_reserved_bytes <= limit


def test_no_run_is_spent_on_a_limit_below_the_live_memory(search, trace, tmp_path):
    gpu = Simulated(trace)
    result = search(gpu, "memory_limit: 1GiB\n")
    assert (result.best, len(gpu.specs)) == (None, 1)
    assert not (tmp_path / "run/best.env").exists()
    assert search(gpu, f"memory_limit: {result.smallest_limit_bytes}\n").best


@pytest.mark.parametrize(
    "reason",
    ["IPC is not supported by the autotune allocator", "cannot build the autotune adapter: no c++"],
)
def test_what_no_bundled_backend_can_do_costs_one_run(search, trace, reason):
    gpu = Simulated(trace, when("vmm", "unsupported", reason))
    result = search(gpu)
    assert len(runs_of(gpu, "vmm") + runs_of(gpu, ":async")) == 1
    assert result.best.config.startswith(EXPANDABLE)
    assert any(reason in line for line in result.verdict.details)


def test_without_virtual_memory_torchs_plain_allocator_is_still_searched(search, trace):
    def refuse(spec, result):
        when("vmm", "unsupported", "no virtual memory here")(spec, result)
        when("expandable", "unsupported", "no virtual memory here")(spec, result)

    gpu = Simulated(trace, refuse)
    space = "space:\n  vmm:\n  native: [{expandable_segments: on, large_segment_size_mb: 12},\n"
    result = search(gpu, space + "    {roundup_power2_divisions: [2, 4, 8]}]\n")
    assert len(runs_of(gpu, "vmm")) == len(runs_of(gpu, "expandable")) == 1
    assert result.verdict.kind == "torch"
    assert "roundup_power2_divisions" in result.best.config


def test_a_job_that_overrides_the_setting_stops_after_one_run(search, trace):
    gpu = Simulated(trace, when("", "overridden", "The setting was overridden by the job."))
    with pytest.raises(JobBroken, match="overridden by the job"):
        search(gpu)
    assert len(gpu.specs) == 1
    assert search(Simulated(trace)).best  # The failure is not remembered.


def test_an_unseeded_job_is_compared_by_efficiency(search, trace):
    def other_data(spec, result):
        rank = result.ranks[0]
        rank.request_hash = spec.name
        demand = 1.5 if "vmm" in spec.config and spec.name > "04" else 1
        rank.peak_requested_bytes = int(rank.peak_requested_bytes * demand)
        rank.peak_reserved_bytes = int(rank.peak_reserved_bytes * demand)
        rank.step_seconds = [0.3] * spec.steps

    result = search(Simulated(trace, other_data))
    assert (result.seeded, result.verdict.kind) == (False, "bundled")
    assert any("`seed: 0`" in warning for warning in result.warnings)


def test_an_option_that_the_jobs_torch_lacks_is_refused_after_recording(search, tmp_path):
    old = tmp_path / "old.csv"
    old.write_text("op,id,bytes,stream,step_us,note\nm,,,,,torch=2.8.0\na,1,4096,0,,\n")
    with pytest.raises(BadInput, match=r"job.yaml, line 7.*needs torch 2\.11"):
        search(Simulated(old))


def test_host_options_win_only_by_being_faster(search, trace):
    assert search(Simulated(trace), "space: pinned\n").best.config == EXPANDABLE
    gpu = Simulated(trace, lambda s, r: "background" in s.config and scale(r, "step_seconds", 0.9))
    best = search(gpu, "space: pinned\n", fresh=True).best
    assert best.config == f"{EXPANDABLE},pinned_use_background_threads:True"


def test_rounds_run_in_parallel_and_a_slower_gpu_misleads_nobody(search, trace):
    gpu = Simulated(trace, slots=2)  # Its second GPU is a fifth slower.
    result = search(gpu)
    assert any(len(batches) == 2 and len(batches[1]) == 3 for batches in gpu.batches)
    assert result.verdict.kind == "bundled"
    assert result.best.time_ratio.high < 1.02


def test_growth_is_inspected_and_a_rising_peak_is_reported(search, tmp_path):
    def rising(spec, result):
        result.ranks[0].reserved_bytes_per_step = [(step + 1) * MIB for step in range(spec.steps)]

    gpu = Simulated(write_trace(tmp_path / "leak.csv", steps=40, leak_mib=64), rising)
    result = search(gpu)
    assert [spec.mode for spec in gpu.specs].index("inspect") == 1
    assert any("still rising" in warning for warning in result.warnings)


@pytest.mark.parametrize("trials", [1, 4, 5, 8, 10])
def test_the_budget_counts_every_run(search, trace, trials):
    gpu = Simulated(trace)
    result = search(gpu, f"budget: {{trials: {trials}}}\n")
    assert len(gpu.specs) <= trials
    assert result.evidence == result.best.evidence == ("measured" if trials > 4 else "predicted")
    assert (result.verdict.kind == "bundled") == (trials != 5)


@pytest.mark.parametrize("killed_in", [3, 6, 10])
def test_a_killed_search_goes_on_without_running_anything_twice(search, trace, killed_in):
    def kill(spec, _):
        if spec.name.startswith(f"{killed_in:02d}"):
            raise KeyboardInterrupt

    first, second, third = Simulated(trace, kill), Simulated(trace), Simulated(trace)
    with pytest.raises(KeyboardInterrupt):
        search(first)
    result = search(second)
    finished = [spec.name for spec in first.specs[:-1]]
    assert [trial.name for trial in result.trials] == finished + [s.name for s in second.specs]
    assert result.resumed_trials == len(finished) + result.configs_screened
    assert result.verdict.kind == "bundled"
    assert search(third).best == result.best
    assert not third.specs


def test_runs_on_another_torch_are_never_mixed_in(search, trace, tmp_path):
    def upgraded(_, result):
        result.ranks[0].torch_version = "2.12.0"

    search(Simulated(trace), "budget: {trials: 5}\n")
    said = []
    result = search(Simulated(trace, upgraded), said=said)
    assert result.resumed_trials == 0
    assert any("2.12.0" in line and "afresh" in line for line in said)
    assert len(json.loads((tmp_path / "run/earlier-1/result.json").read_text())["trials"]) == 5
