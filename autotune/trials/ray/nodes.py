"""Chooses the nodes, and the GPUs, that a search may use: all of one model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import autotune
from autotune.errors import JobBroken
from autotune.trials import machine
from autotune.trials.ray import worker
from autotune.trials.secrets import redact

_SURVEY_SECONDS = 120
_TYPE_RESOURCE = "accelerator_type:"


@dataclass(frozen=True)
class Node:
    id: str
    device_name: str
    slots: int


def local_choice(gpus: list[machine.Gpu], gpus_per_trial: int) -> list[machine.Gpu]:
    """Of the models that this machine has enough of, the GPUs of the one with most memory."""
    counts = Counter(gpu.name for gpu in gpus)
    usable = [gpu for gpu in gpus if counts[gpu.name] >= gpus_per_trial]
    if not usable:
        raise JobBroken(
            f"a trial needs {gpus_per_trial} GPU(s) of one model, and this machine shows "
            f"{', '.join(gpu.name for gpu in gpus) or 'none'}. Lower `gpus`, or use --ray-address."
        )
    name = max(usable, key=lambda gpu: gpu.card_bytes).name
    return [gpu for gpu in usable if gpu.name == name]


def survey(gpus_per_trial: int) -> list[Node]:
    """The live nodes of the model with the most room. Ray would wait for ever if there is none."""
    import ray

    describe = ray.remote(num_cpus=0, max_retries=0)(worker.describe_node)
    asked = [
        (node, describe.options(label_selector=selector([node["NodeID"]])).remote())
        for node in ray.nodes()
        if node["Alive"] and _slots(node, gpus_per_trial)
    ]
    nodes, problem = [], f"none has {gpus_per_trial} GPU(s) and a CPU"
    for node, answer in asked:
        try:
            version, name = ray.get(answer, timeout=_SURVEY_SECONDS)
        except ray.exceptions.RayError as error:
            problem = f"{node['NodeName']} answered: {str(error).strip().splitlines()[-1]}"
            continue
        if version != autotune.__version__:
            problem = f"{node['NodeName']} has autotune {version}, not {autotune.__version__}"
            continue
        name = (name or _declared_type(node)) if gpus_per_trial else ""
        nodes.append(Node(node["NodeID"], name, _slots(node, gpus_per_trial)))
    if not nodes:
        raise JobBroken(f"no node of the Ray cluster can run a trial: {problem}.")
    room = Counter(node.device_name for node in nodes for _ in range(node.slots))
    chosen = max(sorted(room), key=room.__getitem__)
    return [node for node in nodes if node.device_name == chosen]


def ask_each(nodes: list[Node], function: Callable[..., Any], *arguments: Any) -> list[Any]:
    import ray

    task = ray.remote(num_cpus=0, max_retries=0)(_call)
    asked = [task.options(label_selector=selector([node.id])) for node in nodes]
    try:
        answers = [each.remote(function, *arguments) for each in asked]
        return ray.get(answers, timeout=_SURVEY_SECONDS)
    except ray.exceptions.RayError as error:
        cause = redact(str(error).strip().splitlines()[-1])
        raise JobBroken(f"a node of the Ray cluster did not answer: {cause}") from error


def count_alive(nodes: list[Node]) -> int:
    import ray

    return len({node["NodeID"] for node in ray.nodes() if node["Alive"]} & {n.id for n in nodes})


def slots(nodes: list[Node], nodes_per_trial: int) -> int:
    """How many trials fit at once, each on different nodes."""
    most = sum(node.slots for node in nodes) // nodes_per_trial
    return max(
        count
        for count in range(most + 1)
        if sum(min(node.slots, count) for node in nodes) >= count * nodes_per_trial
    )


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def selector(node_ids: list[str]) -> dict[str, str]:
    return {"ray.io/node-id": f"in({','.join(node_ids)})"}


def _slots(node: dict[str, Any], gpus_per_trial: int) -> int:
    cpus, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
    return min(cpus, gpus // gpus_per_trial) if gpus_per_trial else cpus


def _declared_type(node: dict[str, Any]) -> str:
    types = [name for name in node["Resources"] if name.startswith(_TYPE_RESOURCE)]
    return " + ".join(name.removeprefix(_TYPE_RESOURCE) for name in sorted(types))
