"""The command line. Each command is the function of the same name in its own module.

Those modules import their heavy parts inside the function, so that `--help` stays quick.
"""

import importlib
import io
import signal
import sys
from types import FrameType
from typing import Annotated, NoReturn

import typer

from autotune import __version__
from autotune.errors import AutotuneError, JobBroken
from autotune.outputs import wrapping
from autotune.trials.secrets import redact

COMMANDS = (
    "diagnose",
    "init",
    "search",
    "run",
    "patch",
    "export",
    "verify",
    "record",
    "replay",
    "ui",
    "doctor",
)

# Everything after the first plain word belongs to the user's command.
_TAKES_A_COMMAND = {name: {"allow_interspersed_args": False} for name in ("init", "record")}


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"autotune {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Autotune helps PyTorch jobs that are short of GPU memory, with no change to their code. It
    explains crashes, searches for the batch size and allocator setting that suit a job, and brings
    an allocator that wastes less memory than torch's.

    \b
    Pay for gradient checkpointing only in steps that lack room. No search:
      AUTOTUNE_ALLOC_CONF=backend:vmm,recompute:on_demand python train.py
    Make the job faster:
      autotune init --goal speed -- python train.py --batch-size 8
      autotune search job.yaml
    Make it use less memory:
      autotune init -- python train.py && autotune search job.yaml
    Explain a crash:
      autotune diagnose job.log
    Put only the allocator into a training environment, without Ray and MLflow:
      pip install --no-deps PATH_TO_THE_CLONE nvidia-cuda-crt
    """


def build_app() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        app.command(name, context_settings=_TAKES_A_COMMAND.get(name))(getattr(module, name))
    return app


def main() -> None:
    """Run a command. This is the one place where errors and signals become exit codes."""
    received = []

    def interrupt(number: int, _frame: FrameType | None) -> None:
        received.append(number)
        raise KeyboardInterrupt  # The one exception that passes cleanly through Ray's waits.

    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup
    for number in (signal.SIGINT, signal.SIGTERM, *hang_up):
        signal.signal(number, interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path may hold what the locale cannot print.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build_app()(prog_name="autotune")
    except BaseException as error:
        if received:  # Whatever a library has turned the interruption into.
            _leave("Interrupted. The same command goes on from here.", 128 + received[0])
        if isinstance(error, AutotuneError):
            _leave(f"Error: {error}", error.exit_code)
        if isinstance(error, OSError):
            place = f"{error.filename}: " if error.filename else ""
            _leave(f"Error: {place}{error.strerror or error}", JobBroken.exit_code)
        raise


def _leave(message: str, code: int) -> NoReturn:
    print(wrapping.prose(redact(message), sys.stderr), file=sys.stderr)
    sys.exit(code)
