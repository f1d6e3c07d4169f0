from pathlib import Path

import pytest

from autotune import configs
from autotune.errors import BadInput
from autotune.jobfile import space
from autotune.jobfile.document import Document


def load(text):
    return space.load(Document.parse(text, "space.yaml"), Path())


def values(text):
    (branch,) = load(text).branches
    (found,) = branch.knobs.values()
    return list(found)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("vmm: {page_size: 4 MiB}", ["4MiB"]),
        ("VMM: {Page_Size: [4MiB, 4096KiB, default]}", ["4MiB", "default"]),
        ("vmm: {page_size: {min: 2MiB, max: 10MiB}}", ["2MiB", "4MiB", "8MiB", "10MiB"]),
        ("vmm: {page_size: {min: 2MiB, max: 6MiB, step: 2MiB}}", ["2MiB", "4MiB", "6MiB"]),
        ("vmm: {stitch_threshold: [off, 1GiB]}", ["off", "1GiB"]),
        ("vmm: {stitch_threshold: false}", ["off"]),
        ("native: {max_split_size_mb: [null, 128]}", ["default", "128"]),
        ("native: {expandable_segments: yes}", ["True"]),
        ("native: {max_split_size_mb: {min: 64, max: 256MiB}}", ["64", "128", "256"]),
        (
            "native: {garbage_collection_threshold: {min: 1e-1, max: 90%}}",
            ["0.1", "0.3", "0.5", "0.7", "0.9"],
        ),
    ],
)
def test_a_scalar_fixes_a_list_searches_and_a_range_spreads(text, expected):
    assert values(text) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("vmn:", "Did you mean `vmm`?"),
        ("{backend: vmm, page_size: 2MiB}", "Knobs sit under their backend"),
        ("native: {max_split_size_mb: {min: 32MB, max: 1GiB}}", "whole number of MiB"),
        ("vmm: {page_sise: 2MiB}", "Did you mean `page_size`?"),
        ("pool: {page_size: 2MiB}", "unknown pool knob `page_size`"),
        ("cudaMallocAsync: {max_split_size_mb: 64}", "unknown cudaMallocAsync knob"),
        ("vmm: {page_size: 3MiB}", "2 ?MiB"),
        ("vmm: {page_size: []}", "no values"),
        ("vmm: {page_size: {min: 2MiB}}", "both `min` and `max`"),
        ("vmm: {page_size: {min: 4MiB, max: 2MiB}}", "above its `max`"),
        ("vmm: {min_block: {min: 512, max: 1GiB, step: 1}}", "more than 1000 values"),
        ("vmm: {page_size: '2MiB,expandable:False'}", "sets more than"),
        ("native: {large_segment_size_mb: 64, max_split_size_mb: 32}", "no combination"),
        ("{format: 2, vmm: }", "format 2"),
        ("{}", "at least one backend"),
    ],
)
def test_a_wrong_space_is_refused_with_its_line(text, cause):
    with pytest.raises(BadInput, match=f"space.yaml, line 2.*{cause}"):
        load(f"# A space\n{text}")


def test_a_users_option_needs_its_torch_but_a_bundled_space_does_without():
    with pytest.raises(BadInput, match=r"line 2.*needs torch 2\.11"):
        load("native:\n  large_segment_size_mb: 12").for_torch("2.9.1")
    older = load("torch").for_torch("2.6.0")
    found = [config for branch in older.branches for config in branch.first(1000)]
    assert configs.EXPANDABLE in found
    assert not any("large_segment" in config for config in found)


def test_the_bundled_spaces_hold_what_they_promise():
    backends = {
        name: {branch.backend for branch in load(name).branches} for name in space.bundled_spaces()
    }
    assert backends["default"] == set(configs.BACKENDS) - {"managed"}
    assert backends["torch"] == {"native", "cudaMallocAsync"}
    assert all("pinned_" in c for branch in load("pinned").branches for c in branch.first(100))
