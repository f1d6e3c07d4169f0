"""Diagnoses whatever a user has: a trace, a snapshot, a log, or a folder that we wrote."""

import dataclasses
import itertools
import shlex
from collections.abc import Mapping
from pathlib import Path

from autotune.diagnosis import health_diagnosis, log_diagnosis, logs, timelines
from autotune.diagnosis.answers import Answer, Brief, Diagnosis
from autotune.diagnosis.trace_diagnosis import diagnose
from autotune.errors import BadInput
from autotune.runtime.watch.health import HEALTH_SUFFIX, MOST_HEALTH_BYTES, SNAPSHOT_SUFFIX, Health
from autotune.traces import TRACE_PATTERN
from autotune.traces.trace_file import STDIN, Content, opened

_WATCHERS = (HEALTH_SUFFIX, SNAPSHOT_SUFFIX)


@dataclasses.dataclass(frozen=True)
class Reader:
    """Tells the kinds of input apart, and hands each to its diagnosis."""

    capacity_bytes: int | None = None
    device: int | None = None  # Of a snapshot.
    prices: Mapping[str, float] | None = None
    with_timelines: bool = False  # Of traces, for which they take time.

    def answer(self, path: Path) -> Answer:
        is_folder = str(path) != STDIN and path.is_dir()
        return self._of_folder(path) if is_folder else self._of_file(path)

    def _of_file(self, path: Path) -> Answer:
        with opened(path) as content:
            if not content.is_trace:
                return self._of_text(content, path)
            trace = content.trace(self.device)
        answer = diagnose(trace, None, self.capacity_bytes, self.prices)
        if self.with_timelines:
            return dataclasses.replace(answer, timelines=timelines.of_trace(trace))
        return answer

    def _of_text(self, content: Content, path: Path) -> Answer:
        pieces = content.text()
        start = next(pieces, "")
        if not start:
            content.check_whole()
            raise BadInput("the file is empty")
        if health_diagnosis.is_health(start) and (lines := health_diagnosis.read(start, path)):
            return health_diagnosis.explain(lines, self.capacity_bytes)
        if found := logs.last_crash(itertools.chain([start], pieces)):
            return log_diagnosis.explain(found, self.capacity_bytes)
        content.check_whole()
        raise BadInput(
            "it holds no out-of-memory error, and is neither a torch memory snapshot nor a CSV "
            "trace with the header `op,id,bytes,stream,step_us`. "
            "`autotune record -- COMMAND` makes a trace"
        )

    def _of_folder(self, folder: Path) -> Answer:
        """Diagnoses the worst rank: one that ran out of memory, or else the fullest."""
        answers = [self._of_rank(path) for path in sorted(folder.glob(TRACE_PATTERN))]
        ranks = {path.stem for path in folder.glob("rank-*") if path.suffix in _WATCHERS}
        answers += filter(None, (self._of_watched_rank(folder / name) for name in sorted(ranks)))
        if not answers:
            raise BadInput(
                f"{folder}: it holds no trace from `autotune record` and nothing from "
                "`AUTOTUNE_WATCH`, which first writes after the job's first step. To read logs, "
                f"name the files, as in {shlex.quote(str(folder))}/*.log"
            )
        worst, seen = max(answers, key=_severity), len(answers)
        summary = f"The worst of {seen} ranks. {worst.summary}" if seen > 1 else worst.summary
        if isinstance(worst, Diagnosis) and worst.local_ranks > seen:
            summary += f" The folder has {seen} of {worst.local_ranks} ranks, so one may need more."
        return dataclasses.replace(worst, summary=summary)

    def _of_rank(self, path: Path) -> Answer:
        answer = self._of_file(path)
        return dataclasses.replace(answer, summary=f"{path.name}: {answer.summary}")

    def _of_watched_rank(self, stem: Path) -> Answer | None:
        lines = _health(stem.with_suffix(HEALTH_SUFFIX))
        snapshot = stem.with_suffix(SNAPSHOT_SUFFIX)
        if not snapshot.exists():
            return health_diagnosis.explain(lines, self.capacity_bytes) if lines else None
        answer = self._of_rank(snapshot)
        summary, findings = answer.summary, answer.findings
        failed_at = [line.step for line in lines if line.event == "out_of_memory"]
        if lines and lines[-1].step > max(failed_at, default=-1):
            summary += f" Since then the job has gone on or restarted, to step {lines[-1].step:,}."
        elif lines and all(finding.kind != "growth" for finding in findings):
            findings = health_diagnosis.growth(lines) + findings  # Too slow to show in a few steps.
        charts = health_diagnosis.timelines(lines) + answer.timelines
        answer = dataclasses.replace(answer, summary=summary, findings=findings, timelines=charts)
        if any(finding.kind == "growth" for finding in findings):
            return dataclasses.replace(answer, culprit=None, culprit_reason="")
        return answer


def _health(path: Path) -> list[Health]:
    if not path.exists():
        return []
    with path.open(errors="replace") as file:
        return health_diagnosis.read(file.read(2 * MOST_HEALTH_BYTES), path)


def _severity(answer: Answer) -> tuple[bool, bool, bool, int]:
    kinds = {finding.kind for finding in answer.findings}
    held_bytes = answer.peak_requested_bytes if isinstance(answer, Diagnosis) else 0
    if isinstance(answer, Brief):
        held_bytes = answer.figures.get("step_peak_bytes", 0)
    return "out_of_memory" in kinds, "ranks_on_gpu_0" in kinds, "growth" in kinds, held_bytes
