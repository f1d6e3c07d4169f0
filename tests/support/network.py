"""Lists the addresses that a command and all its descendants bind or contact."""

import ipaddress
import re
import shutil
import subprocess

import pytest

_ADDRESS = re.compile(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"')


def run_traced(command, log_path, **options):
    """Returns the finished process, and its system calls that name an address, by address.

    Where the kernel allows it, the command gets a network with nothing but loopback, so an
    attempt is seen and still goes nowhere.
    """
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "-qq", "--seccomp-bpf", "-s0", "-e", calls, "-o", str(log_path)]
    process = subprocess.run(
        [*_isolation(), *strace, *map(str, command)], capture_output=True, text=True, **options
    )
    by_address = {}
    for line in log_path.read_text(errors="replace").splitlines():
        if match := _ADDRESS.search(line):
            by_address.setdefault(match[1] or match[2], []).append(line)
    return process, by_address


def assert_only_loopback(by_address):
    assert by_address, "the trace shows no socket at all"
    outside = {name: calls[:3] for name, calls in by_address.items() if not _is_loopback(name)}
    assert not outside, outside


def _is_loopback(name):
    address = ipaddress.ip_address(name)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _isolation():
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if shutil.which("unshare"):
        works = subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
        return prefix if works else []
    return []
