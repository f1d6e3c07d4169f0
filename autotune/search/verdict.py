"""Puts the outcome of a search into words."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.configs import DEFAULT, EXPANDABLE, Config
from autotune.model.result import Judged, SearchResult, Verdict, VerdictKind
from autotune.units import format_size

_NAMES = {DEFAULT: "torch's default", EXPANDABLE: "expandable segments"}
_FAULTS = {
    "slow": "Fits, but slow",
    "wrong_loss": "Rejected",
    "unsupported": "Dropped",
    "failed": "Failed",
}


def name(config: str) -> str:
    return _NAMES.get(config, f"`{config}`")


def judge(result: SearchResult, current: str) -> Verdict:
    if result.best is None:
        return Verdict(kind="nothing_fits", headline=_nothing_fits(result), details=_faults(result))
    best = result.best
    still_open = [c for c in result.candidates() if c.outcome == "undecided"]
    kind, headline = _headline(result, best, current, bool(still_open))
    details = [*_gains(result, best), *map(_open_question, still_open), *_faults(result)]
    return Verdict(kind=kind, headline=headline, details=details)


def _headline(
    result: SearchResult, best: Judged, current: str, is_open: bool
) -> tuple[VerdictKind, str]:
    figures = f"{format_size(best.peak_reserved_bytes or 0)} reserved"
    if best.efficiency:
        figures += f" at {best.efficiency:.2%} efficiency"
    figures += f" ({best.evidence})"
    if is_open and best.outcome == "baseline":
        return "cannot_tell", (
            "Cannot tell whether the smaller settings are fast enough. "
            f"Use {name(best.config)} for now: {figures}."
        )
    if best.config == current:
        return "keep", f"Keep what you have, {name(current)}: {figures}."
    if best.config == EXPANDABLE:
        return "one_liner", f"The one-liner is enough. With expandable_segments:True: {figures}."
    if Config(best.config).bundled:
        return "bundled", f"The bundled {Config(best.config).backend} backend wins: {figures}."
    return "torch", f"A setting of torch's own allocator wins: {figures}."


def _gains(result: SearchResult, best: Judged) -> Iterator[str]:
    for baseline in result.baselines.all():
        if baseline.outcome == "oom":
            yield f"The job does not fit under {name(baseline.config)} ({baseline.evidence})."
        elif baseline.config != best.config and (gain := _gain(result, best, baseline)):
            yield f"{gain} than {name(baseline.config)}."
    expandable = result.baselines.expandable
    if Config(best.config).bundled and expandable.outcome != "oom":
        yield (
            "On a full card, expandable segments flush their cache and often fit in about their "
            "live memory. Against them the gain is a smaller footprint without flushes, and only "
            "a little more room."
        )
    if best.evidence == "measured" and best.predicted_reserved_bytes and best.peak_reserved_bytes:
        error = best.predicted_reserved_bytes / best.peak_reserved_bytes - 1
        predicted = format_size(best.predicted_reserved_bytes)
        yield f"Replay predicted {predicted}, {abs(error):.2%} from the measured peak."
    if best.peak_card_used_bytes:
        used = format_size(best.peak_card_used_bytes)
        yield f"The whole card, with what lies outside the allocator, peaked at {used}."


def _gain(result: SearchResult, best: Judged, baseline: Judged) -> str | None:
    if not (best.peak_reserved_bytes and baseline.peak_reserved_bytes):
        return None
    if best.evidence != baseline.evidence:
        return None
    if result.seeded is False:
        if not (best.efficiency and baseline.efficiency):
            return None
        share = 1 - baseline.efficiency / best.efficiency
        return f"For equal demand, {abs(share):.1%} {'less' if share >= 0 else 'more'}"
    saved = baseline.peak_reserved_bytes - best.peak_reserved_bytes
    share = abs(saved) / baseline.peak_reserved_bytes
    direction = "less" if saved > 0 else "more"
    return f"{format_size(abs(saved))} ({share:.1%}) {direction}" if saved else None


def _open_question(candidate: Judged) -> str:
    ratio = candidate.time_ratio
    known = (
        f", at {ratio.low:.2f} to {ratio.high:.2f} times the step time"
        if ratio and ratio.low < ratio.high
        else ""
    )
    return (
        f"Smaller, but not shown to be fast enough: {name(candidate.config)}, "
        f"{format_size(candidate.peak_reserved_bytes or 0)}{known}. About "
        f"{candidate.runs_to_settle} more runs would settle it: raise `budget` and run again."
    )


def _faults(result: SearchResult) -> list[str]:
    return [
        f"{_FAULTS[candidate.outcome]}: {name(candidate.config)}. {candidate.reason}"
        for candidate in result.candidates()
        if candidate.outcome in _FAULTS
    ]


def _nothing_fits(result: SearchResult) -> str:
    limit = result.memory_limit_bytes
    headline = f"Nothing fits in {format_size(limit)}." if limit else "Nothing fits on this card."
    if size := result.smallest_limit_bytes:
        # Rounded up, so that the figure can be typed back in.
        return f"{headline} A `memory_limit` of {-(-size * 100 // 2**30) / 100:.2f} GiB would."
    return f"{headline} Use a smaller batch, recomputation or a larger card."
