"""The journal: one record a line, only ever appended to, and heard by its followers."""

import os
from collections.abc import Sequence
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from autotune.files import write_atomic
from autotune.model.candidate import Parameters
from autotune.model.journal import Follower, Observation, Record, Withdrawn
from autotune.search.store.folder import JOURNAL, TRIALS, RunFolder

R = TypeVar("R")

_RECORD: TypeAdapter[Record] = TypeAdapter(Record)


class Journal:
    def __init__(self, folder: RunFolder) -> None:
        """Skips lines that cannot be read. What they held is simply done again."""
        self._folder, self._path = folder, folder.path / JOURNAL
        self.followers: Sequence[Follower] = ()
        self.records: list[Record] = []
        self.damaged_lines = 0
        content = self._path.read_bytes() if self._path.exists() else b""
        self._is_torn = content[-1:] not in (b"", b"\n")
        for line in content.splitlines():
            try:
                self.records.append(_RECORD.validate_json(line))
            except ValidationError:
                self.damaged_lines += 1

    def rewrite(self, records: Sequence[Record]) -> None:
        """Replaces the whole journal, to begin it or to mend it."""
        write_atomic(self._path, "".join(f"{record.model_dump_json()}\n" for record in records))
        self.records, self._is_torn = list(records), False

    def follow(self, followers: Sequence[Follower]) -> None:
        self.followers = followers
        for record in self.records:
            for follower in followers:
                follower.on(record)

    def append(self, record: Record) -> None:
        line = record.model_dump_json().encode() + b"\n"
        try:
            with self._path.open("ab") as file:
                file.write(b"\n" + line if self._is_torn else line)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            self._is_torn, error.filename = True, str(self._path)
            raise
        self._is_torn = False
        self.records.append(record)
        if isinstance(record, Observation):  # A copy beside its log, for people to read.
            kept = record.model_dump(include={"purpose", "result", "exported_script"})
            self._folder.write(f"{TRIALS}/{record.name}/run.json", kept)
        for follower in self.followers:
            follower.on(record)

    def of(self, kind: type[R]) -> list[R]:
        return [record for record in self.records if isinstance(record, kind)]

    def observations(self, parameters: Parameters | None = None) -> list[Observation]:
        """The runs that count, of one point or of all."""
        withdrawn = {name for record in self.of(Withdrawn) for name in record.names}
        return [
            run
            for run in self.of(Observation)
            if run.name not in withdrawn and parameters in (None, run.candidate.parameters)
        ]
