"""Probes that each need a process of their own: `python -m autotune.doctor.probes NAME [CONFIG]`.

The last line of output is the answer, as JSON. A failure is an exception.
"""

from __future__ import annotations

import ctypes
import json
import sys

from autotune.errors import AutotuneError, JobBroken
from autotune.native import library
from autotune.runtime import adapter_build
from autotune.runtime.activate import adapter
from autotune.runtime.probe import bandwidth


def torch_version() -> str:
    import torch

    cuda = torch.version.cuda
    return f"{torch.__version__}, " + (f"CUDA {cuda}" if cuda else "without CUDA")


def build_adapter() -> str:
    import torch

    return str(adapter_build.build(torch))


def use_backend(config: str) -> str:
    """Some platforms offer a kind of memory and fail at its first use, so this writes and reads."""
    import torch

    adapter.install(torch, config)
    count = 8 << 20
    if torch.ones(count, dtype=torch.int32, device="cuda").sum().item() != count:
        raise JobBroken("what was written did not read back")
    return f"written and read back under {config}"


def measure() -> dict[str, dict[str, float]]:
    import torch

    prices = ctypes.c_char_p()
    library.check(library.load().at_measure_prices(0, ctypes.byref(prices)))
    return {"prices": json.loads(prices.value or b""), "bandwidth": bandwidth.measure(torch)}


if __name__ == "__main__":
    try:
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
    except AutotuneError as error:
        sys.exit(str(error))
