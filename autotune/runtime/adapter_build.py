"""Compiles the torch adapter against the running torch, once, and caches it.

`python -m autotune.runtime.adapter_build` does so ahead of time, and needs no GPU.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from autotune.errors import JobBroken
from autotune.native import library

FAILURE = "cannot build the autotune adapter"


def find_compiler() -> str | None:
    """The command in CXX, or else the first C++ compiler on PATH."""
    chosen = os.environ.get("CXX", "").strip()
    candidates = [chosen] if chosen else ["c++", "g++", "clang++"]
    return next((name for name in candidates if shutil.which(shlex.split(name)[0])), None)


def is_possible() -> bool:
    """Whether this machine has built an adapter, or has a compiler to build one."""
    return any(library.cache_directory().glob("adapter-*.so")) or bool(find_compiler())


def cuda_include_folders(torch_folder: Path) -> list[Path]:
    """Folders with CUDA's headers. Those that came with torch match it best, so they go first."""
    sites = [torch_folder.parent, *map(Path, filter(None, sys.path))]
    patterns = ("nvidia/cu*/include", "triton/backends/nvidia/include")
    folders = [found for pattern in patterns for site in sites for found in site.glob(pattern)]
    folders.append(Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda") / "include")
    chosen = []
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        holder = next((folder for folder in folders if (folder / header).exists()), None)
        if holder is None:
            raise JobBroken(
                f"{FAILURE}: CUDA's header {header} is missing. "
                "Run: pip install nvidia-cuda-runtime nvidia-cuda-crt"
            )
        chosen.append(holder)
    return chosen


def compile_command(torch_folder: Path, cxx11_abi: bool) -> list[str]:
    """The compiler and its flags for the adapter, without an output or libraries."""
    compiler = find_compiler()
    if compiler is None:
        raise JobBroken(f"{FAILURE}: no C++ compiler was found. Install g++, or set CXX.")
    includes = [torch_folder / "include", *cuda_include_folders(torch_folder)]
    return [
        *shlex.split(compiler),
        *("-std=c++20", "-O2", "-fPIC", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(cxx11_abi)}",
        "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE",
        *(f"-isystem{folder}" for folder in includes),
        str(library.directory() / "adapter.cpp"),
    ]


def build(torch: Any) -> Path:
    """The compiled adapter for this torch. Processes that ask at once share one build."""
    if torch.version.cuda is None:
        raise JobBroken(f"{FAILURE}: torch {torch.__version__} was built without CUDA.")
    cxx11_abi = torch.compiled_with_cxx11_abi()
    digest = hashlib.sha256(
        f"{torch.version.git_version} {torch.version.cuda} {cxx11_abi}".encode()
    )
    for source in sorted(library.directory().iterdir()):
        if source.suffix in (".cpp", ".hpp", ".h"):
            digest.update(source.read_bytes())
    name = f"adapter-{torch.__version__}-{digest.hexdigest()[:16]}.so"
    target = library.cache_directory() / name
    for built in (library.directory() / name, target):  # A bundle brings its own.
        if built.exists():
            return built
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():
                _compile(Path(torch.__file__).parent, cxx11_abi, target)
    except OSError as error:
        raise JobBroken(f"{FAILURE}: {error}. Set AUTOTUNE_CACHE_DIR to a free folder.") from error
    return target


def _compile(torch_folder: Path, cxx11_abi: bool, target: Path) -> None:
    partial = target.with_suffix(".partial")
    command = compile_command(torch_folder, cxx11_abi)
    command += ["-shared", "-o", str(partial), f"-L{torch_folder / 'lib'}"]
    command += ["-lc10", "-lc10_cuda", "-ltorch_cuda"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise JobBroken(f"{FAILURE}: the compiler said:\n{done.stderr[-3000:]}")
    partial.replace(target)


if __name__ == "__main__":
    import torch as running_torch

    try:
        print(build(running_torch))
    except JobBroken as failure:
        sys.exit(str(failure))
