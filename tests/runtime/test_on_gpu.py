"""What only a GPU shows. Each test is one or two small torch processes."""

import lzma
import subprocess
import sys

import pytest
from trial_jobs import ranks_of, run_script

from autotune import configs, traces
from autotune.model.runs import Turn
from autotune.replay import replay
from autotune.trials.protection import methods

pytestmark = pytest.mark.gpu

MIB = 1 << 20
ASYNC = "backend:cudaMallocAsync"

VARYING = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(512, 4096), torch.nn.Linear(4096, 512)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for step in range(8):
    batch = torch.randn(1000 + 1700 * (step % 3) + step, 512, device="cuda")
    loss = model(batch).square().mean()
    loss.backward()
    if step == 2:
        torch.cuda.empty_cache()
    print("plain", torch.cuda.memory_stats()["requested_bytes.all.peak"], loss.item())
    optimizer.step()
    optimizer.zero_grad()
"""

MARKED = """
import torch
from autotune.runtime import mark_step
def block(mib):
    return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
"""


def test_a_recording_replays_to_its_peak_and_matches_a_timed_run_under_vmm(tmp_path):
    [recorded] = ranks_of(run_script(tmp_path, VARYING, gpus=1, steps=6, mode="record"))
    path = tmp_path / "trial" / "trace-0.csv.xz"
    trace, text = traces.load(path), lzma.decompress(path.read_bytes()).decode()
    assert (trace.steps, trace.peak_requested_bytes) == (6, recorded.peak_requested_bytes)
    assert text.count("\ne,") == 1
    assert "train.py:7" in text
    predicted = replay(trace, configs.parse(configs.DEFAULT)).peak_reserved_bytes
    assert predicted == pytest.approx(recorded.peak_reserved_bytes, rel=0.001)

    result = run_script(tmp_path, VARYING, gpus=1, steps=6, config="backend:vmm", name="vmm")
    [timed] = ranks_of(result)
    predicted = replay(trace, configs.parse("backend:vmm")).peak_reserved_bytes
    assert predicted == pytest.approx(timed.peak_reserved_bytes, rel=0.001)
    assert timed.served_by == "backend:vmm"
    assert timed.requested_bytes_per_step[1:] == recorded.requested_bytes_per_step[1:] != []
    assert len(timed.allocator_seconds_per_step) == len(timed.step_seconds) == 6
    printed = [line.split() for line in result.log_tail.splitlines() if line.startswith("plain")]
    assert timed.losses == pytest.approx([float(words[2]) for words in printed])
    assert timed.peak_reserved_bytes < timed.peak_card_used_bytes <= timed.card_bytes


def test_the_peak_survives_resets_and_pending_frees_are_recorded(tmp_path):
    script = """
block(300)
torch.cuda.empty_cache()
side = torch.cuda.Stream()
while True:
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    shared, own = block(10), block(2)
    shared.record_stream(side)
    del shared, own
    torch.cuda.synchronize()
    mark_step()
"""
    result = run_script(tmp_path, MARKED + script, gpus=1, mode="record", config=configs.EXPANDABLE)
    [rank] = ranks_of(result)
    assert rank.peak_requested_bytes == 300 * MIB <= rank.peak_reserved_bytes
    assert rank.served_by == configs.EXPANDABLE
    rows = (
        lzma.decompress((tmp_path / "trial" / "trace-0.csv.xz").read_bytes()).decode().split("\n")
    )
    assert "".join(row[:1] for row in rows[1:]).lstrip("m") == "afe" + "aadfs" + "faadfs" * 2


def test_a_setting_that_the_script_overwrites_is_read_back(tmp_path):
    first_line = "import os; os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'max_split_size_mb:64'\n"
    result = run_script(tmp_path, first_line + MARKED + "block(1); mark_step()", gpus=1, steps=1)
    assert result.status == "overridden", result
    assert "max_split_size_mb:64" in result.ranks[0].served_by


@pytest.mark.parametrize("config", [configs.DEFAULT, ASYNC, "backend:vmm"])
def test_a_job_that_outgrows_its_limit_is_out_of_memory_and_still_reports(tmp_path, config):
    script = "kept = []\nfor _ in range(5):\n    kept.append(block(100))\n    mark_step()"
    mode = "record" if config == configs.DEFAULT else "timed"
    limits = {"steps": 5, "memory_limit_bytes": 260 * MIB}
    result = run_script(tmp_path, MARKED + script, gpus=1, config=config, mode=mode, **limits)
    assert result.status == "oom", result
    [rank] = result.ranks
    assert (rank.served_by, len(rank.step_seconds)) == (config, 2)
    assert rank.peak_reserved_bytes >= 200 * MIB
    if mode == "record":
        assert traces.load(tmp_path / "trial" / "trace-0.csv.xz").peak_requested_bytes == 300 * MIB


def test_inspection_tells_a_leak_from_a_cycle_and_counts_pageable_copies(tmp_path):
    script = """
import gc
gc.disable()
leaked, pageable = [], torch.ones(16 << 20, dtype=torch.uint8)
pinned = pageable.pin_memory()
while True:
    leaked.append(block(2))
    cycle = [block(6)]
    cycle.append(cycle)
    del cycle
    pageable.cuda()[: 4 << 20].cpu()
    pinned.cuda()
    mark_step()
"""
    [rank] = ranks_of(run_script(tmp_path, MARKED + script, gpus=1, mode="inspect"))
    assert rank.inspection.live_bytes_per_step == [2 * MIB, 4 * MIB, 6 * MIB]
    assert rank.inspection.collected_bytes_per_step == [6 * MIB] * 3
    assert rank.inspection.pageable_upload_bytes_per_step == 16 * MIB
    assert rank.inspection.pageable_download_bytes_per_step == 4 * MIB


@pytest.mark.parametrize(("keep_caches", "method"), [(True, "overlay"), (False, "landlock")])
def test_each_turn_is_served_by_its_allocator(tmp_path, monkeypatch, keep_caches, method):
    """The driver tells them apart by the size of the mapping that holds a tensor's start."""
    script = """
import ctypes, time
driver, size, wait = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(), torch.cuda.synchronize
torch.cuda.synchronize = lambda *device: time.sleep(1) or wait(*device)  # Makes a switch slow.
weights = block(1).fill_(7)
torch.save(weights, "ckpt.pt")
while True:
    tensor = block(200).fill_(1)
    driver.cuMemGetAddressRange_v2(None, ctypes.byref(size), ctypes.c_uint64(tensor.data_ptr()))
    print(size.value >> 20, weights[0].item())
    del tensor
    mark_step()
"""
    if methods.works(method):
        monkeypatch.setattr(methods, "best_method", lambda: method)
    if is_protected := methods.best_method() != "none":
        (tmp_path / "ckpt.pt").write_text("precious")
    vmm = configs.parse("backend:vmm,page_size:8MiB").text
    mapping_mib = {configs.DEFAULT: 200, configs.EXPANDABLE: 20, vmm: 8}
    order = [configs.EXPANDABLE, vmm, configs.DEFAULT, configs.EXPANDABLE, vmm]
    fields = {"config": order[0], "turns": [Turn(config=config, steps=2) for config in order]}
    fields |= {"keep_caches": keep_caches, "writable": [], "gpus": 1, "steps": 10}
    result = run_script(tmp_path, MARKED + script, **fields)
    [rank] = ranks_of(result)
    assert rank.config_per_step == [config for config in order for _ in range(2)]
    assert result.log_tail.splitlines()[-10:] == [
        f"{mapping_mib[c]} 7" for c in rank.config_per_step
    ]
    assert rank.grew_per_step == [True, False] * 4 + [not keep_caches, False]
    assert sum(rank.step_seconds[1:]) < 4  # No step holds a switch.
    assert rank.turns_problem == ""
    assert not is_protected or (tmp_path / "ckpt.pt").read_text() == "precious"


def test_a_step_that_spills_is_reported(tmp_path):
    script = """
kept = block(200).fill_(1)
for size in (20, 200, 20, 20):
    print("sum", block(size).fill_(1)[:: 1 << 20].sum().item())
    mark_step()
"""
    config = "backend:vmm,page_size:8MiB,spill:1GiB"
    limits = {"gpus": 1, "steps": 4, "memory_limit_bytes": 300 * MIB}
    result = run_script(tmp_path, MARKED + script, config=config, **limits)
    [rank] = ranks_of(result)
    sums = [line for line in result.log_tail.splitlines() if line.startswith("sum")]
    assert sums == ["sum 20", "sum 200", "sum 20", "sum 20"]
    assert rank.peak_reserved_bytes <= 300 * MIB
    assert 96 * MIB <= rank.peak_spilled_bytes <= 200 * MIB
    assert rank.spilled_bytes_per_step == [0, *[rank.peak_spilled_bytes] * 3]


@pytest.mark.parametrize("config", [ASYNC, "backend:vmm"])
def test_a_graphs_memory_counts_under_every_backend_and_rules_out_turns(tmp_path, config):
    script = """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    block(1024).fill_(1)
while True:
    graph.replay()
    mark_step()
"""
    [rank] = ranks_of(run_script(tmp_path, MARKED + script, gpus=1, config=config))
    assert 1024 * MIB <= rank.peak_reserved_bytes < 1200 * MIB
    assert "CUDA graphs" in rank.turns_problem


def test_the_users_own_fraction_is_not_raised_to_the_limit(tmp_path):
    config = "backend:native,per_process_memory_fraction:0.001"
    limits = {"gpus": 1, "memory_limit_bytes": 4096 * MIB}
    result = run_script(tmp_path, MARKED + "block(1024); mark_step()", config=config, **limits)
    assert result.status == "oom", result


def test_a_neighbour_is_named(tmp_path):
    hold = """
kept = block(torch.cuda.mem_get_info()[1] // 10 >> 20)
print(flush=True)
input()
"""
    greedy = "block(torch.cuda.mem_get_info()[1] * 95 // 100 >> 20)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", MARKED + hold], **pipes) as neighbour:
        neighbour.stdout.readline()
        result = run_script(tmp_path, MARKED + greedy, gpus=1)
        neighbour.communicate(b"\n")
    assert (result.failure.kind, result.failure.scope) == ("neighbour", "run"), result


def test_a_learning_rate_on_the_gpu_is_read_in_each_step_and_ahead(tmp_path):
    script = """
import torch
weight = torch.ones(4, device="cuda", requires_grad=True)
optimizer = torch.optim.Adam([weight], torch.tensor(1.0, device="cuda"), capturable=True)
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)
while True:
    weight.sum().backward(), optimizer.step(), scheduler.step()
"""
    [rank] = ranks_of(run_script(tmp_path, script, gpus=1, steps=4))
    assert rank.learning_rates == [[1], [1], [0.5], [0.5]]
    assert rank.mean_rates_ahead[:2] == [0.5, 0.375]
    assert rank.gradients[0].sizes == [4 * (2 + 3 + 4)]


def test_an_average_and_a_loss_term_are_followed_without_memory_on_the_gpu(tmp_path_factory):
    script = """
import torch
model, rows = torch.nn.Linear(64, 64).cuda(), torch.ones(2, 64, device="cuda")
model.register_forward_hook(lambda _, __, output: (output, output.sum() * 0 + 3))
optimizer, average = torch.optim.SGD(model.parameters(), 0.01), model.weight.detach().clone()
while True:
    for _ in range(4):
        output, term = model(rows)
        (output.mean() + term / 2).backward()
        average.lerp_(model.weight.data, 0.01)
    optimizer.step(), optimizer.zero_grad()
"""
    surveyed, timed = (
        ranks_of(run_script(tmp_path_factory.mktemp(mode), script, gpus=1, steps=6, mode=mode))[0]
        for mode in ("survey", "timed")
    )
    assert surveyed.gradients[0].averages_each_pass and surveyed.passes_per_step == [4] * 6
    assert surveyed.gradients[0].average_periods == (1.25,)  # It moved in each of four updates.
    assert surveyed.loss_terms == {"1": [4 * 3 / 2] * 5}
    assert surveyed.peak_requested_bytes == timed.peak_requested_bytes


@pytest.mark.parametrize(
    ("dtype", "before_update", "is_clipped"),
    [
        ("float32", "scaler.unscale_(optimizer)", False),
        ("bfloat16", "[one.grad.div_(3) for one in weights]", False),
        ("bfloat16", "[one.grad.div_(one.grad.norm() * 99) for one in weights]", True),
    ],
    ids=["a loss scaler whose scale moves", "a rounded average", "clipping"],
)
def test_only_clipping_is_taken_for_it_in_16_bits(tmp_path, dtype, before_update, is_clipped):
    script = f"""
import torch
torch.manual_seed(0)
model = torch.nn.Linear(256, 256).to("cuda", torch.{dtype})
optimizer = torch.optim.AdamW(weights := list(model.parameters()))
scaler = torch.amp.GradScaler(growth_interval=1, enabled={dtype == "float32"})
while True:
    for _ in range(3):
        with torch.autocast("cuda", enabled=scaler.is_enabled()):
            loss = model(torch.randn(8, 256).to(model.weight)).float().square().mean() * 64
        scaler.scale(loss).backward()
    {before_update}
    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
"""
    [rank] = ranks_of(run_script(tmp_path, script, gpus=1, steps=8))
    assert all(rank.gradients[0].sizes) and rank.ignores_loss_scale != is_clipped


def test_a_codebook_that_moves_with_each_pass_is_seen(tmp_path):
    script = """
import torch
model = torch.nn.Linear(64, 64).cuda()
model.register_buffer("codes", torch.ones(16, 64, device="cuda"))
optimizer = torch.optim.SGD(model.parameters(), 0)
while True:
    for _ in range(3):
        model(model.codes.mul_(0.99).clone()).sum().backward()
    optimizer.step(), optimizer.zero_grad()
"""
    [rank] = ranks_of(run_script(tmp_path, script, gpus=1, steps=6, mode="survey"))
    assert rank.gradients[0].averages_each_pass


def test_a_contrastive_loss_shows_its_width_and_no_tensor_piles_up(tmp_path):
    script = """
import torch
model, rows = torch.nn.Linear(64, 64).cuda(), torch.ones(12, 64, device="cuda")
optimizer, labels = torch.optim.SGD(model.parameters(), 0), torch.arange(12, device="cuda")
while True:
    with torch.autocast("cuda"):
        loss = torch.nn.functional.cross_entropy(model(rows) @ model(rows).T, labels)
    loss.backward(), optimizer.step(), optimizer.zero_grad()
"""
    [rank] = ranks_of(run_script(tmp_path, script, gpus=1, steps=12))
    assert {one.width for one in rank.loss_widths if one.may_hold_pairs} == {12, 64}
    assert len(set(rank.live_bytes_per_step)) == 1
