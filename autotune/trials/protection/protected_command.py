"""Wraps a command so that it runs shut in, and afterwards keeps the files that it may change."""

import json
import os
import shutil
import socket
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from autotune import commands
from autotune.errors import BadInput
from autotune.model.runs import TrialSpec
from autotune.runtime.activate import hook
from autotune.runtime.guard.notes import Notes
from autotune.trials.machine import processes_with
from autotune.trials.protection import job_variables, methods, stand_in_folder
from autotune.trials.protection.plan import ROOT, Method, inside
from autotune.trials.protection.refusals import JOB_KEYS, Keys, Refusals
from autotune.trials.protection.retry_loops import RetryLoopDetector
from autotune.variables import TRIAL_DIR


@dataclass(frozen=True)
class Permissions:
    """What a trial may do."""

    cwd: Path
    writable: Sequence[str] = ()  # Absolute, or from `cwd`.
    network: bool = False
    peers: Sequence[str] = ()  # The addresses of its nodes, if it has several.
    precopied: Sequence[str] = ()  # See `foreign_files`.
    keys: Keys = JOB_KEYS
    files: Mapping[str, str] = field(default_factory=dict)  # The text that it sees at each path.

    def writable_paths(self) -> list[Path]:
        return list(map(self.real_path, self.writable))

    def real_path(self, path: str) -> Path:
        return Path(os.path.realpath(self.cwd / os.path.expanduser(path)))  # noqa: PTH111

    def method(self) -> Method:
        """The method that will protect the trial. Raises BadInput if this machine has none."""
        if missing := [name for name in self.files if not self.real_path(name).is_file()]:
            raise BadInput(
                f"{socket.gethostname()} lacks {missing[0]}, which is under `files`. Only the "
                "job's folder is sent to a node, without what git ignores."
            )
        if ROOT in self.writable_paths():
            return "none"
        if (method := methods.best_method()) == "none":
            raise BadInput(
                f"{socket.gethostname()} allows neither overlay mounts nor Landlock, so nothing "
                "would stop a trial from overwriting your checkpoints. Use a machine or a "
                f"container that allows one of them. {self.keys.risk} accepts the risk."
            )
        return method


def permissions_of(spec: TrialSpec, peers: Sequence[str] = ()) -> Permissions:
    return Permissions(
        Path(spec.cwd), spec.writable, spec.network, peers, spec.precopied, files=spec.files
    )


class ProtectedCommand:
    """A command that runs shut in: start `argv` with `env`, and call `keep` when it has ended."""

    def __init__(
        self, permissions: Permissions, command: list[str], env: Mapping[str, str], scratch: Path
    ) -> None:
        cwd = Path(os.path.realpath(permissions.cwd))
        plan = self._plan = methods.first_plan(scratch, cwd, permissions.method())
        caches = job_variables.caches(env, cwd)
        self._kept = [*permissions.writable_paths(), *caches]
        plan.open_paths += self._kept
        plan.precopied += [job_variables.home_of(env), *map(Path, permissions.precopied)]
        for number, (name, text) in enumerate(permissions.files.items()):
            changed = plan.swaps[permissions.real_path(name)] = scratch / f"settings-{number}"
            changed.write_bytes(text.replace(TRIAL_DIR, str(scratch / "job")).encode())
        self._own = cwd if plan.method == "landlock" else None
        self.notes, self.env, self._keys = Notes(scratch), dict(env), permissions.keys
        if not permissions.network:
            self._close_network(permissions.peers)
        if plan.method == "landlock":
            self._prepare_denial(command, caches)
        self.env["PWD"] = str(plan.cwd)
        guards = {"scratch": str(scratch), "reachable": plan.reachable}
        swaps = {} if plan.has_mounts else {str(a): str(b) for a, b in plan.swaps.items()}
        self.env[hook.GUARD_VARIABLE] = json.dumps(
            guards | {"has_mounts": plan.has_mounts, "swaps": swaps}
        )
        self._retry_loop = RetryLoopDetector(self.notes, self.env[hook.GUARD_VARIABLE])
        self.argv = [*methods.confine_command(plan), *command]

    def real_path(self, seen: str) -> Path:
        """The user's file behind a path that the job saw."""
        path, root = Path(seen), self._plan.root
        return ROOT / path.relative_to(root) if root in path.parents else path

    def refusals(self, since: float) -> Refusals:
        hub = urlsplit(self.env.get("HF_ENDPOINT") or "https://huggingface.co").hostname
        notes = self.notes.of("file", "socket", "host", "address", since=since)
        errors = "\n".join(note.subject for note in self.notes.of("error"))
        return Refusals(
            notes, errors, None if self._plan.reachable is None else hub, self._keys, self._own
        )

    def paths_to_precopy(self) -> list[str]:
        """The paths that could not be copied in time. If any, the trial must start again."""
        return list(dict.fromkeys(note.subject for note in self.notes.of("stuck")))

    def is_stuck(self, has_stepped: bool) -> bool:
        """Whether the running job should be ended, since it cannot get on."""
        return bool(self.paths_to_precopy()) or (not has_stepped and self._retry_loop.is_detected())

    def evades_hook(self, folder: Path) -> bool:
        """Whether the job has loaded torch without the hook, which leaves a mark in `folder`."""
        is_hooked = (folder / hook.HOOKED_FILE).exists
        guards = self.env[hook.GUARD_VARIABLE]
        for process in () if is_hooked() else processes_with(hook.GUARD_VARIABLE, guards):
            with suppress(OSError):
                if b"libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes():
                    return not is_hooked()
        return False

    def keep(self) -> None:
        """Brings the writable files, and new writable folders, out of the trial's copy."""
        for path in self._kept:
            made = self._plan.copy_of(path)
            if not os.path.exists(made) or made.resolve() != made:  # noqa: PTH110
                continue
            if made.is_file():
                path.parent.mkdir(parents=True, exist_ok=True)
                _bring_out(made, path)
            elif made.is_dir() and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(made, path)

    def _close_network(self, peers: Sequence[str]) -> None:
        plan = self._plan
        plan.own_addresses = methods.own_addresses()
        plan.reachable = [*plan.own_addresses, *peers]
        if not peers and methods.has_own_network(plan.method):
            plan.interfaces = [
                each for each in methods.interfaces(socket.AF_INET) if each[0] != "lo"
            ]
        self.env |= job_variables.OFFLINE

    def _prepare_denial(self, command: list[str], caches: list[Path]) -> None:
        plan = self._plan
        self.env.setdefault(
            job_variables.INDUCTOR_CACHE, str(job_variables.inductor_cache(self.env))
        )
        self.env["TMPDIR"] = str(plan.scratch / "tmp")
        for cache in caches:  # Landlock can open only what exists.
            with suppress(OSError):
                cache.mkdir(parents=True, exist_ok=True)
        folders = [plan.cwd]
        for program, *arguments in commands.programs(command):
            if program == "cd" and arguments and not os.path.isabs(arguments[-1]):  # noqa: PTH117
                folders.append(Path(os.path.normpath(folders[-1] / arguments[-1])))
        if not all(inside(folder, self._kept) for folder in folders):
            stand_in_folder.build(folders, plan.open_paths, plan.root, plan.swaps)
            plan.cwd = plan.in_root(plan.cwd)


def _bring_out(made: Path, path: Path) -> None:
    """Copies a file. A database that SQLite still had open is whole only with its journal."""
    journals = [Path(f"{made}-{suffix}") for suffix in ("journal", "wal", "shm")]
    if not any(map(os.path.lexists, journals)):
        shutil.copy2(made, path)
        return
    for deleted in filter(Path.is_char_device, journals):  # So an overlay marks a deleted file.
        deleted.unlink()
    copy, real = sqlite3.connect(made), sqlite3.connect(path)
    with closing(copy), closing(real), suppress(sqlite3.DatabaseError):
        copy.backup(real)
