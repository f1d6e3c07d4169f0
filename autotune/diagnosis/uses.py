"""Tells weights, optimizer state, gradients and activations apart by when they live."""

from collections import Counter

import numpy as np

from autotune.diagnosis.lifetimes import Lifetimes
from autotune.diagnosis.records import Uses
from autotune.diagnosis.steps import Steps

# Of a step's requests, this share from the end takes in the optimizer but nothing before training.
_LATE_SHARE = 0.7


def at_peak(lifetimes: Lifetimes, steps: Steps) -> Uses | None:
    """None for a trace that starts mid-run or has under three steps."""
    if lifetimes.inherited or steps.count < 3:
        return None
    # The very last frees may be those of the interpreter's exit.
    kept = (lifetimes.born_step == 0) & (lifetimes.freed_step >= steps.count - 1)
    passing = np.flatnonzero((lifetimes.born_step == 0) & ~kept)
    late = passing[-max(int(_LATE_SHARE * steps.usual_requests), 1) :]
    if not len(late):
        return None
    weights = kept & (np.arange(len(kept)) < late[0])
    if not weights.any():
        return None

    held = lifetimes.held_at_peak()
    # Work that ends a trace, such as an evaluation that failed, keeps all and makes no gradient.
    trains = (lifetimes.born_step < steps.count) | (steps.count not in steps.phases)
    parts = (weights, kept & ~weights, _gradients(lifetimes, held & ~kept & trains, weights))
    sizes = [int(lifetimes.size_bytes[held & part].sum()) for part in parts]
    return Uses(sizes[0], sizes[1], sizes[2], int(lifetimes.size_bytes[held].sum()) - sum(sizes))


def _gradients(lifetimes: Lifetimes, candidates: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A gradient has its weight's size, and lives until its step's last request."""
    blocks = np.flatnonzero(candidates)
    last_of_step = np.searchsorted(lifetimes.born_step, lifetimes.born_step[blocks], "right") - 1
    unmatched = Counter(lifetimes.size_bytes[weights].tolist())
    gradients = np.zeros(len(candidates), bool)
    for block in blocks[lifetimes.freed_row[blocks] > lifetimes.born_row[last_of_step]]:
        size_bytes = int(lifetimes.size_bytes[block])
        gradients[block] = unmatched[size_bytes] > 0
        unmatched[size_bytes] -= 1
    return gradients
