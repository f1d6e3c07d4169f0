"""Compares the learning rates of two runs, step by step."""

import math

import numpy as np

from autotune.search.evidence.job_length import STEPS_AHEAD, most_steps
from autotune.search.evidence.run_pair import RunPair

_OTHER_RATE, _OTHER_MEAN = 0.05, 0.15
_OTHER_PACE = 1.5  # Times as far as the other's rate moves.
_FEWEST_LAST = 5  # Steps.


def difference(pair: RunPair) -> str | None:
    """Says how the rates of one of the optimizer's groups differ from today's, if any do."""
    rates = (rank.learning_rates for rank in pair.ranks)
    by_step = (zip(*step, strict=False) for step in zip(*rates, strict=False))
    for pairs in zip(*by_step, strict=False):
        theirs, ours = np.transpose(pairs)
        if (throughout := _are_apart(theirs, ours)) or _end_apart(theirs, ours):
            step = int(np.abs(theirs - ours).argmax()) if throughout else len(ours) - 1
            return (
                f"Its learning rate is {ours[step]:.3g} in step {step + 1}, and today's is "
                f"{theirs[step]:.3g}."
            )
        if _outpaces(ours, theirs) or _outpaces(theirs, ours):
            return (
                f"Its learning rate moves by {np.ptp(ours):.3g} in {len(ours)} steps, and today's "
                f"by {np.ptp(theirs):.3g}, so its schedule has another length."
            )
    return _ahead(pair) if pair.today.steps_done == pair.run.steps_done else None


def _ahead(pair: RunPair) -> str | None:
    """Compares the rates that the job's scheduler would give after the trial, by their means."""
    means = zip(*(rank.mean_rates_ahead for rank in pair.ranks), strict=False)
    steps, last_step = pair.shared_steps, most_steps(pair.today)
    for doublings, (theirs, ours) in enumerate(means, 1):
        if steps << (doublings - 1) >= last_step:
            break
        if theirs and not math.isclose(ours, theirs, rel_tol=_OTHER_MEAN):
            return (
                f"Over {steps << doublings:,} steps, its learning rate would be "
                f"{ours / theirs:.2f} times today's on average, so its schedule has another length."
            )
    return None


def _are_apart(rates: np.ndarray, others: np.ndarray) -> bool:
    """Whether two runs' rates differ by more than being a step ahead explains in each cycle.

    They are sorted, as cycles drift where epochs round.
    """
    moves, ranked = np.diff([rates, others]), np.sort([rates, others])
    travel = np.maximum([moves, -moves], 0).sum(axis=-1).max()  # All rises, or all falls.
    allowed = STEPS_AHEAD * travel + _OTHER_RATE * ranked.max(axis=0).sum()
    return bool(np.ptp(ranked, axis=0).sum() > allowed)


def _end_apart(rates: np.ndarray, others: np.ndarray) -> bool:
    """Whether the last rates of two runs lie apart, however high earlier ones were."""
    last = max(len(rates) // 4, _FEWEST_LAST)
    lower, higher = sorted((rates[-last:], others[-last:]), key=np.max)
    return len(rates) > last and bool(higher.min() > (1 + _OTHER_RATE) * lower.max())


def _outpaces(rates: np.ndarray, others: np.ndarray) -> bool:
    """Whether a rate moves clearly further than another, even without its first and last steps.

    Early in a long schedule the rates are still alike, and only their pace tells its length.
    """
    inner = rates[2 : -max(2, len(rates) // 10)]
    rounding = 1e-12 * rates.max()
    return len(inner) > 1 and bool(np.ptp(inner) > _OTHER_PACE * np.ptp(others) + rounding)
