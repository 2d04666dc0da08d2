import io
import sys

import pytest

from chunk_trl import cli
from chunk_trl.errors import InputError, RunError


@pytest.mark.parametrize("error, status", [(InputError("bad"), 2), (RunError("bad"), 1)])
def test_a_failure_is_a_message_and_a_status(capsys, error, status):
    def fail(argv):
        raise error

    assert cli.exit_status(fail, []) == status
    assert tuple(capsys.readouterr()) == ("", "Error: bad\n")


def test_a_mistyped_command_suggests_the_nearest(capsys):
    assert cli.main(["merg"]) == 2
    assert "Did you mean merge?" in capsys.readouterr().err


def test_no_command_is_bad_input_but_help_is_not(capsys):
    assert (cli.main([]), cli.main(["--help"])) == (2, 0)
    assert all("usage: chunk-trl" in text for text in capsys.readouterr())


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_every_command_has_help(capsys, command):
    with pytest.raises(SystemExit) as stop:
        cli.main([command, "--help"])
    assert stop.value.code == 0
    assert f"usage: chunk-trl {command}" in capsys.readouterr().out


def test_a_cp1252_console_gets_escapes_for_what_it_lacks(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(console := io.BytesIO(), "cp1252"))
    assert cli.exit_status(lambda argv: print("café → 答", end="", flush=True), []) == 0
    assert console.getvalue() == b"caf\xe9 \\u2192 \\u7b54"
