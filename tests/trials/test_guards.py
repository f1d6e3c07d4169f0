import pytest

from autotune.errors import BadInput
from autotune.trials.local.guards import check_command


@pytest.fixture
def project(tmp_path):
    for name in ("out/checkpoint-500/x", "my runs/v0/last.ckpt", "sub/deep/step_10.pt", "logs/a"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    (tmp_path / "launch.sh").write_text('python train.py \\\n  --output_dir "out" "$@"')
    (tmp_path / "args.yaml").write_text("training:\n  output_dir: out\n")
    (tmp_path / "args.json").write_text('{"output_dir": "out"}')
    (tmp_path / "safe.py").write_text('# output_dir = "out"\nloss = out\nlog_path = "out"')
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        "python train.py --output_dir out",
        "python train.py --output-dir=out; echo done",
        "python train.py --output_dir out --logging_dir {trial_dir}",
        ["python", "train.py", "--trainer.default_root_dir", "my runs"],
        "python train.py checkpoint.save_dir='my runs'",
        "OUTPUT_DIR=out ./train",
        "cd sub && python train.py --ckpt_dir deep",
        ["bash", "-c", "python train.py -o out"],
        "sh launch.sh",
        "python train.py --config=args.yaml",
        "python train.py args.json",
    ],
)
def test_output_to_a_folder_with_checkpoints_is_refused(project, command):
    with pytest.raises(BadInput, match=r"holds the checkpoint.*\{trial_dir\}"):
        check_command(command, project)


@pytest.mark.parametrize(
    "command",
    [
        "python train.py --output_dir {trial_dir} --resume_from_checkpoint out/checkpoint-500",
        "python train.py --model_name_or_path out --output_dir logs",
        "python train.py --output_dir missing --dropout .",
        "sh launch.sh --output_dir {trial_dir}",
        "python safe.py it's",
        f"python {'x' * 5000}.py --output_dir {'x' * 5000}",
    ],
    ids=range(6),
)
def test_other_commands_pass(project, command):
    assert check_command(command, project) is None
