"""What a measured search makes of runs that fail."""

import math

import pytest
from stand_in_gpu import Simulated, configs_of, fail

from autotune.configs import DEFAULT, EXPANDABLE
from autotune.errors import JobBroken


def when(part, *failure, times=math.inf):
    failed = []

    def change(spec, result):
        if any(part in config for config in configs_of(spec)) and len(failed) < times:
            failed.append(fail(result, *failure))

    return change


def runs_of(gpu, part):
    return [spec for spec in gpu.specs if any(part in config for config in configs_of(spec))]


def test_one_crash_is_tried_again(search, trace):
    result = search(Simulated(trace, when("vmm", "crashed", "ConnectionResetError", times=1)))
    assert (result.verdict.kind, len(result.trials)) == ("bundled", 6)


def test_a_setting_that_keeps_crashing_is_found_out_in_separate_runs(search, trace):
    result = search(Simulated(trace, when("vmm", "crashed", "Segmentation fault.")))
    assert result.best.config.startswith(EXPANDABLE)
    (failed,) = (c for c in result.candidates() if c.outcome == "failed")
    assert ("vmm" in failed.config, failed.reason) == (True, "Segmentation fault.")


def test_running_out_of_memory_in_turn_counts_against_no_setting(search, trace):
    result = search(Simulated(trace, lambda spec, r: spec.turns and fail(r, "oom", "", "run")))
    assert result.verdict.kind == "bundled"
    assert [bool(trial.in_turn) for trial in result.trials].count(True) == 1


def test_a_neighbour_is_named_and_the_run_repeated(search, trace):
    named = "Process 4242 held 70 GiB of the card."
    gpu = Simulated(trace, when("", "neighbour", named, times=1))
    result = search(gpu)
    assert [spec.config for spec in gpu.specs if spec.mode == "record"] == [DEFAULT, DEFAULT]
    assert result.baselines.default.outcome == "baseline"
    assert any(named in warning for warning in result.warnings)
    with pytest.raises(JobBroken, match=f"not free.*{named}"):
        search(Simulated(trace, when("", "neighbour", named)), fresh=True)


def test_a_failure_in_the_final_run_is_not_exported(search, trace):
    def late_nan(spec, result):
        if "vmm" in spec.config and spec.exported_script:
            result.ranks[0].losses[-1] = math.nan

    result = search(Simulated(trace, late_nan))
    assert "vmm" not in result.best.config
    assert (result.trials[-1].purpose, result.trials[-1].config) == ("final", result.best.config)


def test_a_job_that_does_not_fit_under_the_default_is_recorded_frugally(search, trace):
    gpu = Simulated(trace, lambda spec, result: spec.config == DEFAULT and fail(result, "oom"))
    result = search(gpu)
    assert [spec.config for spec in gpu.specs if spec.mode == "record"] == [DEFAULT, EXPANDABLE]
    assert sum(DEFAULT in configs_of(spec) for spec in gpu.specs) == 1
    assert (result.baselines.default.outcome, result.verdict.kind) == ("oom", "bundled")
    assert "The job does not fit under torch's default (measured)." in result.verdict.details


def test_a_setting_that_failed_in_recording_is_never_exported(search, trace):
    def fails(spec, result):
        fail(result, "oom" if spec.config == DEFAULT else "crashed")

    assert search(Simulated(trace, fails), "space: {native: }\n").best is None


def test_when_every_recording_runs_out_no_limit_is_promised(search, trace):
    result = search(Simulated(trace, when("", "oom")), "memory_limit: 1GiB\n")
    assert (result.verdict.kind, result.smallest_limit_bytes) == ("nothing_fits", None)
    assert "needs at least" in result.verdict.headline


def test_what_no_bundled_backend_can_do_costs_one_run(search, trace):
    reason = "cannot build the autotune adapter: no c++"
    gpu = Simulated(trace, when("vmm", "unsupported", reason, "bundled"))
    result = search(gpu, "space: {vmm: , pool: , async: }\n")
    assert len(runs_of(gpu, "vmm") + runs_of(gpu, "pool") + runs_of(gpu, ":async")) == 1
    assert result.best.config == EXPANDABLE
    assert any(reason in line for line in result.verdict.details)


def test_without_virtual_memory_torchs_plain_allocator_is_still_searched(search, trace):
    def refuse(spec, result):
        for part in ("vmm", "expandable"):
            when(part, "unsupported", "no virtual memory here")(spec, result)

    gpu = Simulated(trace, refuse)
    space = "space:\n  vmm:\n  native: [{expandable_segments: on, large_segment_size_mb: 12},\n"
    result = search(gpu, space + "    {roundup_power2_divisions: [2, 4, 8]}]\n")
    assert len(runs_of(gpu, "vmm")) == len(runs_of(gpu, "expandable")) == 2  # In turn, and alone.
    assert result.verdict.kind == "torch"
    assert "roundup_power2_divisions" in result.best.config


@pytest.mark.parametrize("kind", ["overridden", "write_denied", "lost"])
def test_a_fault_of_the_job_or_the_machine_ends_the_search_until_it_is_repaired(
    search, trace, kind
):
    gpu = Simulated(trace, when("", kind, "The cause."))
    with pytest.raises(JobBroken, match="The cause"):
        search(gpu)
    assert len(gpu.specs) == 1
    assert len(search(Simulated(trace)).trials) == 5
