"""Confines the calling process, and all that it starts. It needs only the standard library.

The supervisor calls `confine` between fork and exec. As a program, this file tries the plan in
its argument and exits with 0 if the machine allows it.
"""

import ctypes
import json
import os
import struct
import sys
from pathlib import Path
from typing import Any

_LIBC = ctypes.CDLL(None, use_errno=True)

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 32, 4096, 16384, 1 << 19
_LOCKED_FLAGS = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # A remount must repeat them.

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_NO_NEW_PRIVILEGES = 38
_FILE_CHANGES = 1 << 1 | 1 << 14  # Write and truncate. Linux 6.2 brought the second.
_ALL_CHANGES = _FILE_CHANGES | sum(1 << bit for bit in range(4, 14))  # Remove, make, move.


def confine(plan: dict[str, Any]) -> None:
    if plan["mounts"]:
        _enter_namespace(plan["as_user"])
        _mount_all(plan["mounts"], plan["as_user"])
    if plan["granted"]:
        _deny_all_but(plan["granted"])


def _enter_namespace(as_user: bool) -> None:
    user, group = os.geteuid(), os.getegid()
    _check(_LIBC.unshare(_NEW_MOUNTS | (_NEW_USERS if as_user else 0)), "unshare")
    if as_user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", "/", _RECURSIVE | _SLAVE)  # Nothing that we mount is seen outside.


def _mount_all(mounts: list[list[str]], as_user: bool) -> None:
    """Sources are opened first: a mount may hide them, and their names may hold commas."""
    opened = [[f"/proc/self/fd/{os.open(path, os.O_PATH)}" for path in m[2:]] for m in mounts]
    for (kind, target, *_), sources in zip(mounts, opened, strict=True):
        if kind == "overlay" and _overlay(target, sources, as_user):
            continue
        _mount(sources[0], target, _BIND | _RECURSIVE)
        if kind != "bind":  # Some file systems take no overlay.
            locked = os.statvfs(target).f_flag & _LOCKED_FLAGS
            _mount("none", target, _REMOUNT | _BIND | _READ_ONLY | locked)


def _overlay(target: str, sources: list[str], as_user: bool) -> bool:
    options = "lowerdir={},upperdir={},workdir={},".format(*sources)
    options += "userxattr" if as_user else "redirect_dir=on,index=off"
    name = b"overlay"
    return bool(_LIBC.mount(name, os.fsencode(target), name, 0, options.encode()) == 0)


def _mount(source: str, target: str, flags: int) -> None:
    _check(_LIBC.mount(os.fsencode(source), os.fsencode(target), None, flags, None), target)


def _deny_all_but(granted: list[str]) -> None:
    handled = struct.pack("Q", _ALL_CHANGES)
    rules = _check(_LIBC.syscall(_CREATE_RULESET, handled, ctypes.c_size_t(8), 0), "Landlock")
    for path in granted:
        try:
            opened = os.open(path, os.O_PATH)
        except OSError:  # It has gone, or is not ours to use.
            continue
        rights = _ALL_CHANGES if os.path.isdir(opened) else _FILE_CHANGES  # noqa: PTH112
        _LIBC.syscall(_ADD_RULE, rules, 1, struct.pack("=Qi", rights, opened), 0)
        os.close(opened)
    _check(_LIBC.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0), "prctl")
    _check(_LIBC.syscall(_RESTRICT_SELF, rules, 0), "Landlock")


def _check(result: int, what: str) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)
    return result


if __name__ == "__main__":
    confine(json.loads(sys.argv[1]))
    Path(sys.argv[2]).write_text("changed")
