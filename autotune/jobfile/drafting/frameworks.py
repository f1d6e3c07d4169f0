"""What `init` knows of training frameworks: a row each, with its keys and their defaults.

Keys are written with `_`, and the command line may have `-` in its place. A row's comment names the
release whose source it follows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

EITHER = {"true": "false", "false": "true"}
_ON = {"false": "true"}


@dataclass(frozen=True)
class Key:
    """One setting of a framework."""

    names: str  # Separated by spaces, the most telling first. The first is the one to add.
    default: str | None = None  # None where a script chooses its own.
    other: Mapping[str, str] = field(default_factory=dict)  # What to try, by today's value.
    unless: str = ""  # Keys that rule out a change of this one, if they are switched on.

    @property
    def name(self) -> str:
        return self.names.split()[0]


@dataclass(frozen=True)
class Framework:
    """How to recognise one framework, and its `keys` by the parameter that each becomes.

    `whole` is the samples of a step over all ranks, where the framework derives the accumulation.
    """

    name: str
    keys: Mapping[str, Key]
    programs: str = ""  # Words of the command that tell this framework.
    marks: str = ""  # Keys that tell it.
    script: str = ""  # A pattern in the script that tells it.
    style: Literal["dashes", "overrides"] = "dashes"  # `--key value`, or `key=value`.
    # The script names its own keys, so they are matched by their last part.
    is_open: bool = False
    # Files and options count from left to right. Elsewhere an option beats every file.
    is_in_order: bool = False
    splits: str = ""  # Keys with the number of GPUs that share one batch.
    numerics: str = ""  # Options that change the numbers, which are only suggested.


# From transformers 5.23 the second name is the preferred one. Every release takes the first.
_CHECKPOINTING = "gradient_checkpointing activation_checkpointing"
_TRAINER = {
    "batch": Key("per_device_train_batch_size", "8", unless="auto_find_batch_size"),
    "accumulate": Key("gradient_accumulation_steps", "1"),
    "checkpointing": Key(_CHECKPOINTING, "false", EITHER),
    "workers": Key("dataloader_num_workers", "0"),
    "pinned": Key("dataloader_pin_memory", other=_ON),
    "optimizer": Key("optim", other={"adamw_torch": "adamw_torch_fused"}),
    "compile": Key("torch_compile", "false", _ON),
}
_MICRO_BATCH = (
    "micro_batch_size micro_batch train_micro_batch_size_per_gpu device_train_microbatch_size "
    "microbatch device_batch_size mini_batch_chunk_size"
)
_BATCH = "train_batch_size batch_size batchsize batch"
_OWN = {
    "batch": Key(
        f"per_device_train_batch_size {_MICRO_BATCH} {_BATCH} per_device_batch_size "
        "per_gpu_train_batch_size batch_size_per_gpu mini_batch_size minibatch_size train_batch "
        "bsz bs b"
    ),
    "accumulate": Key(
        "gradient_accumulation_steps accumulate_grad_batches gradient_accumulation "
        "grad_accumulation_steps grad_accumulation grad_accum_steps grad_accum gradient_accum "
        "accumulation_steps accumulation accumulate_steps accumulate accum_steps accum_iter "
        "accum_iters accum_freq accum_count accum grad_accumulation_factor "
        "gradient_accumulate_every accumulative_counts update_freq"
    ),
    "whole": Key(
        "global_batch_size global_train_batch_size total_batch_size effective_batch_size "
        f"global_batch {_BATCH} mini_batch_size"
    ),
    "checkpointing": Key(
        "gradient_checkpointing use_gradient_checkpointing grad_checkpointing checkpointing "
        "activation_checkpointing use_activation_checkpointing use_checkpointing "
        "checkpoint_activations",
        other=EITHER,
    ),
    "workers": Key("num_workers dataloader_num_workers num_worker_per_gpu workers"),
    "pinned": Key("pin_memory dataloader_pin_memory pin_mem", other=_ON),
    "optimizer": Key("fused", other=_ON),
    "compile": Key("compile torch_compile", other=_ON),
}
# Where one of these keys of Lightning, TRL and GluonTS is a whole number, it counts micro-batches.
IN_BATCHES = (
    "limit_train_batches overfit_batches val_check_interval steps_per_generation "
    "num_batches_per_epoch"
)
# Accelerate's keys with the number of GPUs that share one batch.
SPLITS = tuple(f"parallelism_config_{kind}_size" for kind in ("tp", "cp", "sp"))
# Beside one of these, a plain batch size is the samples of a step.
MICRO_BATCHES = _MICRO_BATCH.split()
# A key below one with such a word, as in `val_loader.batch_size`, is not the training's.
NOT_TRAINING = {"eval", "evaluation", "val", "valid", "validation", "test", "predict", "inference"}
# Patterns for a name that has to do with accumulation, and for a key that turns on checkpointing.
ACCUMULATES = (
    r"(?i)grad[a-z]*[_-]?accum|(?<!eval.)accum[a-z]*[_-](?:step|iter|grad|batch|count)|--accum"
)
CHECKPOINTS = r"(?:grad|gradient|activation)_checkpointing$"

# Options whose value is the job's settings file. The first stands for no option, and it and
# the second count only before a name that ends as such a file's does. Other JSON files are data.
FILE_OPTIONS = ("", "c", "config", "config_file", "job.config_file", "cfg", "conf", "settings")

PLAIN = Framework("the script", _OWN, is_open=True)

FRAMEWORKS = (
    Framework(  # 0.9. It checkpoints unless told not to, whatever `gradient_checkpointing` says.
        "LLaMA-Factory",
        _TRAINER
        | {
            "accumulate": replace(
                _TRAINER["accumulate"], unless="galore_layerwise apollo_layerwise"
            ),
            "checkpointing": Key("gradient_checkpointing", other={"true": "false"}),
            "no_checkpointing": Key("disable_gradient_checkpointing", "false", EITHER),
        },
        programs="llamafactory-cli lmf llamafactory.cli",
        marks="finetuning_type disable_gradient_checkpointing",
        numerics="bf16 tf32",
    ),
    Framework(  # 0.18
        "Axolotl",
        _TRAINER
        | {
            "batch": Key("micro_batch_size", unless="auto_find_batch_size batch_size"),
            "accumulate": Key("gradient_accumulation_steps"),
            "checkpointing": Key(
                "gradient_checkpointing", "false", EITHER, "activation_offloading"
            ),
            "workers": Key("dataloader_num_workers"),
            "optimizer": replace(_TRAINER["optimizer"], names="optimizer"),
        },
        programs="axolotl axolotl.cli.train",
        marks="sequence_len sample_packing",
        splits="tensor_parallel_size context_parallel_size",
        numerics="bf16 tf32",
    ),
    Framework(  # 4.6. It works out an accumulation that is not stated.
        "ms-swift",
        _TRAINER
        | {
            "batch": replace(_TRAINER["batch"], default="1"),
            "accumulate": Key("gradient_accumulation_steps"),
            "checkpointing": Key("gradient_checkpointing", "true", EITHER),
            "workers": Key("dataloader_num_workers", "1"),
        },
        programs="swift",
        splits="sequence_parallel_size",
        numerics="tf32",
    ),
    Framework(  # 0.7
        "torchtune",
        {
            "batch": Key("batch_size"),
            "accumulate": Key("gradient_accumulation_steps", unless="optimizer_in_bwd"),
            "checkpointing": Key(
                "enable_activation_checkpointing", "false", EITHER, "enable_activation_offloading"
            ),
            "optimizer": Key("optimizer.fused", other=_ON),
            "compile": Key("compile", "false", _ON),
        },
        programs="tune",
        marks="model._component_ enable_activation_checkpointing",
        style="overrides",
        splits="tensor_parallel_dim context_parallel_dim",
    ),
    Framework(  # 0.2, the last with TOML files.
        "torchtitan",
        {
            "batch": Key("training.local_batch_size", "8", unless="training.batch_size"),
            "whole": Key("training.global_batch_size", "-1"),
            "checkpointing": Key(
                "activation_checkpoint.mode",
                "selective",
                {"full": "selective none", "selective": "none full", "none": "selective full"},
            ),
            "workers": Key("training.dataloader.num_workers"),
            "pinned": Key("training.dataloader.pin_memory", other=_ON),
            "optimizer": Key(
                "optimizer.implementation", other={"for-loop": "fused", "foreach": "fused"}
            ),
            "compile": Key("compile.enable", "false", _ON),
        },
        programs="torchtitan.train",
        marks="training.local_batch_size job.dump_folder",
        splits=" ".join(
            f"parallelism.{kind}_parallel_degree" for kind in ("tensor", "pipeline", "context")
        ),
    ),
    Framework(  # 1.20. It has checkpointed by default since 0.22.
        "TRL",
        _TRAINER | {"checkpointing": Key(_CHECKPOINTING, "true", EITHER)},
        programs="trl",
        marks="dataset_text_field dataset_train_split dataset_num_proc packing use_peft "
        "assistant_only_loss completion_only_loss num_generations max_completion_length",
        script=r"(?m)^\s*(from|import) trl\b",
        numerics="tf32",
    ),
    Framework(  # transformers 5
        "Transformers", _TRAINER, marks="per_device_train_batch_size", numerics="bf16 tf32"
    ),
    Framework(  # 2.6
        "Lightning",
        _OWN | {"accumulate": Key("trainer.accumulate_grad_batches", "1")},
        programs="fit",
        marks="seed_everything trainer.accelerator trainer.devices trainer.accumulate_grad_batches",
        script=r"\bLightningCLI\b",
        is_open=True,
        is_in_order=True,
        numerics="trainer.precision",
    ),
)

# Its file lies beside any of the rows above, and must agree with it. Any two keys give the third.
DEEPSPEED_OPTIONS = ("deepspeed", "deepspeed_config")
DEEPSPEED = Framework(
    "DeepSpeed",
    {
        "batch": Key("train_micro_batch_size_per_gpu"),
        "accumulate": Key("gradient_accumulation_steps"),
        "whole": Key("train_batch_size"),
    },
)
