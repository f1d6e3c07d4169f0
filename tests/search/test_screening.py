from pathlib import Path

import pytest
from made_traces import RECORDED

from autotune import traces
from autotune.configs import DEFAULT, EXPANDABLE, Config
from autotune.jobfile import space
from autotune.jobfile.document import Document
from autotune.model.result import Screened
from autotune.search import knobs, ranking
from autotune.search.folder import RunFolder
from autotune.search.replays import Replays, worst_rank
from autotune.search.screening import Screening


def load(text):
    return space.load(Document.parse(text, "space.yaml"), Path())


def screen(text, replays, budget):
    screening = Screening(load(text), replays.get, budget)
    screening.run([DEFAULT, EXPANDABLE], 0.01)
    return screening.screened


@pytest.fixture
def replays(trace, tmp_path):
    return Replays([traces.load(trace)], None, RunFolder(tmp_path))


def test_the_pick_is_within_a_fifth_of_a_percent_of_an_exhaustive_sweep(tmp_path):
    replays = Replays([traces.load(RECORDED / "lstm_varlen.csv.xz")], None, RunFolder(tmp_path))
    screened = screen("default", replays, 300)
    branches = [b for b in load("default").branches if Config(f"backend:{b.backend}").replayable]
    everything = replays.get([config for branch in branches for config in branch.first(10**6)])
    pick, best = (ranking.within(e, 0.01)[0] for e in (list(screened.values()), everything))
    assert len(screened) == 300 < len(everything)
    assert pick.peak_reserved_bytes <= best.peak_reserved_bytes * 1.002


def test_a_small_space_is_enumerated_and_what_cannot_be_replayed_is_not(replays):
    text = "vmm: {page_size: [2MiB, 4MiB], expandable: [on, off]}\npool:\ncudaMallocAsync:"
    assert len(screen(text, replays, 300)) == 2 + 4 + 1


@pytest.mark.parametrize("budget", [3, 9, 50])
def test_the_budget_is_met_exactly_and_the_choice_repeats(replays, budget):
    first, second = (list(screen("default", replays, budget)) for _ in range(2))
    assert first == second
    assert len(first) == budget


def test_combinations_that_do_not_go_together_are_skipped(replays):
    text = "native: {large_segment_size_mb: {min: 12, max: 200, step: 4},"
    screened = screen(text + " max_split_size_mb: {min: 20, max: 200, step: 10}}", replays, 60)
    options = [Config(config).options for config in list(screened)[2:]]
    assert len(screened) == 60
    assert all(
        int(o["max_split_size_mb"]) >= int(o.get("large_segment_size_mb", 20)) for o in options
    )


def test_the_worst_rank_counts(trace):
    small, large = traces.load(trace), traces.load(RECORDED / "lstm_varlen.csv.xz")
    alone = worst_rank([large], DEFAULT, None, None)
    assert (
        worst_rank([small, large], DEFAULT, None, None).peak_reserved_bytes
        == alone.peak_reserved_bytes
    )
    assert worst_rank([small, large], DEFAULT, 10 * 2**30, None).oom


def entry(config, reserved, slowdown=0.0):
    return Screened(
        config=config,
        peak_requested_bytes=1000,
        peak_reserved_bytes=reserved,
        predicted_slowdown=slowdown,
    )


def test_a_bundled_backend_must_beat_torch_by_the_least_gain():
    assert ranking.choose({EXPANDABLE: 1000, "backend:vmm": 996}, 0.005) == EXPANDABLE
    assert ranking.choose({EXPANDABLE: 1000, "backend:vmm": 994}, 0.005) == "backend:vmm"
    assert ranking.choose({"backend:vmm": 1000, DEFAULT: 1000, EXPANDABLE: 1000}, 0) == DEFAULT


def test_a_near_tie_wins_when_it_saves_more_time_than_it_adds_memory():
    small = entry("backend:vmm,page_size:2MiB", 100_000)
    near, far = entry("backend:vmm", 100_050), entry("backend:vmm,page_size:64MiB", 100_200)
    small.pages_mapped, near.pages_mapped = 40_000, 5_000
    assert ranking.best_bargain([small, near, far]) is near
    small.pages_mapped = 6_000
    assert ranking.best_bargain([small, near, far]) is small


def test_a_front_holds_only_real_trade_offs():
    points = [(10_000, 0.02), (10_001, 0.008), (10_500, 0.009), (10_200, 0.001)]
    entries = [entry(f"backend:vmm,min_block:{i}", *point) for i, point in enumerate(points)]
    assert ranking.fronts(entries) == ((entries[1], entries[3]),)


def test_a_front_keeps_a_setting_that_maps_far_fewer_pages():
    small, large = entry("backend:vmm,page_size:2MiB", 1000), entry("backend:vmm", 1005, 0.0001)
    small.pages_mapped, large.pages_mapped = 40_000, 5_000
    assert ranking.fronts([small, large]) == ((small, large),)


def test_the_knob_that_moves_memory_comes_first():
    entries = [
        entry(f"backend:vmm,page_size:{page}MiB,min_block:{block}KiB", 1000 + 10 * page + block)
        for page in (2, 32)
        for block in (1, 2)
    ]
    first, second = knobs.effects(entries)
    assert (first.knob, second.knob) == ("page_size", "min_block")
    assert first.importance > 0.9 > second.importance
    assert first.best_bytes_by_value == {"2MiB": 1021, "32MiB": 1321}
