"""Counts what holds a GPU's memory when a request has failed, from Python's own objects.

A history shows only sizes, and before a few steps have ended it cannot tell what they are for.
"""

from __future__ import annotations

import contextlib
import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

_AT_WORK = 16  # The most tensors that a pass without a graph may hold in its variables.
_MOST_NODES = 200_000
_SAME_MEMORY = 0.05


class Census(NamedTuple):
    """Each storage counts once, in the first of the sizes that fits. The rest is activations."""

    weights_bytes: int  # With the modules' buffers.
    gradients_bytes: int
    optimizer_bytes: int
    stored_bytes: int  # In other tensors that have no graph, and that no pass is working on.
    stored_tensors: int
    passes: int  # A quarter of the weights take part this often in the graphs that are alive.
    optimizers: int
    scores_bytes: int = 0  # Among the activations: the square results of a softmax.
    logits_bytes: int = 0  # Likewise, those of a log-softmax, which a cross-entropy keeps.

    @classmethod
    def read(cls, facts: Mapping[str, str]) -> Census | None:
        """The census among a trace's `m` rows, if it has one."""
        values = [facts.get(f"census_{name}", "0") for name in cls._fields]
        is_whole = "census_passes" in facts and all(map(str.isdecimal, values))
        return cls(*map(int, values)) if is_whole else None


def facts(torch: Any, device: int, live_bytes: int) -> dict[str, int]:
    """A census as a trace's `m` rows. There are none if the job no longer holds `live_bytes`."""
    with contextlib.suppress(Exception):  # The job's own kinds of tensor may do anything.
        stats = torch.cuda.memory_stats_as_nested_dict(device)["requested_bytes"]["all"]
        if abs(stats["current"] - live_bytes) <= _SAME_MEMORY * live_bytes:
            census = take(torch, torch.device("cuda", device))
            return {f"census_{name}": value for name, value in census._asdict().items()}
    return {}


def take(torch: Any, device: Any) -> Census:
    """Counts the tensors on `device`. It allocates nothing there, and keeps none of them."""
    everything = gc.get_objects()
    tensors, modules, optimizers = (
        [one for one in everything if issubclass(type(one), kind)]
        for kind in (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
    )
    del everything  # It holds this frame's variables, and they would hold it.
    seen: set[int] = set()

    def sizes(values: Iterable[Any]) -> list[int]:
        found = dict(pair for value in values for pair in _storages(torch, value, device))
        fresh = [size for address, size in found.items() if address not in seen]
        seen.update(found)
        return sorted(fresh, reverse=True)

    weights = [one for one in tensors if isinstance(one, torch.nn.Parameter)]
    groups = (group for one in optimizers for group in vars(one).get("param_groups", ()))
    weights += [weight for group in groups for weight in group["params"]]
    buffers = [buffer for one in modules for buffer in vars(one).get("_buffers", {}).values()]
    states = (state for one in optimizers for state in vars(one).get("state", {}).values())
    state = [value for one in states if isinstance(one, dict) for value in one.values()]
    weights_bytes, gradients_bytes, optimizer_bytes = (
        sum(sizes(part)) for part in (weights + buffers, [one.grad for one in weights], state)
    )
    with_graph = [one for one in tensors if one.requires_grad and not one.is_leaf]
    sizes(with_graph)
    nodes, passes = _walk(with_graph)
    stored = sizes(tensors)[0 if passes else _AT_WORK :]
    known = weights_bytes, gradients_bytes, optimizer_bytes
    seen.clear()
    softmax, logits = (_saved(torch, nodes, f"{name}SoftmaxBackward0") for name in ("", "Log"))
    scores = [one for one in softmax if one.dim() > 2 and one.size(-1) == one.size(-2)]
    named = sum(sizes(scores)), sum(sizes(logits))
    return Census(*known, sum(stored), len(stored), passes, len(optimizers), *named)


def _storages(torch: Any, value: Any, device: Any) -> Iterator[tuple[int, int]]:
    """The address and size of a tensor's memory, or of its parts if it is sharded or quantised."""
    if not isinstance(value, torch.Tensor):
        return
    with contextlib.suppress(RuntimeError):  # A sparse or a lazy tensor has no storage.
        if hasattr(value, "__tensor_flatten__"):
            for name in value.__tensor_flatten__()[0]:
                yield from _storages(torch, getattr(value, name), device)
        elif (storage := value.untyped_storage()).device == device:
            yield storage.data_ptr(), storage.nbytes()


def _saved(torch: Any, nodes: Iterable[Any], name: str) -> list[Any]:
    """The results that such nodes still hold. It runs no hook, which could recompute them."""
    found = (
        getattr(one._raw_saved_result, "data", None) for one in nodes if type(one).__name__ == name
    )
    return [one for one in found if isinstance(one, torch.Tensor)]


def _walk(tensors: Iterable[Any]) -> tuple[set[Any], int]:
    """The nodes of the graphs behind these tensors, and the passes that `Census` describes."""
    seen = {one.grad_fn for one in tensors} - {None}
    waiting, edges = list(seen), Counter[Any]()
    while waiting and len(seen) < _MOST_NODES:
        for node, _ in waiting.pop().next_functions:
            if hasattr(node, "variable"):
                edges[node] += 1
            elif node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return seen, sorted(edges.values())[3 * len(edges) // 4] if edges else 0
