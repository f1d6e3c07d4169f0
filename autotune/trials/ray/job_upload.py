"""Sends a job's folder to nodes that lack it, as the working directory of a runtime environment."""

import contextlib
import fnmatch
import json
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from zipfile import ZipFile, ZipInfo

from pathspec import GitIgnoreSpec

from autotune import commands
from autotune.model.runs import TrialSpec
from autotune.trials import secrets
from autotune.trials.local.trial_output import digests

# Workers import from the working directory. One level down, the job's modules shadow nothing.
_INSIDE = "job-folder"
_MODES = "modes.json"  # Ray restores the modes of files, but not those of folders.
_RAYIGNORE = ".rayignore"
_SETTINGS_SUFFIXES = (".sh", ".bash", ".py", ".json", ".yaml", ".yml", ".toml", ".cfg", ".ini")
_LEFT_OUT = [".git", "__pycache__", ".venv", "venv", "mlflow.db*", "**/trials/[0-9]*-*/"]
_CREDENTIALS = """
    .ssh .aws .azure .gcp .gnupg .kube .docker .oci .kaggle .huggingface .config .secrets
    .env .env.* .envrc .deepspeed_env .netrc .git-credentials .pgpass .pypirc .npmrc .s3cfg .boto
    .vault-token .databrickscfg .comet.config .*_history *.p12 *.pfx *.jks *.ppk *.keytab
    credentials.json client_secret*.json kaggle.json secrets.json secrets.toml secrets.yaml
    secrets.yml *api_key *api_key.txt *wandb_key *wandb_key.txt
"""
_CREDENTIAL = re.compile("|".join(map(fnmatch.translate, _CREDENTIALS.split())))
_KEY_FILE_SUFFIXES = ("", ".env", ".pem", ".key", ".json", ".txt")
_KEY_FILE_BYTES = 16 << 10
_MOST_NAMED = 10

_Rule = Callable[[Path], bool]


def root_of(spec: TrialSpec) -> Path:
    """The job's folder, or the one above it that the command changes into."""
    folders = [Path(spec.cwd).resolve()]
    for program, *arguments in commands.programs(spec.command):
        if program in ("cd", "pushd") and arguments:
            folders.append((folders[-1] / os.path.expanduser(arguments[-1])).resolve())  # noqa: PTH111
    return min(each for each in folders if folders[0].is_relative_to(each))


def signature(folders: list[Path]) -> dict[str, str] | None:
    """Digests the scripts and settings directly in `folders`, to compare them between machines."""
    try:
        files = [path for folder in folders for path in folder.iterdir()]
    except OSError:
        return None
    return digests((path for path in files if path.suffix in _SETTINGS_SUFFIXES), folders[0])


@contextlib.contextmanager
def runtime_env(root: Path) -> Iterator[dict[str, Any]]:
    """Packs `root` without its credentials, and yields the runtime environment that holds it."""
    sent, _ = _contents(root)
    with tempfile.TemporaryDirectory(prefix="autotune-") as folder:
        with ZipFile(Path(folder, "job.zip"), "w", strict_timestamps=False) as parcel:
            modes = {}
            for path in sent:
                parcel.write(path, name := str(_INSIDE / path.relative_to(root)))
                if path.is_dir():
                    modes[name] = stat.S_IMODE(path.stat().st_mode) | stat.S_IRWXU
            parcel.writestr(ZipInfo(_MODES), json.dumps(modes))
        yield {"working_dir": parcel.filename}


def notice(root: Path) -> str:
    """Tells the user that `root` was sent, and which credentials were left behind."""
    names = [str(path.relative_to(root)) for path in _contents(root)[1]]
    said = f"The workers lack {root}, so it was sent to them."
    if not names:
        return said
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return (
        f"{said} Left behind as credentials: {', '.join(names[:_MOST_NAMED])}{more}. If the job "
        f"needs one, add a line such as `!{names[0]}` to {root / _RAYIGNORE}."
    )


def as_received(spec: TrialSpec, sent: Path | None) -> TrialSpec:
    """On a worker: the same trial, in the copy of `sent`, whose folders get their modes back."""
    if sent is None:
        return spec
    for name, mode in json.loads(Path(_MODES).read_text()).items():
        with contextlib.suppress(FileNotFoundError):  # A trial may remove what is `writable`.
            Path(name).chmod(mode)

    def moved(text: str) -> str:
        path = Path(text)
        is_sent = path.is_relative_to(sent)
        return str(Path.cwd() / _INSIDE / path.relative_to(sent)) if is_sent else text

    writable = list(map(moved, spec.writable))
    files = {moved(name): text for name, text in spec.files.items()}
    return spec.model_copy(update={"cwd": moved(spec.cwd), "writable": writable, "files": files})


def _contents(root: Path) -> tuple[list[Path], list[Path]]:
    """The files and folders to send, and the credentials to leave behind."""
    asked = {root / line[1:].strip(" /") for line in _lines(root / _RAYIGNORE) if line[:1] == "!"}
    sent, credentials = [root], []

    def visit(folder: Path, rules: list[_Rule]) -> None:
        rules = [*rules, *(_rule(folder, _lines(folder / n)) for n in (".gitignore", _RAYIGNORE))]
        for path in sorted(folder.iterdir()):
            is_asked = not asked.isdisjoint((path, *path.parents))
            is_ignored = not is_asked and any(rule(path) for rule in rules)
            if not is_asked and (_is_named(path, root) or (not is_ignored and _holds_a_key(path))):
                credentials.append(path)
            elif not is_ignored and (path.is_file() or path.is_dir()):
                sent.append(path)
                if path.is_dir():
                    visit(path, rules)
        if sent[-1] == folder != root and any(folder.iterdir()):
            sent.pop()  # An empty copy would pass for the data that was left out.

    visit(root, [_rule(root, _LEFT_OUT)])
    return sent, credentials


def _lines(path: Path) -> list[str]:
    return path.read_text(errors="replace").splitlines() if path.is_file() else []


def _rule(folder: Path, patterns: list[str]) -> _Rule:
    """Matches as a `.gitignore` in `folder` does. As in git, a broken pattern matches nothing."""
    spec = GitIgnoreSpec([])
    for pattern in patterns:
        with contextlib.suppress(ValueError, re.error):
            spec += GitIgnoreSpec.from_lines([pattern])
    return lambda path: bool(patterns and spec.match_file(str(path.relative_to(folder))))


def _is_named(path: Path, root: Path) -> bool:
    """Whether it has the name of a credential, or is a link into one."""
    target = Path(os.path.relpath(os.path.realpath(path), root)).parts if path.is_symlink() else ()
    return any(map(_CREDENTIAL.match, (path.name, *target)))


def _holds_a_key(path: Path) -> bool:
    if path.suffix not in _KEY_FILE_SUFFIXES or not path.is_file():
        return False
    text = path.read_text(errors="replace") if path.stat().st_size <= _KEY_FILE_BYTES else ""
    return secrets.is_in(text, by_name=path.suffix == ".env")
