"""Tells the user which write or connection a trial was refused, if that is why it failed."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from autotune.model.failure import Failure
from autotune.runtime.guard.notes import Note, Notes
from autotune.trials.protection.write_rules import LARGE_BYTES
from autotune.units import format_size

NETWORK_WARNING = (
    "The job may use the network. Uploads through huggingface_hub do nothing, but any other "
    "upload or remote write will happen, in every run."
)
_DENIED = re.compile(r"Permission denied|Read-only file system|cannot be opened|readonly database")
_UNREACHABLE = re.compile(
    r"Network is unreachable|Connection refused|name resolution|Could(n't| not) (connect|resolve)"
)
# The hub's libraries, when they are told that they are offline, do not try.
_NOT_CACHED = re.compile(
    r"OfflineModeIsEnabled|LocalEntryNotFoundError|[Oo]ffline mode is enabled"
    r"|[Cc]ouldn't (connect to|reach) '|outgoing traffic has been disabled"
    r"|doesn't exist on the Hugging Face Hub either"  # What `evaluate` makes of it.
)
_RELATIVE = " In its own folder, the job may make new files by a relative path."
_READ_ONLY = 'If the job only reads it, open it for reading alone, as with np.memmap(mode="r").'


@dataclass(frozen=True)
class Keys:
    """The words that tell the user how to allow something: job file keys, or options."""

    writable: str
    network: str
    risk: str


JOB_KEYS = Keys("list its folder under `writable`", "set `network: true`", "`writable: [/]`")
OPTIONS = Keys("give its folder to --writable", "add --network", "`--writable /`")


@dataclass(frozen=True)
class Refusals:
    notes: list[Note]  # Since the job's last step.
    errors: str  # Those that ended its Python processes.
    hub: str | None  # The host that it was told is out of reach.
    keys: Keys
    stood_in: Path | None  # The job's folder, if it ran in a stand-in for that.

    def explain(self, failure: Failure, log: str, has_begun: bool) -> Failure:
        """Replaces `failure` by the refusal that caused it. The job may have got over them all."""
        error, latest = self.errors or log, self._latest_first()
        if self.hub and _NOT_CACHED.search(error):
            return self._failure(Note("host", self.hub, 0.0))
        named = [note for note in reversed(self.notes) if Path(note.subject).name in error]
        worded = [note for note in latest if _words(note).search(error)]
        if causes := named or worded or ([] if has_begun or self.errors else latest):
            return self._failure(causes[0])
        aside = "".join(f" Before that, it was denied {note.subject}." for note in latest[:1])
        return failure.model_copy(update={"message": failure.message + aside})

    def _latest_first(self) -> list[Note]:
        """Sorts the refusals by time, with hosts' names before the bare addresses."""
        return sorted(self.notes, key=lambda note: (note.kind == "address", -note.at))

    def _failure(self, note: Note) -> Failure:
        if note.kind in ("host", "address"):
            return Failure.of(
                "network_denied",
                f"The job tried to reach {note.subject}, and a trial has no network. Fetch what "
                f"it needs beforehand, or {self.keys.network}.",
            )
        if note.kind == "socket":
            message = f"The job tried to use the server at {note.subject}, which a trial may not."
            return Failure.of("write_denied", f"{message} To allow it, {self.keys.writable}.")
        is_own = self.stood_in and Path(note.subject).is_relative_to(self.stood_in)
        hint = _RELATIVE if is_own and not os.path.lexists(note.subject) else ""
        return Failure.of(
            "write_denied",
            f"The job tried to change {note.subject}, which a trial may not. Send outputs to "
            f"{{trial_dir}}. Only if this is a cache, {self.keys.writable}."
            + (f" {_READ_ONLY}" if _size(note.subject) >= LARGE_BYTES else hint),
        )


def large_copies(notes: Notes) -> list[str]:
    """A warning for each large file that every trial has to copy."""
    return [
        f"The job opens {name} for writing, so every trial first copies its "
        f"{format_size(_size(name))} to TMPDIR. {_READ_ONLY}"
        for name in dict.fromkeys(note.subject for note in notes.of("copied"))
    ]


def _words(note: Note) -> re.Pattern[str]:
    return _DENIED if note.kind == "file" else _UNREACHABLE


def _size(name: str) -> int:
    return Path(name).stat().st_size if os.path.isfile(name) else 0  # noqa: PTH113
