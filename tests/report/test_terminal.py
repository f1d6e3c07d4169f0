"""What a real terminal of 80 columns is sent."""

import contextlib
import os
import pty
import re
import subprocess
import termios

import made_results
import pytest

from autotune.cli.options import say
from autotune.outputs import terminal

PROSE = "A well-known sentence, with `a piece of code` and hyphen-joined words, goes on. " * 4
CONFIG = "backend:vmm,page_size:24MiB,min_page_size:2MiB,stitch_threshold:64MiB,round_cutoff:512KiB"
COMMAND = "printf '[%s]' " + '--per-device-batch 8 \'two  words\' "a \\" b" c\\ d ' * 4


def on_terminal(monkeypatch, show):
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 80))
    monkeypatch.setenv("COLUMNS", "80")
    with (
        os.fdopen(writer, "w") as screen,
        contextlib.redirect_stdout(screen),
        contextlib.redirect_stderr(screen),
    ):
        show()
    sent = b""
    with contextlib.suppress(OSError), os.fdopen(reader, "rb", buffering=0) as source:
        while chunk := source.read(4096):
            sent += chunk
    return re.sub(r"\x1b\[[\d;]*m|\r", "", os.fsdecode(sent))


@pytest.mark.parametrize(
    "result",
    [made_results.measured(CONFIG), made_results.tuned("--gradient_checkpointing_everywhere")],
    ids=["memory", "speed"],
)
def test_no_word_breaks_and_the_command_can_be_pasted(monkeypatch, result):
    result.warnings, result.apply.commands = [PROSE], [COMMAND.strip()]
    shown = on_terminal(monkeypatch, lambda: (terminal.show(result), say(PROSE)))
    assert max(map(len, shown.splitlines())) <= 80
    assert " ".join(shown.split()).count(PROSE.strip()) == 2
    assert shown.count("`a piece of code`") == 8
    labels = [point.label for point in result.tuning.points] if result.tuning else [CONFIG]
    assert all(word in shown for label in labels for word in re.split("[ ,]", label))
    pasted = re.search(r"Next: +((.*\\\n)+.*)", shown)[1]
    outputs = {subprocess.check_output(["bash", "-c", line]) for line in (pasted, COMMAND)}
    assert len(outputs) == 1


@pytest.mark.parametrize("words", [f"'{PROSE}' b", f"{'long/' * 16} b", f"a \\\n {'word ' * 30}"])
def test_a_command_with_a_part_that_is_wider_than_the_screen_can_be_pasted(monkeypatch, words):
    result, command = made_results.measured(), f"printf '[%s]' {words}"
    result.apply.commands = [command]
    pasted = on_terminal(monkeypatch, lambda: terminal.show(result)).partition("Next:")[2]
    assert len({subprocess.check_output(["bash", "-c", line]) for line in (pasted, command)}) == 1


def test_a_pipe_gets_each_message_on_one_line(capsys):
    terminal.show(made_results.measured(warnings=[PROSE]))
    assert PROSE in capsys.readouterr().out
