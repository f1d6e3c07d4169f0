"""Puts a parameter's name where its value stands today, or where the framework would read it."""

import os
from pathlib import Path

from autotune.jobfile.drafting.frameworks import FILE_OPTIONS, Key
from autotune.jobfile.drafting.stated_settings import Setting, Unsure
from autotune.jobfile.drafting.todays_values import ADDED, Today, Value
from autotune.jobfile.settings.edits import Edits


class Places:
    """Gathers the changes to the command's line, and the entries for `files`."""

    def __init__(self, today: Today, job_folder: Path) -> None:
        self._today, self._launch, self._job_folder = today, today.launch, job_folder
        self.files: Edits = {}
        self.in_line: list[tuple[tuple[int, int], str]] = []
        self.assumed: list[str] = []  # The parameters that are added to the job.

    def filled(self, line: str) -> str:
        for (start, end), text in sorted(self.in_line, key=lambda edit: edit[0])[::-1]:
            line = line[:start] + text + line[end:]
        return line

    def put(self, value: Value, name: str) -> None:
        """Puts the parameter `name` in each of the value's places."""
        if value.is_assumed or ADDED in value.places:
            self.assumed.append(name)
        text = f"{{{name}}}"
        for place in value.places or [ADDED]:
            place = self.file_for(value.key) or place if place is ADDED else place
            if place.file:
                name = os.path.relpath(place.file, self._job_folder)
                if self.files.setdefault(name, {}).setdefault(place.written, text) != text:
                    raise _shared(place)
            elif place is ADDED:
                self.append(self.option(value.key, text, " "))
            elif place.span in dict(self.in_line):
                raise _shared(place)
            else:
                self.in_line.append((place.span, text))

    def can_put(self, value: Value) -> bool:
        """Whether the value has a place, or a file or the command is known to take its key."""
        return bool(value.places or self.file_for(value.key) or self._anchor())

    def file_for(self, key: Key) -> Setting | None:
        """The place for a key that no file has: beside its siblings, or else in the main file."""
        parent = key.name.rpartition(".")[0]
        batch = self._today.stated(self._today.row, self._today.row.keys["batch"], files_only=True)
        in_files = [one for one in self._launch.settings if one.file]
        siblings = [one for one in in_files if parent and one.key.startswith(f"{parent}.")]
        for one in (*siblings[::-1], *filter(None, [batch]), *in_files[::-1]):
            parts, written = one.key.split("."), one.written.split(".")
            package = parts[: max(len(parts) - len(written), 0)]  # Where Hydra puts the file.
            if key.name.split(".")[: len(package)] == package and self._is_the_jobs(one):
                start = ["fit"] if written[0] == "fit" else []
                own = ".".join([*start, *key.name.split(".")[len(package) :]])
                return Setting(key.name, "", one.order, one.file, own)
        return None

    def _is_the_jobs(self, one: Setting) -> bool:
        """Whether it is in a file that holds the framework's settings, and not a data set's."""
        named = (o for o in self._launch.options if o.order == one.order)
        return all(o.key in FILE_OPTIONS for o in named)

    def _anchor(self) -> Setting | None:
        """The option that new ones follow."""
        batch, options = self._today.values.get("batch"), self._launch.options
        anchor = batch.places[0] if batch and batch.places else options[-1]
        is_dashed = anchor.written.startswith("-") or not anchor.key
        is_known = self._launch.is_hydra or is_dashed == (self._today.row.style == "dashes")
        return anchor if is_known and not anchor.file and anchor is not ADDED else None

    def option(self, key: Key, text: str, joint: str) -> str:
        if self._launch.is_hydra or self._today.row.style == "overrides":
            return f"{'++' if self._launch.is_hydra else ''}{key.name}={text}"
        return f"--{key.name}{joint}{text}"

    def append(self, words: str) -> None:
        anchor = self._anchor()
        assert anchor is not None
        self.in_line.append(((anchor.end, anchor.end), f" {words}"))


def _shared(place: Setting) -> Unsure:
    return Unsure(
        f"`{place.written}` in {place.place} gives two settings. Give each its own value."
    )
