"""The CUDA device against a stand-in libcuda, for failures that a healthy GPU never shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DECLARATIONS = Path(__file__).parents[2] / "allocator" / "src" / "device" / "cuda_driver.hpp"
ADDRESS = 1 << 30

ALLOCATE = """
import ctypes, sys
from autotune.native import library
native, allocator, address = library.load(), ctypes.c_void_p(), ctypes.c_uint64()
library.check(native.at_create(sys.argv[1].encode(), 0, ctypes.byref(allocator)))
size, stream = ctypes.c_uint64(4 << 20), ctypes.c_uint64(0)
library.check(native.at_allocate(allocator, size, stream, ctypes.byref(address)))
print(address.value)
"""


def allocate(folder, config, **bodies):
    """Every driver call succeeds, but for those in `bodies`."""
    names = [*re.findall(r'"(cu\w+)"', DECLARATIONS.read_text()), "cuGetErrorString"]
    answers = {
        "cuDeviceGetAttribute": 1,
        "cuMemGetAllocationGranularity": 2 << 20,
        "cuMemAlloc_v2": ADDRESS,
    }
    bodies = {name: f"*out = {value}; return 0;" for name, value in answers.items()} | bodies
    source = "".join(
        f"int {name}(int* out) {{ {bodies.get(name, 'return 0;')} }}" for name in names
    )
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(compiler, input=source, text=True, check=True)
    return subprocess.run(
        [sys.executable, "-P", "-c", ALLOCATE, config],
        env=os.environ | {"LD_LIBRARY_PATH": str(folder)},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("config", "bodies", "message"),
    [
        (
            "backend:vmm",
            {"cuMemSetAccess": "return 801;"},
            "no virtual memory here: cuMemSetAccess",
        ),
        ("backend:vmm", {"cuDeviceGetAttribute": "return 1;"}, "no virtual memory here"),
        ("backend:async", {"cuDeviceGetAttribute": "return 1;"}, "not supported by the autotune"),
        ("backend:vmm", {"cuMemCreate": "return 2;"}, "CUDA out of memory. Tried to allocate 4"),
        ("backend:managed", {}, "CUDA out of memory"),  # The card reports nothing free.
    ],
)
def test_a_refusal_is_named(tmp_path, config, bodies, message):
    assert message in allocate(tmp_path, config, **bodies).stderr


def test_pool_needs_no_virtual_memory(tmp_path):
    done = allocate(tmp_path, "backend:pool", cuMemSetAccess="return 801;")
    assert done.stderr == ""
    assert int(done.stdout) == ADDRESS
