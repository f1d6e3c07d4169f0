"""Searches from a trace alone."""

import re
import shutil
import subprocess
from pathlib import Path

import made_traces
import pytest
from stand_in_gpu import MIB, Simulated, state, write_trace

from autotune import api, configs, replay, traces
from autotune.configs import DEFAULT, EXPANDABLE, Config
from autotune.errors import BadInput, JobBroken
from autotune.outputs import answers
from autotune.outputs.mlflow import choose_uri
from autotune.search.store.folder import RunFolder
from autotune.search.verifying import verify

GIB = 1024 * MIB
FORMATS = Path(__file__).parents[1] / "data/formats"
LSTM = Path(__file__).parents[2] / "jobs/lstm/trace.csv.xz"


def test_every_figure_is_predicted_and_matches_a_replay(search, trace):
    result = search(text="space: {vmm: {page_size: [2MiB, 16MiB]}, async: , cudaMallocAsync: }")
    replayed = replay.replay(traces.load(trace), configs.parse(result.best.config))
    assert result.best.peak_reserved_bytes == replayed.peak_reserved_bytes
    assert result.best.predicted_slowdown <= 0.01
    assert {result.evidence, *(c.evidence for c in result.candidates())} == {"predicted"}
    assert (result.steps_seen, result.resumed_trials, result.trials) == (16, 0, [])
    assert "`async`, `cudaMallocAsync`, which can only be compared" in " ".join(result.warnings)
    assert result.apply.fallback == EXPANDABLE


def test_a_tighter_slowdown_resumes_and_lists_what_fits_but_is_slow(search):
    loose, tight = search(text="max_slowdown: 100%\n"), search(text="max_slowdown: 0.01%\n")
    assert tight.resumed_trials == tight.configs_screened
    assert tight.best.peak_reserved_bytes > loose.best.peak_reserved_bytes
    assert [c.config for c in tight.finalists if c.outcome == "slow"] == [loose.best.config]


def test_a_leak_is_among_the_warnings(search, trace):
    write_trace(trace, leak_mib=50)
    assert any(line.startswith("Live memory grows by 50.0 MiB") for line in search().warnings)


def test_a_result_names_no_gpu_torch_or_command_that_nobody_stated(search, tmp_path):
    job = made_traces.Job(device="cuda:0")
    job.touch(GIB)
    job.load(tmp_path).path.replace(tmp_path / "trace.csv")
    result = search()
    assert (result.device_name, result.torch_version) == (None, None)
    assert result.apply.commands[0].endswith("&& YOUR COMMAND")


@pytest.mark.parametrize("limit", ["", "memory_limit: 8GiB\n"])
def test_a_cache_that_only_an_unlimited_card_allows_is_said(search, tmp_path, limit):
    job = made_traces.Job()
    for step in range(20):
        job.touch(GIB + step * 32 * MIB)
        job.step()
    job.load(tmp_path).path.replace(tmp_path / "trace.csv")
    said = " ".join(search(text=limit).warnings)
    assert ("one of torch's settings grew to 25.94 GiB" in said) == (not limit)


def test_each_knob_counts_what_its_values_spill(search, trace):
    result = search(text="memory_limit: 1GiB\nspill: 8GiB\n")
    (pages,) = (effect for effect in result.knobs if effect.knob == "page_size")
    held = [one.held_bytes for one in pages.alone if one.peak_reserved_bytes]
    assert min(held) >= traces.load(trace).peak_requested_bytes > GIB


def test_keep_what_you_have(search, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_ALLOC_CONF", search().best.config)
    assert search().verdict.kind == "keep"


@pytest.mark.parametrize("goal", ["memory", "speed"])
def test_replay_claims_no_win_over_a_setting_that_it_cannot_replay(search, goal):
    text = f"goal: {goal}\nenv: {{PYTORCH_CUDA_ALLOC_CONF: 'backend:cudaMallocAsync'}}\n"
    result = search(text=text)
    assert (result.verdict.kind, result.next_command) == ("cannot_tell", None)
    assert result.verdict.headline.startswith("Keep `backend:cudaMallocAsync` for now")


@pytest.mark.parametrize("written", ["expandable_segments:true", "Expandable_Segments:True"])
def test_a_spelling_that_torch_refuses_is_not_kept(search, monkeypatch, written):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", written)
    result = search(text="space: {native: }\n")
    assert result.verdict.kind == "one_liner"
    assert f"Torch refuses the spelling `{written}`" in result.warnings[0]
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:native, expandable_segments:True")
    assert search(text="space: {native: }\n").verdict.kind == "keep"


def test_without_a_compiler_only_torchs_settings_are_tuned(search, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path))
    result = search()
    assert all(entry.config.startswith("backend:native") for entry in result.screened)
    assert "No C++ compiler" in result.warnings[0]
    (tmp_path / "adapter-built-ahead.so").touch()
    assert search().verdict.kind == "bundled"


def test_figures_are_for_the_card_that_the_trace_names(search, trace):
    card_bytes = traces.load(trace).peak_requested_bytes + 2 * GIB
    assert search().baselines.default.peak_reserved_bytes > card_bytes
    state(trace, card_bytes=card_bytes)
    assert max(entry.peak_reserved_bytes for entry in search().screened) <= card_bytes


def test_a_request_that_no_allocator_can_serve_means_that_nothing_fits(search, trace):
    live_bytes = traces.load(trace).peak_requested_bytes
    facts = {"live_at_failure_bytes": live_bytes, "failed_request_bytes": 3 * GIB}
    state(trace, card_bytes=live_bytes + 2 * GIB, **facts)
    result = search()
    assert (result.verdict.kind, result.apply) == ("nothing_fits", None)
    assert result.needs_at_least_bytes == live_bytes + 3 * GIB


def test_the_setting_that_a_snapshot_died_under_is_never_the_answer(search, trace):
    live_bytes = traces.load(trace).peak_requested_bytes
    facts = {"live_at_failure_bytes": live_bytes, "failed_request_bytes": GIB}
    state(trace, card_bytes=live_bytes + 2 * GIB, **facts)
    result = search(text="space: {native: }\n")
    assert (result.baselines.default.outcome, result.best.config) == ("oom", EXPANDABLE)
    assert result.best.peak_reserved_bytes >= live_bytes + GIB
    assert re.fullmatch("Try the one-liner.* up to the crash.*", result.verdict.headline)


def test_the_failed_request_must_find_room_among_the_holes(search, trace):
    """Every other block is freed, and each of the usual pages still holds a part of one."""
    job = made_traces.Job(
        card_bytes=GIB, live_at_failure_bytes=400 * MIB, failed_request_bytes=500 * MIB
    )
    for block in [job.allocate(5 * MIB) for _ in range(160)][::2]:
        job.free(block)
    shutil.copy(job.load(trace.parent).path, trace)
    result = search()
    assert (result.baselines.expandable.outcome, result.verdict.kind) == ("oom", "bundled")
    assert result.best.peak_reserved_bytes >= 900 * MIB
    assert not any(one.fits for one in api.diagnose(trace).predictions)


def test_a_failed_request_of_a_wrong_size_fits_nowhere(search, trace):
    state(trace, failed_request_bytes=10**17, live_at_failure_bytes=GIB)
    assert search().verdict.kind == "nothing_fits"


def test_a_watchers_snapshot_serves_as_the_trace(search, trace):
    trace.write_bytes((FORMATS / "watch-1/rank-0.pickle").read_bytes())
    failed = search()
    assert failed.needs_at_least_bytes == traces.load(trace).needed_at_failure_bytes
    needed = re.search(r"`(spill: .*?)`", failed.verdict.headline)[1]
    assert search(text=f"{needed}\n").best.peak_spilled_bytes


def test_says_whether_it_saw_an_evaluation_and_a_save(search, trace):
    plain = trace.read_text()
    state(trace, evaluations="", saves="")
    assert "no evaluation and no save, so the whole job may" in search().verdict.details[-1]
    trace.write_text(plain)
    state(trace, evaluations="5", saves="5")
    assert "an evaluation and a save. Apart from" in search().verdict.details[-1]


def test_a_winner_that_shares_behind_a_wait_says_what_it_assumes(search):
    result = search(text="space: {vmm: {share_behind_wait: true}}\n")
    assert any(line.startswith("`share_behind_wait` assumes") for line in result.verdict.details)


@pytest.mark.parametrize(("fraction", "limit_gib"), [(0.8, 7), (0.35, 16)])
def test_of_a_fraction_and_a_limit_the_lower_holds(search, trace, monkeypatch, fraction, limit_gib):
    state(trace, card_bytes=20 * GIB)
    alone = search(text="memory_limit: 7GiB\n")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"per_process_memory_fraction:{fraction}")
    both = search(text=f"memory_limit: {limit_gib}GiB\n")
    assert alone.baselines.default.peak_reserved_bytes > 0.8 * 7 * GIB
    assert [(e.config, e.peak_reserved_bytes, e.oom) for e in both.screened] == [
        (e.config, e.peak_reserved_bytes, e.oom) for e in alone.screened
    ]


def test_the_share_that_is_left_for_others_stays_and_other_cards_allow_for_it(search, trace):
    state(trace, card_bytes=20 * GIB)
    result = search(text="env: {AUTOTUNE_ALLOC_CONF: 'backend:vmm,page_size:256MiB,reserve:0.6'}\n")
    assert configs.fraction_in(result.apply.variables) == 0.4
    least_bytes = answers.other_cards(result)[0].needed_bytes
    assert least_bytes == pytest.approx(result.best.peak_reserved_bytes / 0.4)


def test_verify_holds_the_export_to_a_fraction_that_the_job_has_gained(search, trace, tmp_path):
    state(trace, card_bytes=20 * GIB)
    search()
    with (tmp_path / "job.yaml").open("a") as file:
        file.write("env: {PYTORCH_ALLOC_CONF: 'per_process_memory_fraction:0.1'}\n")
    assert "runs out of memory" in verify(RunFolder(tmp_path / "run")).regressions[0]


def test_a_small_budget_never_says_that_the_one_liner_is_enough(search, trace):
    trace.write_bytes(LSTM.read_bytes())
    for replays in (2, 10):
        verdict = search(text=f"space: default\nbudget: {{replays: {replays}}}\n").verdict
        assert verdict.kind == "bundled" or "budget cut the search short" in verdict.headline


def test_the_next_line_can_be_pasted(search, trace, tmp_path, monkeypatch):
    monkeypatch.setenv("MAX_TOKENS", "4096")
    text = 'command: cat <(echo 4096) && echo gpt2-medium "$MODEL" {trial_dir}\ntrace: trace.csv\n'
    result = search(text=text + "env: {MODEL: gpt2-medium}\noutput_dir: out\n")
    for line in result.apply.commands:
        printed = subprocess.check_output(["bash", "-c", line], text=True)
        assert printed == "4096\ngpt2-medium gpt2-medium out\n"


def test_a_long_value_of_env_is_neither_shown_nor_stored(search, tmp_path):
    text = "command: printenv MINE\ntrace: trace.csv\nenv: {MINE: correct-horse}\n"
    apply = search(text=text).apply
    assert "correct-horse" not in (tmp_path / "run/result.json").read_text()
    (line,) = apply.commands
    assert subprocess.check_output(["bash", "-c", line]) == b"correct-horse\n"


def test_the_jobs_own_path_does_not_replace_the_allocators(search):
    apply = search(
        text="command: printenv PYTHONPATH\ntrace: trace.csv\nenv: {PYTHONPATH: .}\n"
    ).apply
    (line,) = apply.commands
    assert subprocess.check_output(["bash", "-c", line]).endswith(b"/bootstrap:.\n")


def test_a_rehearsal_without_a_trace_says_whether_it_passed(search, trace):
    text = "command: python train.py\ngpus: 0\n"
    with pytest.raises(JobBroken, match=r"No step was seen.*mark_step"):
        search(Simulated(trace, lambda _, result: result.ranks[0].step_seconds.clear()), text)
    gpu = Simulated(trace)
    with pytest.raises(BadInput, match="rehearsal passed, with 40 steps"):
        search(gpu, text)
    assert [spec.config for spec in gpu.specs] == [DEFAULT]


def test_a_trace_of_one_rank_among_several_is_called_that(search, trace):
    trace.write_text("op,id,bytes,stream,step_us,note\nm,,,,,local_ranks=4\na,0,4096,0,,\n")
    assert any("one rank among 4" in warning for warning in search().warnings)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (
            ">\n  python t.py\n    --key=hunter2",
            "starts with `--key`, which would not reach the job",
        ),
        ('python t.py --name "run #2"', "no whole shell line"),
        ("export AUTOTUNE_ALLOC_CONF=a:1; python t.py", "sets AUTOTUNE_ALLOC_CONF, which would"),
        ("bash go.sh", "sets PYTORCH_CUDA_ALLOC_CONF, which would"),
    ],
)
def test_a_command_that_would_not_run_as_it_is_meant_is_refused(search, tmp_path, command, cause):
    (tmp_path / "go.sh").write_text(
        "# AUTOTUNE_ALLOC_CONF=a\nPYTORCH_CUDA_ALLOC_CONF=a:1 python t.py"
    )
    with pytest.raises(BadInput, match=cause):
        search(text=f"trace: trace.csv\ncommand: {command}\n")


def test_the_present_spill_stays(search):
    text = "env: {AUTOTUNE_ALLOC_CONF: 'backend:vmm,page_size:512MiB,spill:1GiB'}"
    result = search(text=f"{text}\ntrace: trace.csv\ncommand: t\n")
    assert "spill:1GiB" in result.best.config and "512MiB" not in result.best.config


@pytest.mark.parametrize(("present", "stated"), [(8, 0), (8, 32), (0, 4)])
def test_the_job_files_spill_replaces_the_present_one(search, present, stated):
    text = f"env: {{AUTOTUNE_ALLOC_CONF: 'backend:vmm,spill:{present}GiB,recompute:on_demand'}}"
    result = search(text=f"{text}\nspill: {stated}GiB\ntrace: trace.csv\ncommand: t\n")
    best = Config(result.best.config)
    assert (result.verdict.kind, best.on_demand, best.spill_bytes) == (
        "bundled",
        True,
        stated << 30,
    )


@pytest.mark.parametrize("page", [2, 512])
def test_replay_alone_does_not_give_up_recomputing_on_demand(search, trace, page):
    trace.write_text(trace.read_text().replace("s,,,,400000", "s,,,,400"))
    text = f"env: {{AUTOTUNE_ALLOC_CONF: 'backend:vmm,page_size:{page}MiB,recompute:on_demand'}}"
    result = search(text=f"{text}\ntrace: trace.csv\ncommand: t\n")
    assert result.verdict.kind == "keep" and "on_demand" in result.best.config
    assert any("It takes more where there is room" in one for one in result.warnings)


@pytest.mark.parametrize("address", ["bob:hunter2@127.0.0.1:5000", "localhost:5000"])
def test_an_mlflow_address_needs_its_scheme(tmp_path, address):
    with pytest.raises(BadInput, match="must start with its scheme"):
        choose_uri(address, tmp_path)


def test_the_next_line_reads_the_output_folders_variable_at_the_start(search, monkeypatch):
    monkeypatch.setenv("JOB", "1")
    text = "command: echo {trial_dir}\ntrace: trace.csv\noutput_dir: runs/$JOB\n"
    line = search(text=text).apply.commands[0]
    monkeypatch.setenv("JOB", "2")
    assert subprocess.check_output(["bash", "-c", line]) == b"runs/2\n"


def test_an_edited_export_outlives_the_next_search(search, tmp_path):
    for _ in range(2):
        search()
    export = tmp_path / "run/best.env"
    export.write_text((written := export.read_text()) + "# Mine\n")
    search()
    assert export.read_text() == written
    (kept,) = tmp_path.glob("run/earlier-*/*")
    assert kept.read_text().endswith("# Mine\n")


def test_verify_says_when_the_command_may_have_outgrown_its_trace(search, tmp_path):
    parameters = "parameters: {w: [1, 2]}\nsamples_per_step: 2\n"
    search(text="command: python train.py --batch 2 -w {w}\ntrace: trace.csv\n" + parameters)
    job, folder = tmp_path / "job.yaml", RunFolder(tmp_path / "run")
    assert "command has changed" not in verify(folder).unchecked
    job.write_text(job.read_text().replace("--batch 2", "--batch 64"))
    assert "command has changed" in verify(folder).unchecked


CAPPED = "expandable_segments:True,per_process_memory_fraction:0.5"


@pytest.mark.parametrize(
    ("script", "text"),
    [
        ("t.py", "os.environ.setdefault('NAME', 'VALUE')"),
        ("t.py", "os.environ['NAME'] = os.environ.get('NAME', 'VALUE')"),
        ("t.py", "# os.environ['NAME'] = ''\nos.environ['PYTORCH_ALLOC_CONF'] = \"VALUE\""),
        ("t.sh", '# NAME=1\nexport NAME="${NAME:-VALUE}"'),
        ("t.sh", "export PYTORCH_ALLOC_CONF='VALUE'  # Needed."),
    ],
)
def test_a_scripts_default_is_the_present_setting(search, tmp_path, script, text):
    text = text.replace("NAME", "PYTORCH_CUDA_ALLOC_CONF").replace("VALUE", CAPPED)
    (tmp_path / script).write_text(text)
    result = search(text=f"trace: trace.csv\ncommand: ./{script}\nspace: {{native: }}\n")
    assert result.verdict.kind == "keep"
    assert configs.fraction_in(result.apply.variables) == 0.5


@pytest.mark.parametrize(
    ("script", "text"),
    [
        ("t.py", "os.environ['NAME'] = 'a:1'\nprint(os.environ.get('NAME'))"),
        ("t.sh", "export NAME=max_split_size_mb:128\necho $NAME"),
        ("t.sh", "unset OTHER NAME"),
    ],
)
def test_a_script_that_would_override_the_result_is_refused(search, tmp_path, script, text):
    (tmp_path / script).write_text(text.replace("NAME", "PYTORCH_CUDA_ALLOC_CONF"))
    with pytest.raises(BadInput, match="sets PYTORCH_CUDA_ALLOC_CONF, which would override"):
        search(text=f"trace: trace.csv\ncommand: ./{script}\n")


@pytest.mark.parametrize(
    ("script", "text"),
    [
        ("t.py", "if os.name == 'nt':\n    os.environ['NAME'] = 'VALUE'"),
        ("t.py", "os.environ.update(NAME=own)"),
        ("t.sh", 'NAME="${NAME:-VALUE}"'),
        ("t.sh", 'if [ "$LOW" ]; then\n  export NAME=${NAME:-VALUE}\nfi'),
    ],
)
def test_a_use_that_may_not_take_effect_is_no_present_setting(search, tmp_path, script, text):
    text = text.replace("NAME", "PYTORCH_CUDA_ALLOC_CONF").replace("VALUE", CAPPED)
    (tmp_path / script).write_text(text)
    result = search(text=f"trace: trace.csv\ncommand: ./{script}\nspace: {{native: }}\n")
    assert (result.verdict.kind, result.baselines.current) == ("one_liner", None)
    assert any(f"{script} uses PYTORCH_CUDA_ALLOC_CONF" in one for one in result.warnings)
