"""Small CSV traces and torch snapshots, made for a test."""

import pickle
from pathlib import Path

from autotune import traces

MIB = 1 << 20
GIB = 1 << 30
RECORDED = Path(__file__).parent.parent / "data" / "traces"
HEADER = "op,id,bytes,stream,step_us,note\n"


class Job:
    """Collects the rows of a CSV trace."""

    def __init__(self, **metadata):
        self.rows = [f'm,,,,,"{key}={value}"' for key, value in metadata.items()]

    def allocate(self, size_bytes, stream=0, source=""):
        block = len(self.rows)
        self.rows.append(f"a,{block},{size_bytes},{stream},,{source}")
        return block

    def free(self, *blocks):
        self.rows += [f"f,{block},,,," for block in blocks]

    def defer(self, block):
        self.rows.append(f"d,{block},,,,")

    def touch(self, *sizes_bytes, **options):
        self.free(*[self.allocate(size_bytes, **options) for size_bytes in sizes_bytes])

    def empty_cache(self):
        self.rows.append("e,,,,,")

    def step(self, microseconds=100_000):
        self.rows.append(f"s,,,,{microseconds},")

    def load(self, folder):
        path = folder / "job.csv"
        path.write_text(HEADER + "\n".join(self.rows) + "\n")
        return traces.load(path)


def segment(address, *blocks, device=0, expandable=False):
    """Each block is a size in bytes, negative if the block is free."""
    listed, at = [], address
    for size in blocks:
        state = "active_allocated" if size > 0 else "inactive"
        listed.append({"address": at, "size": abs(size), "requested_size": size, "state": state})
        at += abs(size)
    return {
        "device": device,
        "address": address,
        "total_size": at - address,
        "stream": 0,
        "segment_type": "small" if at - address == 2 * MIB else "large",
        "segment_pool_id": (0, 0),
        "is_expandable": expandable,
        "blocks": listed,
    }


def event(action, address, size_bytes, **more):
    return {"action": action, "addr": address, "size": size_bytes, "stream": 0, **more}


def freed(address, size_bytes, **more):
    return [event(a, address, size_bytes, **more) for a in ("free_requested", "free_completed")]


def oom(size_bytes, free_bytes):
    return {"action": "oom", "size": size_bytes, "device_free": free_bytes, "stream": 0}


def snapshot(folder, segments, *device_traces, **more):
    path = folder / "snapshot.pickle"
    path.write_bytes(
        pickle.dumps({"segments": segments, "device_traces": list(device_traces), **more})
    )
    return path
