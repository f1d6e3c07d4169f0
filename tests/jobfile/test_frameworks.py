"""`init` finds today's values as each framework would, or says why it cannot."""

import pytest

from autotune import jobfile
from autotune.errors import BadInput
from autotune.jobfile.drafting import job_draft

BATCH, ACCUMULATE = "per_device_train_batch_size", "gradient_accumulation_steps"
FILES = {
    "sft.yaml": f"{BATCH}: 2\n{ACCUMULATE}: 16\ngradient_checkpointing: true\n",
    "trl.yaml": f"{BATCH}: 2\ndataset_text_field: text\ndataloader_num_workers: 16\n",
    "new.yaml": f"{BATCH}: 2\nactivation_checkpointing: true\noptim: adamw_torch\n",
    "factory.yaml": f"finetuning_type: lora\n{BATCH}: 1\n{ACCUMULATE}: 4\n",
    "axolotl.yml": f"sequence_len: 64\nmicro_batch_size: 2\n{ACCUMULATE}: 2\n",
    "tune.yaml": f"batch_size: 4\n{ACCUMULATE}: 2\nenable_activation_checkpointing: True\n"
    "enable_activation_offloading: True\ncompile: False\n",
    "titan.toml": "[training]\nlocal_batch_size = 2\n[parallelism]\ntensor_parallel_degree = 2\n",
    "ds.json": '{"train_batch_size": 32, "train_micro_batch_size_per_gpu": 4}',
    "micro.json": '{"train_micro_batch_size_per_gpu": 2}',
    "whole.json": '{"train_batch_size": 32}',
    "fixed.json": f'{{"train_micro_batch_size_per_gpu": 2, "{ACCUMULATE}": "auto"}}',
    "gpus.yaml": "num_processes: 8\nnum_machines: 2\n",
    "fit.yaml": "trainer: {devices: [0, 1]}\ndata: {init_args: {batch_size: 8}}\n",
    "more.yaml": "data: {init_args: {batch_size: 4}}\n",
    "cli.py": "LightningCLI()",
    "part.yaml": "accumulate_grad_batches: 2\n",
    "whole.yaml": "trainer: {accumulate_grad_batches: 4}\ndata: {batch_size: 4}\n",
    "conf/parts.yaml": "data: loader.yaml\n",
    "conf/loader.yaml": "batch_size: 8\n",
    "loop.py": f"p.add_argument('--{BATCH}'); p.add_argument('--{ACCUMULATE}', default=4)",
    "none.yaml": "data: null\n",
    "own.py": "parser.add_argument('--gradient_accumulation_steps', default=4)\n",
    "plain.py": "parser.add_argument('--grad-accum', default=FOUR)\n",
    "short.py": "p.add_argument('-b', '--beams'); p.add_argument('--batch-size', '-n')\n"
    "p.add_argument('-j', '--workers')",
    "literal.py": "group.add_argument('-ga', '--grad-accum', help='Passes.', default=4)\n",
    "shared.py": "grad_accum //= world_size\nloss = loss / grad_accum\n",
    "scaled.py": "loss = loss / grad_accum\n",
    "four.py": "Trainer(devices=4)\n",
    "split.py": "size = args.batch_size // world_size\n",
    "ratio.py": "scale = batch_size / global_batch_size\n",
    "submit.py": "import submitit\n",
    "context.yaml": "num_processes: 4\nparallelism_config: {parallelism_config_cp_size: 2}\n",
    "told.py": '"""Try --gradient_accumulation_steps 8."""\n',
    "steps.yaml": "trainer: {callbacks: [{class_path: GradientAccumulationScheduler}]}\n",
    "ray.yaml": f"finetuning_type: lora\n{BATCH}: 1\nray_num_workers: 4\n",
    "fsdp.yml": f"micro_batch_size: 2\n{ACCUMULATE}: 1\n"
    "fsdp_config: {activation_checkpointing: true}\n",
    "conf/same.yaml": "bs: 4\nbatch_size: ${bs}\ngrad_accum: ${bs}\n",
    "app.py": "@hydra.main(config_path='conf', config_name='main')\ndef main(cfg): pass\n",
    "conf/main.yaml": "defaults: [_self_, data: small, trainer: cpu, trial: null, optional x: y]\n",
    "conf/data/small.yaml": "batch_size: 4\nval: {batch_size: 64}\n",
    "conf/data/large.yaml": "defaults: [small]\nbatch_size: ${size}\n",
    "conf/trainer/cpu.yaml": "accelerator: cpu\n",
    "conf/trial/big.yaml": "# @package _global_\ndefaults: [override /data: large]\nsize: 16\n",
}


@pytest.fixture
def init(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def run(line, folder=tmp_path, goal="speed"):
        text, notes = job_draft.draft([line], tmp_path, folder, goal)
        (folder / "job.yaml").write_text(text)
        return jobfile.load(folder / "job.yaml"), " ".join(notes)

    return run


@pytest.mark.parametrize(
    ("line", "samples", "today"),
    [
        ("python t.py --config sft.yaml", 32, "batch=2 accumulate=16 checkpointing=true workers=0"),
        (f"python t.py --config sft.yaml --{BATCH} 4", 64, "batch=4 accumulate=16"),
        ("accelerate launch --config_file gpus.yaml t.py --config=sft.yaml", 256, "batch=2"),
        ("python t.py --config trl.yaml", 2, "batch=2 accumulate=1 checkpointing=true"),
        ("trl sft --model_name_or_path m", 8, "batch=8 accumulate=1 checkpointing="),
        ("python t.py --batch_size 4 --update_freq 4", 16, "batch=4 accumulate=4"),
        ("python t.py --batch_size 16 --microbatch 2", 16, "batch=2"),
        ("python t.py --mini_batch_size 16 --mini_batch_chunk_size 2", 16, "batch=2"),
        ("python t.py -b 4 optim_wrapper.accumulative_counts=8", 32, "batch=4 accumulate=8"),
        (f"NPROC_PER_NODE=2 swift sft --{ACCUMULATE} 8", 16, "batch=1 accumulate=8 checkpointing="),
        ("python t.py new.yaml", 2, "checkpointing=true optimizer=adamw_torch"),
        (f"lmf train factory.yaml {ACCUMULATE}=8", 8, "accumulate=8 no_checkpointing=false"),
        ("CUDA_VISIBLE_DEVICES=0,1 llamafactory-cli train factory.yaml", 8, "batch=1"),
        ("axolotl train axolotl.yml --micro-batch-size 4", 8, "batch=4 checkpointing=false"),
        ("tune run --nproc_per_node 2 r --config tune.yaml", 16, "batch=4 compile=false"),
        (
            "torchrun --nproc_per_node 8 -m torchtitan.train --job.config_file titan.toml",
            8,
            "batch=2 checkpointing=selective",
        ),
        ("deepspeed --num_gpus 2 t.py --deepspeed --deepspeed_config ds.json", 32, "batch=4"),
        ("deepspeed --num_gpus 2 t.py --deepspeed_config whole.json", 32, "batch=16"),
        ("deepspeed t.py --deepspeed_config micro.json", 2, "batch=2 accumulate=1"),
        ("python t.py --config sft.yaml --deepspeed gone.json", 32, "batch=2 accumulate=16"),
        ("python t.py fit -c fit.yaml", 16, "batch=8 accumulate=1"),
        ("python t.py fit --data.batch_size 2 -c fit.yaml -c more.yaml", 8, "batch=4"),
        ("python t.py fit --data.batch_size=2 --trainer.devices 4", 8, "batch=2 accumulate=1"),
        ("python cli.py fit --config whole.yaml --trainer part.yaml", 8, "accumulate=2"),
        ("python cli.py fit -c whole.yaml -c conf/parts.yaml", 32, "batch=8 accumulate=4"),
        ("export BATCH_SIZE=2; python t.py --grad_accum 4 | tee log", 8, "batch=2 accumulate=4"),
        ("make train BATCH_SIZE=2 GRAD_ACCUM=4", 8, "batch=2 accumulate=4"),
        ("python app.py", 4, "batch=4 accumulate=1"),
        ("python app.py trial=big", 16, "batch=16"),
        ("python t.py data.batch_size=4 +trainer.accumulate_grad_batches=8", 32, "accumulate=8"),
        (f"python t.py --{BATCH} 2 --grad_accum 8", 16, "batch=2 accumulate=8"),
        (f"python told.py --{BATCH} 2", 2, "batch=2 accumulate=1"),
        ("deepspeed --include localhost:0,1 t.py --config sft.yaml", 64, "batch=2"),
        ("litgpt finetune --devices 4 --train.micro_batch_size 2", 8, "batch=2"),
        ("python t.py device_train_microbatch_size=8 global_train_batch_size=64", 64, "batch=8"),
        ("python t.py --gpus 3, --gpu 2 -b 2", 2, "batch=2"),
        ("python literal.py -b 2", 8, "batch=2 accumulate=4"),
        ("python t.py --batch-size 8 --accum-freq 2", 16, "batch=8 accumulate=2"),
        ("torchrun --nproc_per_node 2 ratio.py --batch_size 4", 8, "batch=4"),
        (
            "accelerate launch --config_file context.yaml t.py -b 4 --grad_accum 2",
            *(16, "batch=4 accumulate=2"),
        ),
        (
            "lmf train factory.yaml galore_layerwise=true gradient_accumulation_steps=1",
            *(1, "batch=1 no_checkpointing=false workers=0"),
        ),
        ("python literal.py -b 8 -ga 2", 16, "batch=8 accumulate=2"),
        ("python short.py -b 1 -n 8 -j 2", 8, "batch=8 workers=2"),
        ("python shared.py -b 2 --grad_accum 4", 8, "batch=2 accumulate=4"),
        ("torchrun --nproc_per_node 2 scaled.py -b 2 --grad_accum 4", 16, "accumulate=4"),
        ("python t.py -b 64 | tee -a log", 64, "batch=64"),
        ("python t.py -b 2 2> log --grad_accum 4", 8, "batch=2 accumulate=4"),
        ("cat <<E\npython t.py -b 8\nE\npython t.py -b 2", 2, "batch=2"),
        ("python t.py --data.val.batch_size 32 --data.train.batch_size 4", 4, "batch=4"),
        ("python t.py --batch_size 16 --train_batch_size 4", 4, "batch=4"),
        ("python t.py --batch-size 16 --batch-size '4'", 4, "batch=4"),
    ],
)
def test_todays_point_is_the_job_as_it_is(init, line, samples, today):
    job, _ = init(line)
    assert job.samples == samples
    assert {tuple(pair.split("=")) for pair in today.split()} <= set(job.grid.today)
    first = job.at(job.grid.today)
    assert first.command == line
    for name, file in job.originals.items():
        added = file.changed(first.files[name]).values.items() - file.values.items()
        assert not added


@pytest.mark.parametrize(
    ("line", "command", "files"),
    [
        (
            f"python -m trl.cli sft --{BATCH} 2",
            f"python -m trl.cli sft --{BATCH} 1 --{ACCUMULATE} 2 --gradient_checkpointing=false",
            {},
        ),
        (
            f"trl sft --{BATCH} 2",
            f"trl sft --{BATCH} 1 --{ACCUMULATE} 2 --gradient_checkpointing=false",
            {},
        ),
        (
            f"trl sft --{BATCH} 1 --{ACCUMULATE} 1 --gradient_checkpointing",
            f"trl sft --{BATCH} 1 --{ACCUMULATE} 1 --gradient_checkpointing=false",
            {},
        ),
        (f"python t.py {BATCH}=1", f"python t.py {BATCH}=8", {}),
        ("python literal.py -b 2", "python literal.py -b 8 --grad-accum 1", {}),
        (f"python loop.py --{BATCH} 2", f"python loop.py --{BATCH} 8 --{ACCUMULATE} 1", {}),
        (
            "python literal.py -b 2 --trainer.limit_train_batches 160 --val_check_interval 0.5",
            "python literal.py -b 8 --grad-accum 1 --trainer.limit_train_batches 40 "
            "--val_check_interval 0.5",
            {},
        ),
        ("python t.py fit --batch 1", "python t.py fit --batch 8", {}),
        (
            "python app.py data.batch_size=2",
            "python app.py data.batch_size=1",
            {"conf/trainer/cpu.yaml": {"accumulate_grad_batches": "2"}},
        ),
        (
            f"python t.py --{BATCH} 2 --deepspeed fixed.json",
            f"python t.py --{BATCH} 1 --{ACCUMULATE} 2 --gradient_checkpointing "
            "--deepspeed fixed.json",
            {"fixed.json": {"train_micro_batch_size_per_gpu": "1"}},
        ),
        (
            "tune run r --config tune.yaml",
            "tune run r --config tune.yaml",
            {"tune.yaml": {"batch_size": "8", ACCUMULATE: "1", "compile": "true"}},
        ),
    ],
)
def test_another_point_is_written_in_the_jobs_own_syntax(init, line, command, files):
    job, _ = init(line)
    last = job.at(job.grid.points[-1])
    assert (last.command, last.files) == (command, files)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("python t.py", "No batch size was found in the command"),
        ("python t.py --config gpus.yaml", "in the command or gpus.yaml"),
        (f"python t.py --config gone.yaml --{BATCH} 4", "gone.yaml: cannot read it"),
        ("tune run r --config llama/1B batch_size=2", "llama/1B is not named as"),
        ("python t.py big.py --batch_size=12", "Python files are not read"),
        ("python t.py fit -c fit.yaml -c none.yaml", "No batch size was found"),
        ("""python cli.py fit -c fit.yaml --data '{"batch_size": 2}'""", "settings as text"),
        ("bash run.sh", "run.sh is a shell script"),
        ("make train BATCH_SIZE=2", "`make` runs a recipe"),
        ("bash -lc 'python t.py -b 2'", "`bash` is given a script as text"),
        ("export BS=2 && python t.py --batch-size $BS --grad-accum 4", "is no plain number"),
        (f"python t.py --config sft.yaml --{ACCUMULATE} $N", "is no plain number"),
        (f"python own.py --{BATCH} 4", f"own.py sets `{ACCUMULATE}` itself"),
        ("python t.py a.batch_size=2 b.batch_size=4", "may each be the training's"),
        ("python t.py --config sft.yaml --config factory.yaml", "either may win"),
        (f"python t.py --{BATCH} 4 --deepspeed fixed.json", "in fixed.json is 2, not 4"),
        ("python t.py --config sft.yaml --auto_find_batch_size", "decides the batch size"),
        ("python t.py -b 2 --devices 4", "`--devices` in the command may choose the GPUs"),
        ("python t.py -b 2 --devices 0,1", "`--devices` in the command may choose the GPUs"),
        ("python t.py -b 2 --gpus 4", "`--gpus` in the command may choose the GPUs"),
        ("python t.py -b 2 --gpu-ids 0 1", "`--gpu-ids` in the command may choose the GPUs"),
        ("yolo train batch=16 device=0,1", "`device` in the command may choose the GPUs"),
        ("python t.py -b 4 optim.accum_batches=8", "has `optim.accum_batches`"),
        (f"swift sft --{BATCH} 1", f"No `{ACCUMULATE}` was found"),
        ("deepspeed --num_gpus 3 t.py --deepspeed_config ds.json", "32 is no multiple of 3"),
        ("python app.py data=huge", "`data/huge` is no file"),
        ("python a.py --batch 2 && python b.py --batch 4", "Several commands"),
        ("python plain.py --batch-size 8", "plain.py has `--grad-accum`"),
        ("python plain.py -b 8", "Add its option to the command, with today's value."),
        ("python submit.py -b 1", "submits the job elsewhere"),
        ("python t.py -b 2 --multiprocessing-distributed", "Set `gpus`"),
        (f"CUDA_VISIBLE_DEVICES=0,1 python t.py --{BATCH} 4", "Set `gpus`"),
        ("python short.py -b 1", "No batch size was found"),
        ("python literal.py -b 8 -c gpus.yaml", "literal.py has `--grad-accum`"),
        ("torchrun --nproc_per_node 2 shared.py -b 2 --grad_accum 4", "divides `grad_accum`"),
        ("python t.py fit -c fit.yaml -c steps.yaml", "has `GradientAccumulationScheduler`"),
        (f"accelerate launch --{ACCUMULATE} 4 t.py --{BATCH} 4", "may or may not decide"),
        ("trl sft --config sft.yaml --per_device_train_batch 4", "may or may not decide"),
        ("trl sft --config sft.yaml --accelerate_config zero3", "Set `gpus`"),
        ("deepspeed --exclude localhost:0 t.py --config sft.yaml", "Set `gpus`"),
        ("lmf train ray.yaml", "Set `gpus`"),
        ("python four.py --batch_size 4", "four.py sets `devices` itself"),
        ("torchrun --nproc_per_node 2 split.py --batch_size 4", "for each GPU, or for them all"),
        ("python app.py +data._target_=gone.Data +trainer.devices=4", "or for them all"),
        ("python app.py -cn same", "`bs` in same.yaml gives two settings"),
    ],
)
def test_it_drafts_no_guess(init, line, cause):
    with pytest.raises(BadInput, match="Run `init` again") as refusal:
        init(line)
    assert cause in str(refusal.value)
    job, notes = init(line, goal=None)
    assert (job.parameters, job.command) == ({}, line)
    assert "parameters" not in notes
    assert ("Set `gpus`" in notes) == ("Set `gpus`" in str(refusal.value))


def test_among_many_batch_sizes_those_near_todays_are_listed(init):
    job, _ = init("python t.py --device-batch-size 16 --total-batch-size 65536")
    assert sorted(int(dict(one)["batch"]) for one in job.grid.points) == [2**n for n in range(10)]


def test_the_notes_use_the_job_files_names_and_say_that_compiling_is_slow(init):
    _, notes = init("python t.py -b 2 --grad-accum 4 --compile=False")
    assert "batch=2 (-b in the command), accumulate=4 (--grad-accum in the command)" in notes
    assert "`compile` on can take minutes" in notes


def test_checkpointing_that_another_key_turns_on_is_not_called_off(init):
    job, notes = init("axolotl train fsdp.yml")
    assert list(job.parameters) == ["batch", "accumulate"]
    assert "`fsdp_config.activation_checkpointing` in fsdp.yml may or may not" in notes


def test_files_are_named_from_the_job_files_folder_and_some_levers_only_suggested(init, tmp_path):
    job, notes = init("python t.py --config sft.yaml", tmp_path / "conf")
    assert list(job.files) == ["../sft.yaml"]
    assert f"accumulate=16 ({ACCUMULATE} in sft.yaml)" in notes
    assert "`torch_compile`" in notes and "change the numbers: `bf16`, `tf32`" in notes


@pytest.mark.parametrize("stated", ["", "global_batch_size = -1\n"])
def test_torchtitans_global_batch_is_set_only_with_another_batch(init, tmp_path, stated):
    (tmp_path / "titan.toml").write_text(f"[training]\nlocal_batch_size = 2\n{stated}")
    job, _ = init("torchrun --nproc_per_node 4 -m torchtitan.train --job.config_file titan.toml")
    edits = (job.at(point).real_files["titan.toml"] for point in job.grid.points)
    assert {
        (one["training.local_batch_size"], one.get("training.global_batch_size")) for one in edits
    } == {("2", None), ("1", "8")}
    assert set(job.grid.samples.values()) == {8}
