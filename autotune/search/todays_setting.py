"""The allocator setting that the job has today, and the part of it that a search leaves alone."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from autotune import configs
from autotune.configs import FRACTION, Config
from autotune.jobfile import Job
from autotune.jobfile.job import config_in
from autotune.model.journal import Observation
from autotune.runtime.activate.hook import CONFIG_VARIABLE

# These say how torch places blocks, which is what a search decides anew.
_PLACEMENT = (
    "expandable_segments",
    "large_segment_size_mb",
    "max_split_size_mb",
    "max_non_split_rounding_mb",
    "roundup_power2_divisions",
    "garbage_collection_threshold",
)
# What torch itself reads. Our parser also takes `true`, `on`, `128MiB` and `80%`.
_TORCH_ITEM = re.compile(
    r"[a-z_0-9]+:(True|False|native|cudaMallocAsync|[-+.e0-9]+|\[[0-9>:,]*\])(,|$)|,"
)


@dataclass(frozen=True)
class TodaysSetting:
    config: Config = field(default_factory=lambda: Config(configs.DEFAULT))  # Without `kept`.
    kept: Mapping[str, str] = field(default_factory=dict)  # In every run, and in the export.
    amendment: str = ""  # Says how `config` differs from what the user has, if it does.

    @classmethod
    def of(cls, job: Job, variables: Mapping[str, str] | None = None) -> TodaysSetting:
        """Reads it from `variables`, or else from the job's `env`, or else from this shell."""
        amendment = ""
        if variables is not None:
            config = config_in(variables, "The export")
        else:
            config, amendment = _with_stated_spill(job)
            variables = job.allocator_env or {}
        for_torch = {name: text for name, text in variables.items() if name != CONFIG_VARIABLE}
        searched = {knob for branch in job.space.branches for knob in branch.knobs}
        options = config_in(for_torch, "The environment").options
        kept = {k: v for k, v in options.items() if k not in (*_PLACEMENT, *searched)}
        if "reserve" in config.options.keys() - searched:  # Every allocator has this form of it.
            kept[FRACTION] = str(configs.fraction_in({**variables, CONFIG_VARIABLE: config.text}))
        written = configs.for_torch(variables)
        return cls(without(config, *kept), kept, amendment or _refusal("".join(written.split())))

    @classmethod
    def by_runs(cls, job: Job, runs: Iterable[Observation]) -> TodaysSetting:
        """The setting that these runs saw the job choose for itself, or else the user's."""
        own = next((run.own_setting for run in runs if run.own_setting), None)
        return cls.of(job, configs.environment(configs.parse(own)) if own else None)

    def whole(self, config: Config) -> Config:
        """Adds the kept options to one of torch's settings. A bundled one has no place for them."""
        if config.bundled or not self.kept:
            return config
        options = {"backend": config.backend, **self.kept, **config.options}
        return configs.parse(",".join(f"{key}:{value}" for key, value in options.items()))

    def environment(self, config: Config, fallback: Config | None = None) -> dict[str, str]:
        """The variables for `config`. Where the job has a setting, they must take its place."""
        usual = Config(configs.DEFAULT)
        variables = configs.environment(self.whole(config), self.whole(fallback or usual))
        return variables if self.config == usual else configs.spelt_out(variables)


def without(config: Config, *names: str) -> Config:
    options = {"backend": config.backend, **config.options}
    return Config(",".join(f"{key}:{value}" for key, value in options.items() if key not in names))


def with_its_spill(job: Job) -> Job:
    """The job with the `spill` of its present setting, unless its file states one."""
    is_stated = "spill" in job.model_fields_set
    return job if is_stated else job.model_copy(update={"spill": job.current_config().spill_bytes})


def _with_stated_spill(job: Job) -> tuple[Config, str]:
    """The present setting with the job file's `spill`, and a remark if that changes it."""
    present = config = job.current_config()
    if present.backend == "vmm" and "spill" in job.model_fields_set:
        config = configs.parse(f"{without(present, 'spill')},spill:{job.spill}")
    said = f"Your present setting was given the job file's `spill`, and compared as `{config}`."
    return config, said if config != present else ""


def _refusal(text: str) -> str:
    while text and (match := _TORCH_ITEM.match(text)):
        text = text[match.end() :]
    if not text:
        return ""
    return (
        f"Torch refuses the spelling `{text.partition(',')[0]}` in your present setting, and stops "
        "the job. It takes only True, False and bare numbers. The export has the right spelling."
    )
