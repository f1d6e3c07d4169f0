"""Drafts `parameters` from today's values."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from autotune.jobfile import template
from autotune.jobfile.drafting.frameworks import DEEPSPEED, IN_BATCHES, PLAIN, SPLITS, Key
from autotune.jobfile.drafting.parameter_places import Places
from autotune.jobfile.drafting.stated_settings import Setting, Unsure
from autotune.jobfile.drafting.todays_values import ADDED, Today, Value

_MOST_BATCHES = 10
_FIRST_WORKERS, _MOST_WORKERS = 4, 16
_COUNTS = ("batch", "accumulate", "whole")


class ParameterDraft:
    """The job file's `keys` for a search of parameters, and `remarks` that explain them.

    Raises Unsure where today's point could not be today's job.
    """

    def __init__(self, line: str, today: Today, ranks: int, job_folder: Path) -> None:
        self._today, self._launch = today, today.launch
        self.places = Places(today, job_folder)
        self.parameters: dict[str, object] = {}
        self.remarks = list(today.doubts)
        samples = self._add_batch(ranks)
        self._add_counts_of_batches()
        for name, value in today.values.items():
            if name not in _COUNTS:
                self._add_option(name, value)
        for name in set(template.PLACEHOLDER.findall(line)) & set(self.parameters):
            raise Unsure(f"The command holds `{{{name}}}`, which that parameter would replace.")
        if "compile" in self.parameters:
            self.remarks.append(
                "A trial with `compile` on can take minutes, since it compiles the model first."
            )
        keys: dict[str, object] = {
            "command": self.places.filled(line),
            "parameters": self.parameters,
            "samples_per_step": samples,
            "files": self.places.files,
            "assumed": self.places.assumed,
        }
        self.keys = {key: value for key, value in keys.items() if value}
        self.remarks = [*_sources(today, self.parameters), *self.remarks, *_numerics(today)]

    def _add_batch(self, ranks: int) -> str | int:
        """Adds the batch size, and an accumulation that keeps a step's samples. Returns those."""
        today, ranks = self._today, self._ranks_with_own_batches(ranks)
        whole = today.values.get("whole")
        if ranks > 1 and not whole:
            today.check_is_per_gpu()
        batch, accumulate = self._batch_and_accumulation(ranks)
        if not self.places.can_put(batch):
            raise Unsure(f"`{batch.key.name}` is not stated, and there is no place to add it.")
        total = batch.count * accumulate.count if accumulate else 0
        if whole and whole.text == whole.key.default:  # It follows the batch, unless it is set.
            if whole.is_assumed and not self._launch.starts(today.row):
                raise Unsure(f"`{whole.key.name}` is not stated, and the script may set it.")
            return self._add_unset_whole(batch, whole, ranks)
        if whole:
            total = _share(whole.count, ranks)
            passes = _share(total, batch.count)
            if accumulate and accumulate.count != passes:
                raise Unsure(f"`{whole.places[0].written}` is not that of {ranks} GPU(s).")
        self.parameters["batch"] = _batches(batch.count, total)
        self.places.put(batch, "batch")
        if accumulate:
            self.parameters["accumulate"] = f"{total} / batch"
            self.places.put(accumulate, "accumulate")
        elif whole:
            return total * ranks
        else:
            self.remarks.append(self._without_accumulation())
        return _on_all_ranks("batch * accumulate" if accumulate else "batch", ranks)

    def _without_accumulation(self) -> str:
        stated = self._today.values.get("accumulate")
        if blocker := stated and self._today.blocker(stated.key):
            return f"`{blocker.key}` rules accumulation out, so another batch changes the training."
        return (
            "No accumulation was found. Without one, another batch changes the training. If the "
            "job has an option for it or for a global batch, add that and run `init` again."
        )

    def _ranks_with_own_batches(self, ranks: int) -> int:
        """Ranks that share one model, as under tensor parallelism, count once."""
        today = self._today
        splits = [today.stated(today.row, Key(name)) for name in today.row.splits.split()]
        for_accelerate = (*self._launch.accelerate, *self._launch.launchers)
        splits += map({one.key.split(".")[-1]: one for one in for_accelerate}.get, SPLITS)
        return _share(ranks, math.prod(Value(Key(""), s.value, [s]).count for s in splits if s))

    def _batch_and_accumulation(self, ranks: int) -> tuple[Value, Value | None]:
        """Today's two, with those that DeepSpeed implies. None if the second cannot be changed."""
        today = self._today
        batch, accumulate, whole = map(today.values.get, _COUNTS)
        if accumulate and (today.blocker(accumulate.key) or not self.places.can_put(accumulate)):
            accumulate = None
        if not batch:
            parts = ranks * (accumulate.count if accumulate else 1)
            batch = self._in_deepspeed("batch", str(_share(today.values["whole"].count, parts)))
        if not (whole or accumulate) and set(batch.places) & set(self._launch.deepspeed):
            accumulate = self._in_deepspeed("accumulate", "1")
        return batch, accumulate

    def _add_unset_whole(self, batch: Value, whole: Value, ranks: int) -> str:
        """Adds a global batch size that follows the batch today, and is set for other batches."""
        samples = _on_all_ranks("batch * accumulate", ranks)
        self.parameters["batch"] = _batches(batch.count, batch.count)
        self.parameters |= {"accumulate": f"{batch.count} / batch", "global_batch": samples}
        self.places.put(batch, "batch")
        self.places.assumed.append("accumulate")
        self.places.put(
            replace(whole, is_assumed=all(p.file for p in whole.places)), "global_batch"
        )
        self.remarks.append(
            f"`{whole.key.name}` follows the batch today. With another batch it is set to "
            f"{batch.count * ranks}, that of {ranks} GPU(s), so that a step keeps its samples."
        )
        return samples

    def _add_counts_of_batches(self) -> None:
        """Derives each count of micro-batches from the batch, so that it keeps its samples."""
        for name in IN_BATCHES.split():
            one, batch = self._today.stated(PLAIN, Key(name)), self._today.values.get("batch")
            if one and batch and one.value.isdigit() and int(one.value):
                self.parameters[name] = f"{(samples := int(one.value) * batch.count)} / batch"
                self.places.put(Value(Key(name), one.value, [one]), name)
                self.remarks.append(
                    f"`{name}` counts micro-batches, so it follows the batch. A size that does not "
                    f"divide its {samples} samples is skipped."
                )

    def _add_option(self, name: str, value: Value) -> None:
        """Adds an option such as checkpointing, if the job states it or it is cheap to try."""
        key, text = value.key, value.text
        others = key.other.get(text.lower(), "").split()
        if name == "workers" and text.isdigit() and int(text) < _MOST_WORKERS:
            others = [str(max(2 * int(text), _FIRST_WORKERS))]
        if not others and len(key.other) > 1:
            self.remarks.append(
                f"`{key.name}` is not searched, since its value is not a known one."
            )
        if not others or not self.places.can_put(value):
            return
        is_in_file = bool(value.places[0].file if value.places else self.places.file_for(key))
        if blocker := self._today.blocker(key):
            self.remarks.append(f"`{key.name}` is not searched, since `{blocker.key}` is on.")
        elif not value.places and (name == "compile" or (name == "workers" and not is_in_file)):
            self.remarks.append(f"Not searched: `{key.name}`, which may help if it is {others[0]}.")
        elif not is_in_file and (not value.places or value.places[0].is_flag):
            self._add_word(name, value, others)
        else:
            others = [other.title() if text.istitle() else other for other in others]
            self.parameters[name] = [_typed(one) for one in (text, *others)]
            self.places.put(value, name)

    def _add_word(self, name: str, value: Value, others: list[str]) -> None:
        """Adds a parameter whose values are whole options. Today's is the user's word, or none."""
        today, key = self._today, value.key
        if not value.places:
            words = [self.places.option(key, other, "=") for other in others]
            self.parameters[name] = [
                "",
                *(w.removesuffix("=true") if w[0] == "-" else w for w in words),
            ]
            self.places.append(f"{{{name}}}")
            return
        flag, below = value.places[0], today.stated(today.row, key, files_only=True)
        is_needed = (below.value if below else key.default) != value.text
        if is_needed or (not today.row.is_open and value.text == "true"):
            self.parameters[name] = [flag.written, "" if is_needed else f"{flag.written}=false"]
            self.places.in_line.append((flag.span, f"{{{name}}}"))

    def _in_deepspeed(self, name: str, text: str) -> Value:
        key = DEEPSPEED.keys[name]
        file = self._launch.deepspeed[0].file
        place = Setting(key.name, text, 0, file, key.name)
        return Value(key, text, [place], is_assumed="accumulate" not in self._today.values)


def _sources(today: Today, parameters: dict[str, object]) -> Iterator[str]:
    read, assumed = [], []
    for name, value in today.values.items():
        if name in parameters or name in _COUNTS or name.endswith("checkpointing"):
            if place := next((one for one in value.places if one is not ADDED), None):
                source = f"{place.written} in {place.place}"
                read.append(f"{name if name in parameters else place.key}={value.text} ({source})")
            elif name != "whole":
                assumed.append(f"`{value.key.name}` ({value.text})")
    if read:
        yield f"Today: {', '.join(read)}."
    if assumed:
        yield (
            f"Not found, so assumed to have the default of {today.row.name}: {', '.join(assumed)}. "
            "Today's runs leave such a key unset."
        )


def _numerics(today: Today) -> Iterator[str]:
    settings = {name: today.stated(today.row, Key(name)) for name in today.row.numerics.split()}
    off = ("false", "32", "32-true")
    if names := [f"`{n}`" for n, one in settings.items() if not one or one.value.lower() in off]:
        yield f"Not searched, since that would change the numbers: {', '.join(names)}."


def _on_all_ranks(samples: str, ranks: int) -> str:
    return f"{samples} * {ranks}" if ranks > 1 else samples


def _share(count: int, parts: int) -> int:
    if count % parts:
        raise Unsure(f"The sizes that were read disagree: {count} is no multiple of {parts}.")
    return count // parts


def _typed(text: str) -> object:
    """The value that YAML writes as this text without quotes."""
    return {"true": True, "false": False}.get(text, int(text) if text.isdigit() else text)


def _batches(today: int, total: int) -> list[int]:
    """The batch sizes to try, today's first. With a `total`, only sizes that divide it."""
    if not total:
        sizes = [size for power in range(-2, 4) if (size := today * 2**power) % 1 == 0]
    else:
        low = [n for n in range(1, math.isqrt(total) + 1) if total % n == 0]
        sizes = sorted({*low, *(total // n for n in low)})
    if len(sizes) > _MOST_BATCHES:  # One for each doubling, and of those the nearest to today's.
        rungs = {_nearest_first(sizes, today * 2**power)[0] for power in range(-20, 20)}
        sizes = sorted(_nearest_first(rungs, 2 * today)[:_MOST_BATCHES])
    return list(dict.fromkeys([today, *map(int, sizes)]))


def _nearest_first(sizes: Iterable[int], wanted: float) -> list[int]:
    return sorted(sizes, key=lambda size: abs(math.log(size / wanted)))
