"""The tables of a trace's diagnosis, which the terminal and the page both show."""

from collections import defaultdict

from autotune.diagnosis import Diagnosis

_LISTED = 5


def of(result: Diagnosis) -> dict[str, list[tuple[int, str]]]:
    """Each table by its title, as rows of a size in bytes and a label. None is empty."""
    split, uses = result.split, result.uses
    tables = {
        f"Reserved under {result.config} ({result.evidence})": [
            (split.live_bytes, "live tensors"),
            (split.pending_bytes, "freed, pending on other streams"),
            (split.rounding_bytes, "rounding"),
            (split.holes_bytes, "holes"),
        ],
        "What each allocator would reserve (predicted)": [
            (one.peak_reserved_bytes, one.config + ("" if one.fits else " (does not fit)"))
            for one in result.predictions
        ],
        "What the tensors at the peak are, going by their lifetimes": [
            (uses.weights_bytes, "weights, and all else made before training"),
            (uses.optimizer_bytes, "optimizer state, and gradients that are never freed"),
            (uses.gradients_bytes, "gradients"),
            (uses.activations_bytes, "activations and temporaries"),
        ]
        if uses
        else [],
        "Largest tensors at the peak": [
            (group.total_bytes, group.label) for group in result.largest_at_peak[:_LISTED]
        ],
        "Largest temporary of a step": _temporaries(result)[:_LISTED],
    }
    return {title: rows for title, rows in tables.items() if rows}


def _temporaries(result: Diagnosis) -> list[tuple[int, str]]:
    """One row for each source line, or for each size where the trace has no lines."""
    sizes = defaultdict(list)
    for one in (one for step in result.temporaries for one in step.largest[:1]):
        sizes[one.source, 0 if one.source else one.total_bytes].append(one.total_bytes)
    rows = []
    for (source, _), seen in sizes.items():
        label = "at most, " if min(seen) < max(seen) else ""
        label += f"in {len(seen)} of {len(result.temporaries)} steps" if result.steps else "once"
        rows.append((max(seen), f"{label}, from {source}" if source else label))
    return sorted(rows, reverse=True)
