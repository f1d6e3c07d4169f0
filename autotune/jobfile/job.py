"""The job file: what to run, and what the search may spend on it."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    WithJsonSchema,
)
from pydantic.json_schema import SkipJsonSchema

from autotune import configs
from autotune.errors import BadInput
from autotune.jobfile import space as spaces
from autotune.jobfile import tree
from autotune.jobfile.tree import Node
from autotune.runtime.activate.hook import ALLOCATOR_VARIABLES, CONFIG_VARIABLE
from autotune.units import parse_duration, parse_fraction, parse_size
from autotune.variables import TRIAL_DIR, VARIABLE_NAME

OUTPUT_PLACEHOLDER = "YOUR_OUTPUT_DIR"

_NEAR_TRIAL_DIR = re.compile(r"\$\{trial_dir\}|(?<!\$)\{+ ?(?i:tr(?:ia|ai)l[_ -]?dir) ?\}")


def _from_text(parse: Callable[[str], Any]) -> BeforeValidator:
    def convert(value: Any) -> Any:
        if not isinstance(value, str):
            raise ValueError("expected one value, not a list or a mapping.")
        try:
            return parse(value)
        except BadInput as error:
            raise ValueError(str(error)) from None

    return BeforeValidator(convert)


def _whole_number(text: str) -> int:
    # `1.000` is one in some countries and a thousand in others.
    if not re.fullmatch(r"[+-]?[0-9][0-9_]{0,17}(\.0{1,2})?([eE]\+?[0-9])?", text.strip()):
        raise ValueError(f"expected a whole number such as 40, not `{text[:40]}`.")
    digits, _, power = text.replace("_", "").lower().partition("e")
    return int(digits.partition(".")[0]) * 10 ** int(power or 0)


def _card_size(text: str) -> int:
    size_bytes = parse_size(text)
    if size_bytes < 2**20 and not text.strip()[-1].isalpha():
        raise ValueError(f"`{text}` needs a unit, as in 40GiB.")
    return size_bytes


def _host_size(text: str) -> int:
    return 0 if text.strip().lower() in ("0", "off", "false") else _card_size(text)


def _share(text: str) -> float:
    share = parse_fraction(text)
    if "%" not in text and (share > 1 or text.strip() == "1"):
        raise ValueError(f"`{text}` could mean {share:g}% or {share:.0%}. Write the `%`.")
    return share


def _folder_name(text: str) -> str:
    name = text.strip()
    if name in ("", ".", "..") or "/" in name or not name.isprintable() or len(name.encode()) > 200:
        raise ValueError("must do as a folder's name: no `/`, and at most 200 bytes.")
    return name


def _tag_key(text: str) -> str:
    if not re.fullmatch(r"\w[\w .:-]{0,199}", text) or text.startswith(("mlflow.", "autotune.")):
        raise ValueError(
            "a tag's name holds letters, digits, spaces and `_-.:`, and does not start with "
            "`mlflow.` or `autotune.`."
        )
    return text


_QUANTITY = WithJsonSchema({"type": ["string", "number"]})
_SCALAR = {"type": ["string", "number", "boolean"]}

Count = Annotated[int, _from_text(_whole_number)]
Seed = Annotated[int, Field(ge=0, lt=2**32), _from_text(_whole_number)]
Fraction = Annotated[float, Field(ge=0), _from_text(_share), _QUANTITY]
Size = Annotated[int, Field(gt=0), _from_text(_card_size), _QUANTITY]
Seconds = Annotated[float, Field(gt=0), _from_text(parse_duration), _QUANTITY]
HostSize = Annotated[int, _from_text(_host_size), _QUANTITY]
Word = Annotated[str, WithJsonSchema(_SCALAR)]
Name = Annotated[str, _from_text(_folder_name), WithJsonSchema(_SCALAR)]
Tag = Annotated[str, Field(max_length=5000), WithJsonSchema(_SCALAR)]
Paths = Annotated[
    list[Path],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
]


class Budget(BaseModel, extra="forbid"):
    replays: Count = Field(default=300, ge=1, le=100_000, description="Configurations to screen.")
    trials: Count = Field(
        default=15, ge=1, le=1000, description="Runs of the job, all kinds counted."
    )
    time: Seconds = Field(default=1800.0, description="When to stop starting runs, such as 1h30m.")


class Job(BaseModel, extra="forbid", title="Autotune job"):
    """Needs `command` or `trace`. Paths are relative to the file."""

    command: str | list[Word] | None = Field(
        None, description="The training command. {trial_dir} becomes a scratch folder."
    )
    trace: Path | None = Field(None, description="A trace or snapshot, used without a GPU.")
    steps: Count = Field(40, ge=1, le=1_000_000, description="Optimizer steps in each run.")
    max_steps: Count | None = Field(
        None, ge=1, le=1_500_000, description="The most steps of any run. By default 1.5 x steps."
    )
    space: Annotated[Any, WithJsonSchema({"type": ["string", "object"]})] = Field(
        "default", description="A bundled space (default, torch, pinned), a path, or inline."
    )
    max_slowdown: Fraction = Field(0.01, description="Against the fastest baseline that fits.")
    min_gain: Fraction = Field(0.005, description="What a bundled backend must save over torch.")
    memory_limit: Size | None = Field(None, description="Tune for a card of this size.")
    spill: HostSize = Field(0, description="Host memory that may stand in when the card is full.")
    gpus: Count = Field(1, ge=0, le=64, description="GPUs on each node. 0 rehearses on the CPU.")
    nodes: Count = Field(1, ge=1, le=1024, description="Machines for each run.")
    seed: Seed | None = Field(
        None, description="Seeds Python, NumPy and torch before the job starts."
    )
    env: dict[str, Word] = Field({}, description="Environment variables for the job.")
    writable: Paths = Field([], description="Existing files and folders that trials may change.")
    output_dir: Word | None = Field(
        None, description="Stands for {trial_dir} in the command that a search prints."
    )
    name: Name = Field("", description="Names the run folder and the job in MLflow.")
    experiment: Word | None = Field(None, min_length=1, description="The MLflow experiment.")
    tags: dict[Annotated[str, AfterValidator(_tag_key)], Tag] = Field(
        {}, description="Tags for the search's MLflow run."
    )
    budget: Budget = Field(Budget(), description="What the search may spend.")
    format: Count = Field(1, description="The version of this file's format.")
    path: SkipJsonSchema[Path]

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def step_limit(self) -> int:
        """The most steps that any run may do."""
        return self.max_steps or math.ceil(1.5 * self.steps)

    @property
    def command_line(self) -> str | None:
        return shlex.join(self.command) if isinstance(self.command, list) else self.command

    @property
    def real_command(self) -> str | list[str] | None:
        """The command for the real run, which has no scratch folder."""
        folder = self.output_dir or OUTPUT_PLACEHOLDER
        if isinstance(self.command, list):
            return [word.replace(TRIAL_DIR, folder) for word in self.command]
        return self.command and self.command.replace(TRIAL_DIR, shlex.quote(folder))

    @property
    def real_env(self) -> dict[str, str]:
        folder = self.output_dir or OUTPUT_PLACEHOLDER
        return {key: value.replace(TRIAL_DIR, folder) for key, value in self.trial_env.items()}

    @property
    def trial_env(self) -> dict[str, str]:
        return {key: value for key, value in self.env.items() if key not in ALLOCATOR_VARIABLES}

    def current_config(self) -> configs.Config:
        """The setting that the job would get today, from its `env` or else from this shell."""
        is_own = self.env != self.trial_env
        return config_in(
            self.env if is_own else os.environ,
            f"{self.path}, `env`" if is_own else "The environment",
        )


def config_in(variables: Mapping[str, str], place: str) -> configs.Config:
    """Our variable counts unless it is empty. Torch's older one wins over its newer, even then."""
    torch_names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    names = (CONFIG_VARIABLE,) if variables.get(CONFIG_VARIABLE) else torch_names
    name = next((name for name in names if name in variables), "")
    try:
        return configs.parse(variables.get(name) or configs.DEFAULT)
    except BadInput as error:
        raise BadInput(f"{place}: {name}: {error}") from None


def load(path: str | Path) -> Job:
    """Read a job file. Its `space` comes back as a Space, and its paths absolute."""
    path = Path(path)
    if path.suffix.lower() in (".csv", ".xz", ".gz", ".bz2", ".pickle", ".pkl"):
        raise BadInput(f"{path} looks like a trace. Name it in a job file, as `trace: {path}`.")
    root = tree.read(path)
    if isinstance(root.value, dict) and "format" in root.value:
        spaces.check_version(root.value["format"], "job file")
    given = root.fields([key for key in Job.model_fields if key != "path"], "key")
    nodes = {key: node for key, node in given.items() if node.value is not None}
    if not {"command", "trace"} & set(nodes):
        raise root.error("a job needs `command`, `trace` or both.")
    values = {key: node.plain() for key, node in nodes.items()}
    folder = path.absolute().parent.resolve()
    if "budget" in nodes:
        limits = nodes["budget"].fields(Budget.model_fields, "budget key")
        values["budget"] = {k: node.plain() for k, node in limits.items() if node.value is not None}
        nodes |= {f"budget.{key}": node for key, node in limits.items()}
    if "command" in nodes:
        values["command"] = _command(nodes["command"])
    if "env" in nodes:
        values["env"] = _env(nodes["env"])
    for key in {"command", "env"} & set(nodes):
        _check_placeholders(nodes[key])
    if "trace" in nodes:
        values["trace"] = _trace(nodes["trace"], folder)
    values["space"] = spaces.load(nodes.get("space", Node("default", str(path), 1)), folder)
    try:
        job = Job(**values, path=folder / path.name)
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, error["loc"]))
        cause = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
        node = nodes.get(key) or nodes.get(str(error["loc"][0]), root)
        raise node.error(f"`{key}`: {cause.rstrip('.')}.") from None
    if job.step_limit < job.steps:
        raise nodes["max_steps"].error(f"`max_steps` is below `steps`, which is {job.steps}.")
    job.name = job.name or ((folder.name or "job") if path.stem == "job" else path.stem)
    job.writable = [folder / os.path.expanduser(entry) for entry in job.writable]  # noqa: PTH111
    return job


def _command(node: Node) -> str | list[str]:
    if isinstance(node.value, str) and node.value.strip():
        return node.value.strip()
    if isinstance(node.value, list) and node.value:
        # Without quotes, YAML reads {trial_dir} as a mapping.
        words = [TRIAL_DIR if word == {"trial_dir": None} else word for word in node.plain()]
        if all(isinstance(word, str) for word in words):
            return words
    raise node.error("`command` must be a line of text, or a list of words.")


def _check_placeholders(node: Node) -> None:
    """A misspelt one would become a folder of that name, shared by all trials."""
    for found in _NEAR_TRIAL_DIR.finditer(str(node.plain())):
        if found[0] != TRIAL_DIR:
            raise node.error(f"`{found[0]}` is not filled in. Did you mean `{TRIAL_DIR}`?")


def _env(node: Node) -> dict[str, str]:
    if not isinstance(node.value, dict):
        raise node.error("`env` takes `NAME: value` lines.")
    for name, entry in node.value.items():
        if not VARIABLE_NAME.fullmatch(name):
            raise entry.error("a variable's name holds letters, digits and `_`, then `: `.")
        if not isinstance(entry.value, str):
            raise entry.error(f'`{name}` needs text as its value. Use quotes, or "" for none.')
    return node.plain()


def _trace(node: Node, folder: Path) -> Path:
    if not isinstance(node.value, str):
        raise node.error("`trace` must be one path.")
    path = folder / os.path.expanduser(node.value.strip())  # noqa: PTH111 (never raises)
    if not path.is_file():
        raise node.error(f"the trace {path} does not exist.")
    return path


def json_schema() -> dict[str, Any]:
    schema = Job.model_json_schema()
    schema["anyOf"] = [{"required": ["command"]}, {"required": ["trace"]}]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
