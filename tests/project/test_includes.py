"""C++ includes run one way. docs/architecture.md has the same table."""

import re
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "allocator" / "src"
LAYERS = [
    {"api"},
    {"replay", "ipc"},
    {"models"},
    {"traces", "core"},
    {"backends"},
    {"placement", "config", "device"},
    {"common.hpp"},
    {"autotune.h", "autotune_replay.h"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}


def test_a_folder_includes_only_those_below_it():
    edges = {
        (path.relative_to(SOURCE).parts[0], included, path.name)
        for path in SOURCE.rglob("*.[ch]pp")
        for included in re.findall(r'#include "([^/"]+)', path.read_text())
    }
    assert len(edges) > 100
    assert [edge for edge in edges if edge[0] != edge[1] and DEPTH[edge[1]] <= DEPTH[edge[0]]] == []
