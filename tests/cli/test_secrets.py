import json
import shlex
import subprocess
import textwrap
import time

import pytest
from trial_jobs import PYTHON, WITHOUT_OPTIMIZER, make_spec

from autotune.trials.local.runner import run_trial
from autotune.trials.secrets import HIDDEN, log_redactor, pasteable, redact, shown

KEY = "0123456789abcdef0123"
OTHER_KEY = "fedcba9876543210fedc"
SHELL = {
    "SORT_KEY": "length",
    "CACHE_KEY": "resnet50",
    "MAX_TOKENS": "4096",
    "POSTGRES_PASSWORD": "postgres",
    "RAY_AUTH_MODE": "token",
}


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    for name, value in SHELL.items():
        monkeypatch.setenv(name, value)


def words_of(line, **variables):
    """What a real shell makes of the line, or None if it stops."""
    command = ["env", *(f"{k}={v}" for k, v in variables.items()), "bash", "-c"]
    done = subprocess.run([*command, f"printf '%s\\0' {line}"], capture_output=True, text=True)
    return None if done.returncode else done.stdout.split("\0")[:-1]


@pytest.mark.parametrize(
    ("spelling", "secret"),
    [
        ("--api_key @@", "abc"),
        ("--api-key=@@", "hunter2"),
        ("--pwd @@", "hunter2"),
        ("--pw @@", "hunter2"),
        ("SSHPASS=@@ python", "hunter2"),
        ("LABEL_STUDIO_TOKEN=@@ python", "sunshine"),
        ("--db 'Server=x;Uid=a;Pwd=@@;'", "sunshine"),
        ("--apiKey \\\n  @@", "hunter2"),
        ("--token '@@'", "two words; $more"),
        ('--db-password="@@"', "it's mine"),
        ("'--password=@@'", "two words"),
        ("hf_token=@@", "hunter2"),
        ("+wandb.key=@@", "hunter2"),
        ("WANDB_API_KEY=@@ python", "hunter2"),
        ("export PGPASSWORD=@@; python", "hunter2"),
        ("KEY=${WANDB_API_KEY:-@@}", KEY),
        ("--service_key @@", KEY),
        ("--tracker_token @@", "3f2b8c1e-1234-4abc-9def-123456789012"),
        ("AWS_SECRET_ACCESS_KEY=@@", "/JalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"),
        ("wandb login @@ &&", KEY),
        ("WANDB.API_KEY @@", KEY),
        ("--env=HF_TOKEN=@@", "hunter2"),
        ("--wandb_args project=a,api_key=@@,name=b", "hunter2"),
        ("--wandb_args api_key=@@,name=b", "hunter2"),
        ("""--config '{"api_key": "@@", "sort_key": "length"}'""", "hunter2"),
        ('--config "{\\"password\\":\\"@@\\"}"', "two words"),
        ("sh -c 'HF_TOKEN=@@ python t.py'", "hunter2"),
        ("""sh -c "python t.py --password '@@' --fast" """, "two words"),
        ("--db postgres://me:@@@host/a@b", "p@ss"),
        ("--data https://@@@host/a", KEY),
        ("--data 'https://host/a?token=@@&part=1'", "hunter2"),
        ("-H 'Authorization: Bearer @@'", "hunter"),
        ("-H 'X-Api-Key: @@'", "hunter2-a"),
        ("curl -u me:@@", "hunter2"),
        ("mysql -uroot -p@@ -e 'select 1' && mkdir -pv out", "hunter2"),
        ("--auth=me:@@", "hunter2"),
        ("--bearer @@", KEY),
        ("--smtp-pw @@", "hunter2"),
        ("@@", "hf_" + "aB" * 17),
        ("--with=@@", "sk-proj-" + "aB3" * 12),
        ("# it's --api_key @@\n", "hunter2"),
    ],
)
def test_a_secret_is_hidden_and_nothing_else(spelling, secret):
    line = f"train {spelling} --max_length 512"
    assert shown(line.replace("@@", secret, 1), {}) == line.replace("@@", HIDDEN, 1)
    hide = log_redactor(line.replace("@@", secret, 1), {}, {})
    assert hide(f"got {secret}.") == f"got {HIDDEN if len(secret) > 3 else secret}."


@pytest.mark.parametrize(
    "words",
    [
        "--pad_token reserved_special_0 --eos_token '<|reserved_special_token_250|>'",
        "--max_tokens 4096 --max_length 512 --sort_key length --tokenizer gpt2-medium",
        "SORT_KEY=length data.label_key=seq2seq_target --monitor_key val/loss --keys a,b",
        "PAD_TOKEN=reserved MAX_NEW_TOKEN=4096 NEW_EOS_TOKEN=endoftext",
        "--model resnet50 --model_key efficientnetv2 --db postgres --instance_token sks",
        "--use_auth_token data.csv --hub_token --fast --api_key None --trust_token=True",
        '--api_key $KEY --token "$(cat key)" --password=${PASSWORD} hf_token={token}',
        "--token_file token.txt --private_key ~/.ssh/id_rsa --credentials /etc/team/account",
        "--revision 0123456789abcdef0123456789abcdef01234567 --path runs/0123456789abcdef0123",
        "--data ssh://git@host:22/a --init tcp://host:29500 --forward_pass fused -u a.py",
        "--pass 2 --compat v1alpha2beta3x --tokens 1000000000000000000000000",
        "--prompt 'the secret garden' --note 'token: none of it' it's",
    ],
)
def test_other_words_stay_as_they_are(words):
    line = f"train {words}"
    assert shown(line, {"MODEL": "gpt2-medium"}) == pasteable(line, {}) == line


@pytest.mark.parametrize("secret", ["hunter2", 'it\'s a "b" $c \\ * `d`'])
@pytest.mark.parametrize("words", [["--password", "@@"], ["--password=@@"], ["a.password=@@"]])
def test_a_line_to_paste_takes_the_secret_from_the_shell_or_stops(words, secret):
    command = [word.replace("@@", secret) for word in ("train", *words, "it's", "length")]
    line = pasteable(shlex.join(command), {})
    assert words_of(line, PASSWORD=secret, A_PASSWORD=secret) == command
    assert words_of(line) is None
    assert shlex.split(shown(shlex.join(command), {})) == [
        word.replace(secret, HIDDEN) for word in command
    ]


def test_a_line_to_paste_names_the_variable_that_holds_the_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2-a")
    monkeypatch.setenv("MY_KEY", KEY)
    command = f"echo gpt2-medium $MODEL hunter2-a 'a hunter2-a' \"it's {KEY}\""
    line = pasteable(command, {"MODEL": "gpt2-medium", "MY_KEY": KEY})
    assert "hunter2" not in line and KEY not in line
    said = subprocess.check_output(line, shell=True, text=True)
    assert said == f"gpt2-medium gpt2-medium hunter2-a a hunter2-a it's {KEY}\n"
    assert pasteable("a --hf_token other", {}) == 'a --hf_token "${HF_TOKEN_2:?}"'
    job_env = {"A": "b c", "DB": "db://me:hunter2@host"}
    assert pasteable("a", job_env) == """A='b c' DB="${DB:?}" a"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("http://me:p@ss@host/a@b", "http://me:[redacted]@host/a@b"),
        ("train --hub_token abc --max_tokens 9", "train --hub_token [redacted] --max_tokens 9"),
        (f"wandb:\n  api_key: {KEY}\n", "wandb:\n  api_key: [redacted]\n"),
        ("Namespace(hf_token='abc', key='a')", "Namespace(hf_token='[redacted]', key='a')"),
        (f"wandb_api_key ......... {KEY}", "wandb_api_key ......... [redacted]"),
        ("│ db_password   │ hunter2-a │", "│ db_password   │ [redacted] │"),
        (f"hub_token\t{KEY}", "hub_token\t[redacted]"),
        ("get(url, auth=('bob', 'hunter2'))", "get(url, auth=('bob', '[redacted]'))"),
        ("pad_token ..... <|pad|> | sort_key | length_bucket2", None),
        ("a%2Fb%20c", "[redacted]"),
        ("false, 1, expandable_segments:True", None),
        ("max_length 4096, bad token: expected a secret name, loss/token=2.5", None),
    ],
)
def test_a_message_keeps_all_but_its_secrets(text, expected):
    job_env = {"API_KEY": "a/b c", "TOKENIZERS_PARALLELISM": "false", "USE_AUTH": "1"}
    job_env["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    assert redact(text, job_env) == (expected or text)


@pytest.mark.parametrize("piece", ["key", "key=", "token ", "1a", "://a:", "sk-", "key='"])
def test_a_long_line_takes_no_long_time(piece):
    start = time.process_time()
    redact(piece * 2_000)
    assert time.process_time() - start < 2


def test_a_log_hides_a_wrapped_key_and_the_listed_keys_of_a_settings_file():
    key, listed = "sk-proj-" + "".join(f"aB{n}x" for n in range(27)), "Zq33AbCdEf0123456789AbCd"
    hide = log_redactor("t", {}, {"OPENAI_API_KEY": key}, f"model: resnet50\nkeys:\n- {listed}\n")
    lines = [*textwrap.wrap(key, 48), repr([listed]), "resnet50"]
    assert [hide(line) for line in lines] == [*[HIDDEN] * 3, f"['{HIDDEN}']", "resnet50"]


def test_a_trial_keeps_the_secrets_of_its_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2-token")
    monkeypatch.setenv("DATABASE", "postgres://me:hunter2-word@db/x")
    command = "echo $MY_TOKEN $DATABASE $MINE visible; exit 1"
    result = run_trial(make_spec(tmp_path, command, job_env={"MINE": "hunter2-own"}), tmp_path)
    for text in (result.model_dump_json(), (tmp_path / "trial/log.txt").read_text()):
        assert "hunter2" not in text
        assert "visible" in text


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("keys", "source keys; echo $DB_PASSWORD"),
        ("keys", "export $(cat keys); echo $DB_PASSWORD"),
        (".env", "cut -d= -f2 .en?"),
        (".env.local", "cut -d= -f2 .en?.local"),
    ],
)
def test_a_trial_keeps_the_secrets_of_its_env_files(tmp_path, name, command):
    (tmp_path / name).write_text("DB_PASSWORD=hunter2-word\n")
    result = run_trial(make_spec(tmp_path, f"{command}; exit 1"), tmp_path)
    for text in (result.model_dump_json(), (tmp_path / "trial/log.txt").read_text()):
        assert "hunter2" not in text
        assert HIDDEN in text


@pytest.mark.parametrize(
    ("word", "text", "value"),
    [
        ("c.ini", "[db]\npassword = hunter2-word\n", "hunter2-word"),
        ("@args.txt", "--password\nhunter2-word\n", "hunter2-word"),
        ("c.yaml", "password: 'it''s-hunter2'\n", "it's-hunter2"),
        ("c.json", json.dumps({"password": 'a\\b"hunter2', "b": 1}), 'a\\b"hunter2'),
    ],
)
def test_a_trial_keeps_the_secrets_of_the_files_that_it_names(tmp_path, word, text, value):
    (tmp_path / word.lstrip("@")).write_text(text)
    (tmp_path / "printed").write_text(f"connecting with {value}\n")
    run_trial(make_spec(tmp_path, f"cat printed; false {word}"), tmp_path)
    assert f"connecting with {HIDDEN}\n" in (tmp_path / "trial/log.txt").read_text()


def test_a_search_runs_with_the_keys_and_stores_none(shell):
    rest = "--pad_token reserved_special_0 --max_length 512"
    words = f"--wandb_key {KEY} wandb.api_key={OTHER_KEY} {rest}"
    script = "import os, sys; print(sys.argv, os.environ['HF_TOKEN'])\n"
    shell.write("train.py", f"{script}assert sys.argv[2:] == {words.split()}{WITHOUT_OPTIMIZER}")
    job = {"command": f"{PYTHON} train.py {{v}} {words}", "env": {"HF_TOKEN": "hunter2"}}
    job |= {"gpus": 0, "steps": 6, "parameters": {"v": ["a"]}, "samples_per_step": 4}
    shell.write("job.yaml", json.dumps(job))
    shell.env |= SHELL
    with shell.start("search", "job.yaml", "--out", "runs/run") as process:
        printed = "".join(process.communicate())
    assert process.returncode == 0, printed
    result = json.loads((shell.folder / "runs/run/result.json").read_text())
    assert result["command"].endswith(f"--wandb_key {HIDDEN} wandb.api_key={HIDDEN} {rest}")
    asked = f'--wandb_key "${{WANDB_KEY:?}}" wandb.api_key="${{WANDB_API_KEY:?}}" {rest}'
    assert result["apply"]["commands"][0].endswith(asked)
    log = min(shell.folder.glob("runs/run/trials/*/log.txt")).read_text()
    assert str(rest.split())[1:] in log

    stored = [path for path in shell.folder.rglob("*/*") if path.is_file()]
    assert result["mlflow"]["run_id"] and "mlflow.db" in [path.name for path in stored]
    for secret in (KEY, OTHER_KEY, "hunter2"):
        assert secret not in printed
        assert not [path for path in stored if secret.encode() in path.read_bytes()]


def test_an_error_shows_no_key(shell):
    shell.write("best.env", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True\n")
    error = shell.run("run", "best.env", "--", f"WANDB_API_KEY={KEY}", code=4)
    assert f"WANDB_API_KEY={HIDDEN}`" in error


def test_each_key_of_a_list_is_hidden():
    line = "t --api-keys {} {} train.py --epochs 1234"
    assert shown(line.format(KEY, OTHER_KEY), {}) == line.format(HIDDEN, HIDDEN)
    assert shown("t --db_pass hunter2 train", {}) == f"t --db_pass {HIDDEN} train"


def test_a_password_is_hidden_in_a_log_however_it_was_written():
    password = 'Zq\\62"ä'
    hide = log_redactor([], {}, {"SMTP_PASSWORD": password}, "db:\n  password: |\n    my winter\n")
    assert hide(json.dumps([password, "my winter"])) == json.dumps([HIDDEN, HIDDEN])


def test_a_line_to_paste_gives_its_variables_to_what_follows_a_background_command():
    line = pasteable("true & printenv BATCH", {"BATCH": "16"})
    assert subprocess.check_output(["bash", "-c", line], text=True) == "16\n"


def test_a_known_token_is_asked_for_under_the_name_that_it_had():
    assert pasteable(f"MY_HF_TOKEN=hf_{'a1' * 17} t", {}) == 'MY_HF_TOKEN="${MY_HF_TOKEN:?}" t'
