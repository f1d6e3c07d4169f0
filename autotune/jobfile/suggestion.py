"""Finds the batch size, accumulation and checkpointing in a command, and drafts `parameters`."""

from __future__ import annotations

import math
import re

import yaml

_MOST_BATCHES = 10


def _option(names: str, value: str) -> re.Pattern[str]:
    """As `--name value`, `--name=value` or `name=value`, with a prefix such as `trainer.`."""
    name = rf"(?:\w+\.)*(?:{names.replace('_', '[_-]')})"
    return re.compile(
        rf"(?<!\S)(?P<option>--{name}(?:=|\s+)|{name}=)(?P<value>{value})(?![^\s;&|])"
    )


_COUNT = "[1-9][0-9]{0,5}"
_CHECKPOINTING = "(?:use_)?(?:(?:gradient|grad|activation)_)?checkpointing|checkpoint_activations"
_TRAINER_BATCH = _option("per_device_train_batch_size", _COUNT)
_MICRO_BATCH = _option("(?:train_)?micro_batch(?:_size)?(?:_per_gpu)?", _COUNT)
_BATCH = _option("(?:train_)?batch(?:_?size)?|bs", _COUNT)
_WHOLE_BATCH = _option("(?:(?:train|global|total|effective)_)?batch(?:_?size)?", _COUNT)
_ACCUMULATE = _option(
    "(?:(?:gradient|grad)_)?accum(?:ulate|ulation)?(?:_steps|_iters?|_grad_batches)?", _COUNT
)
_SWITCH = _option(_CHECKPOINTING, "(?i:true|false)")
_FLAG = re.compile(rf"(?<!\S)--(?:{_CHECKPOINTING.replace('_', '[_-]')})(?=\s+-|\s*(?:[;&|>]|$))")


def comment(line: str, ranks: int) -> str:
    """Lines to uncomment, or nothing where the command shows no batch size."""
    is_trainer = bool(_TRAINER_BATCH.search(line))
    pattern = next((p for p in (_TRAINER_BATCH, _MICRO_BATCH, _BATCH) if p.search(line)), None)
    if not pattern:
        return ""
    batch = int(_last(pattern, line))
    added = ""
    if _ACCUMULATE.search(line):
        total = batch * int(_last(_ACCUMULATE, line))
        line = _ACCUMULATE.sub(r"\g<option>{accumulate}", line)
    elif is_trainer and not re.search("accumulation[_-]steps", line):
        total, added = batch, " --gradient_accumulation_steps {accumulate}"
    else:
        total = 0
    # Beside a micro-batch, this is the samples of a step, and the job accumulates by itself.
    has_whole = pattern is _MICRO_BATCH and not total and _WHOLE_BATCH.search(line)
    whole = int(_last(_WHOLE_BATCH, line)) if has_whole else 0
    entries: dict[str, object] = {"batch": _batches(batch, total or -(-whole // ranks))}
    entries |= {"accumulate": f"{total} / batch"} if total else {}

    if _SWITCH.search(line):
        today = _last(_SWITCH, line)
        other = "false" if today.lower() == "true" else "true"
        entries["checkpointing"] = [today, other if today.islower() else other.title()]
        line = _SWITCH.sub(r"\g<option>{checkpointing}", line)
    elif flag := _FLAG.search(line):
        entries["checkpointing"] = [flag[0], ""]
        line = _FLAG.sub("{checkpointing}", line)
    elif is_trainer and not re.search("gradient[_-]checkpointing[= ]", line):
        entries["checkpointing"] = ["", "--gradient_checkpointing"]
        added += " {checkpointing}"

    samples = ["batch", *["accumulate"] * bool(total), *[str(ranks)] * (ranks > 1)]
    keys = {
        "command": pattern.sub(rf"\g<option>{{batch}}{added}", line),
        "parameters": entries,
        "samples_per_step": whole or " * ".join(samples),
    }
    text = yaml.safe_dump(
        keys, sort_keys=False, default_flow_style=None, allow_unicode=True, width=float("inf")
    )
    lines = ["To make the job faster, delete `command` above and uncomment the lines below."]
    if not (total or whole):
        lines.append("No option for accumulation was found, so another batch changes the training.")
    notes = "".join(f"## {note}\n" for note in lines)
    return "\n" + notes + "".join(f"# {row}\n" for row in text.splitlines())


def _last(pattern: re.Pattern[str], line: str) -> str:
    return list(pattern.finditer(line))[-1]["value"]


def _batches(today: int, total: int) -> list[int]:
    """Today's first. With accumulation, only sizes that keep the samples per step."""
    if not total:
        sizes = [size for power in range(-2, 4) if (size := today * 2**power) % 1 == 0]
    else:
        low = [n for n in range(1, math.isqrt(total) + 1) if total % n == 0]
        sizes = sorted({*low, *(total // n for n in low)})
        sizes = sorted(sizes[:: -math.ceil(len(sizes) / _MOST_BATCHES)])
    return list(dict.fromkeys([today, *map(int, sizes)]))
