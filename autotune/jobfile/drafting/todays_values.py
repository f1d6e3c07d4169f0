"""Works out the values that a job runs with today, by its framework's precedence and defaults."""

import re
from dataclasses import dataclass, field

from autotune.jobfile.drafting import frameworks
from autotune.jobfile.drafting.frameworks import (
    ACCUMULATES,
    CHECKPOINTS,
    DEEPSPEED,
    PLAIN,
    Framework,
    Key,
)
from autotune.jobfile.drafting.launch import Launch
from autotune.jobfile.drafting.stated_settings import Setting, Unsure

ADDED = Setting("", "", 0)  # Among a value's places: the framework's own key is still to be added.

_COUNT = "[1-9][0-9]{0,5}"
_OFF = ("false", "none", "null", "0")
_CLASS_KEYS = ("_target_", "class_path")  # Hydra's and Lightning's.
_LONGEST_CHAIN = 8  # Of interpolations.
_STATE_IT = "Add its option to the command, with today's value."
_STATE_BOTH = (
    "Add the options for the batch size and the accumulation to the command, with today's values."
)


@dataclass
class Value:
    """Today's value of one of the framework's keys."""

    key: Key
    text: str
    places: list[Setting] = field(default_factory=list)  # Empty for a default. All must agree.
    is_assumed: bool = False  # It was not read anywhere.

    @property
    def count(self) -> int:
        if not re.fullmatch(_COUNT, self.text):
            raise Unsure(
                f"`{self.places[0].written}` in {self.places[0].place} is no plain number. Give "
                "it today's number in the command."
            )
        return int(self.text)


class Today:
    """A launch's framework, and its `values` by parameter. Raises Unsure without a batch size."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.doubts: list[str] = []  # Why a lever's value is not known.
        told = [row for row in frameworks.FRAMEWORKS if self._tells(row)]
        named = [row for row in told if launch.starts(row)]
        rows = (row for row in (*named, *told, PLAIN) if self.stated(row, row.keys["batch"]))
        # A default counts only for a framework's own program or file.
        has_file = any(one.file for one in launch.settings)
        self.row = next(rows, None) or next(iter(named or (told if has_file else ())), PLAIN)
        self.values = {name: v for name in self.row.keys if (v := self._value(name))}
        if self.row.is_open and "whole" in self.values:
            batch = self.values.get("batch")
            is_micro = batch and batch.places[0].key.split(".")[-1] in frameworks.MICRO_BATCHES
            if not is_micro or "accumulate" in self.values:
                del self.values["whole"]
        self._add_deepspeed()
        self._check()
        accumulate = self.values.get("accumulate")
        if "whole" not in self.values and (not accumulate or accumulate.is_assumed):
            if declared := self._declared_accumulation():
                self.values["accumulate"] = declared
            else:
                self._check_unread_accumulation()

    def stated(self, row: Framework, key: Key, files_only: bool = False) -> Setting | None:
        """The setting that wins. Raises Unsure if several may be meant."""
        settings = [one for one in self.launch.settings if one.file or not files_only]
        if row.is_in_order:
            settings.sort(key=lambda one: one.order)
        latest = {one.key: one for one in settings}
        for name in key.names.split():
            found = {_followed(one, latest) for one in latest.values() if _is(one, name, row)}
            found = {one for one in found if not one.file} or found
            found = {one for one in found if "train" in re.split("[._]", one.key)} or found
            if len(found) > 1:
                names = " and ".join(sorted(f"`{one.key}`" for one in found))
                raise Unsure(f"{names} may each be the training's.")
            for one in found:
                is_ordered = row.is_in_order or self.launch.is_hydra or not one.file
                if not is_ordered and len({s.value for s in settings if s.key == one.key}) > 1:
                    raise Unsure(f"Several files set `{one.key}`, and either may win.")
                return one
        return None

    def blocker(self, key: Key) -> Setting | None:
        """A setting that rules out a change of `key`."""
        found = (self.stated(self.row, Key(name)) for name in key.unless.split())
        return next((one for one in found if one and one.value.lower() not in _OFF), None)

    def check_is_per_gpu(self) -> None:
        """Raises Unsure if the script's batch size or accumulation may be for all GPUs together."""
        if accumulate := self.values.get("accumulate"):
            name = accumulate.places[0].key if accumulate.places else ""
            last = (name or accumulate.key.name).split(".")[-1].replace("-", "_")
            if re.search(rf"\b{last}\s*/", self.launch.code):
                raise Unsure(
                    f"{self.launch.script.name} divides `{last}`, so it may be for each GPU, or "
                    "for them all."
                )
        batch = self.values.get("batch")
        if not (self.row.is_open and batch and batch.places):
            return
        place, launch = batch.places[0], self.launch
        parent, dot, last = place.key.rpartition(".")
        if "per_device" in last or last in frameworks.MICRO_BATCHES:
            return
        makers = {one.key: one.value for one in launch.settings}
        classes = filter(None, (makers.get(parent + dot + key) for key in _CLASS_KEYS))
        sources = [launch.module(name.rpartition(".")[0]) for name in classes]
        divided = rf"\b{last}\s*/(?!/?\s*[\w.]*batch)"  # A ratio of two batches shares none out.
        if not all(sources) or re.search(divided, " ".join([launch.code, *sources])):
            raise Unsure(f"`{place.key}` in {place.place} may be for each GPU, or for them all.")

    def _tells(self, row: Framework) -> bool:
        launch = self.launch
        if row.is_open and not any("." in one.key for one in launch.settings):
            return False  # Any script may have a subcommand `fit`. Lightning's keys have dots.
        own = (name for names, _ in launch.declared_options for name in names)
        if f"--{row.keys['batch'].name}" in own and not row.is_open:
            return False  # The script only borrows the name, and takes no other of those keys.
        return bool(
            launch.starts(row)
            or {one.key for one in launch.settings} & set(row.marks.split())
            or (row.script and re.search(row.script, launch.source))
        )

    def _value(self, name: str) -> Value | None:
        """Today's value: the framework's key, or else the script's own, or else the default."""
        key = self.row.keys[name]
        own = PLAIN.keys[name] if name in ("accumulate", "checkpointing") else key
        try:
            found = self.stated(self.row, key) or self.stated(self.row, own)
            self._check_rivals(name, found)
        except Unsure as reason:
            if name in ("batch", "accumulate"):
                raise
            self.doubts.append(f"`{key.name}` is not searched, since it is not sure. {reason}")
            return None
        if found:
            return Value(key, found.value, [found])
        if key.default is None or self.launch.unread or self._is_set_in_script(key):
            return None
        return Value(key, key.default, is_assumed=True)

    def _check_rivals(self, name: str, found: Setting | None) -> None:
        """Raises Unsure if something besides `found` may decide that value."""
        launch, key = self.launch, found.key if found else self.row.keys[name].name
        rivals = [one for one in launch.options if _abbreviates(one, key, launch.source)]
        if found and not found.file:
            rivals = [one for one in rivals if one.order > found.order]
        if name == "accumulate":
            rivals += [one for one in launch.launchers if re.search(ACCUMULATES, one.key)]
        if name == "checkpointing":
            latest = {one.key: one for one in (*launch.accelerate, *launch.settings)}
            known = {key.name for key in self.row.keys.values()}
            others = (one for one in latest.values() if re.search(CHECKPOINTS, one.key))
            values = (_followed(one, latest) for one in others if one.key not in known)
            rivals += [one for one in values if one != found and one.value.lower() not in _OFF]
        if rivals:
            one = rivals[0]
            raise Unsure(f"`{one.written}` in {one.place} may or may not decide `{key}`.")

    def _declared_accumulation(self) -> Value | None:
        """The literal default of a script's argparse option, where only the command can set it."""
        launch, names = self.launch, PLAIN.keys["accumulate"].names.split()
        if self.row is not PLAIN or any(one.file for one in launch.settings):
            return None
        found = [
            (spelling, spellings, str(keywords.get("default")))
            for spellings, keywords in launch.declared_options
            for spelling in spellings
            if spelling.replace("-", "_").removeprefix("__") in names
        ]
        if len(found) != 1 or not self.values["batch"].places[0].written.startswith("-"):
            return None
        ((spelling, spellings, default),) = found
        given = tuple(one.written for one in launch.options if one.written.startswith("-"))
        if any(one.startswith(given) for one in spellings) or not re.fullmatch(_COUNT, default):
            return None  # The command may set it by a short spelling.
        return Value(Key(spelling.removeprefix("--")), default, is_assumed=True)

    def _check_unread_accumulation(self) -> None:
        """Raises Unsure if the job speaks of an accumulation whose value was not read."""
        launch = self.launch
        words = [(launch.script.name, word) for word in re.findall(r"[\w-]+", launch.code)]
        for one in launch.settings:  # A callback is known by its class.
            words.append((one.place, one.value if one.key.endswith(_CLASS_KEYS) else one.key))
        for place, word in words:
            if re.search(ACCUMULATES, word):
                raise Unsure(
                    f"{place} has `{word}`, whose value could not be read. {_STATE_IT} If it is "
                    "there, or the script works it out, write `parameters` by hand."
                )

    def _is_set_in_script(self, key: Key) -> bool:
        name = key.name.split(".")[-1]
        own = rf"""--{name}["']|\b{name}["']?(\s*:\s*\w+)?\s*[=:]\s*(\d|True|False|field\()"""
        return bool(re.search(own, self.launch.code))

    def _add_deepspeed(self) -> None:
        if self.row.is_open and self.launch.deepspeed_problem:  # A trainer refuses other values.
            raise Unsure(self.launch.deepspeed_problem)
        theirs = {one.key: one for one in self.launch.deepspeed}
        theirs |= {one.key.removeprefix("deepspeed_config."): one for one in self.launch.accelerate}
        for name, key in DEEPSPEED.keys.items():
            if not (one := theirs.get(key.name)) or one.value in ("auto", "null"):
                continue
            value = self.values.setdefault(name, Value(key, one.value))
            if value.text != one.value:
                raise Unsure(f"`{one.key}` in {one.place} is {one.value}, not {value.text}.")
            value.is_assumed = False
            # A default must be set for the framework too.
            value.places += [one] if value.places or value.key is key else [ADDED, one]

    def _check(self) -> None:
        keys, values = self.row.keys, self.values
        is_derived = "whole" in values and bool(self.launch.deepspeed)
        given = {name for name, value in values.items() if any(not p.file for p in value.places)}
        if self.launch.unread and not ("batch" in given and given & {"accumulate", "whole"}):
            raise Unsure(f"{self.launch.unread} {_STATE_BOTH}")
        for key in (keys[name] for name in ("batch", "accumulate") if name in keys.keys() - values):
            if key.default and self._is_set_in_script(key):
                raise Unsure(f"{self.launch.script.name} sets `{key.name}` itself. {_STATE_IT}")
        if "batch" not in values and not is_derived:
            read = dict.fromkeys(one.place for one in self.launch.settings if one.file)
            where = " or ".join(("the command", *read)) if len(read) < 4 else "any file"
            what = "batch size" if self.row.is_open else f"`{keys['batch'].name}`"
            raise Unsure(f"No {what} was found in {where}. {_STATE_IT}")
        if not (self.row.is_open or values.keys() & {"accumulate", "whole"}):
            raise Unsure(f"No `{keys['accumulate'].name}` was found. {_STATE_IT}")
        if blocker := self.blocker(keys["batch"]):
            raise Unsure(f"`{blocker.key}` in {blocker.place} decides the batch size.")


def _is(setting: Setting, name: str, row: Framework) -> bool:
    *parents, last = setting.key.split(".")
    if setting.key == name:
        return len(name) > 1 or not setting.file
    is_own = row.is_open and last == name and len(name) > 2
    return is_own and frameworks.NOT_TRAINING.isdisjoint("_".join(parents).split("_"))


def _abbreviates(option: Setting, key: str, source: str) -> bool:
    """Whether argparse would take the option for `key`, as `--batch` for `--batch_size`."""
    is_start = re.match(rf"{re.escape(option.key)}\w+$", key) and option.written.startswith("--")
    return bool(is_start) and not re.search(rf"""{re.escape(option.written)}["']""", source)


def _followed(setting: Setting, latest: dict[str, Setting]) -> Setting:
    """The setting that an interpolation such as `${train.batch}` leads to."""
    for _ in range(_LONGEST_CHAIN):
        if (match := re.fullmatch(r"\$\{([\w.]+)\}", setting.value)) and setting.file:
            setting = latest.get(match[1].lower(), setting)
    return setting
