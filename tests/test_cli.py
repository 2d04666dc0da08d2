import io
import re
import subprocess
import sys

import pytest
from tqdm.auto import tqdm

from chunk_trl import cli, objectives
from chunk_trl.errors import InputError, RunError
from chunk_trl.launch.parser.help import TOOLS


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


@pytest.mark.parametrize("command", cli.commands())
def test_every_command_has_help(capsys, command):
    with pytest.raises(SystemExit) as stop:
        cli.main([command, "--help"])
    assert stop.value.code == 0
    assert f"usage: chunk-trl {command}" in capsys.readouterr().out


def test_a_cp1252_console_gets_escapes_for_what_it_lacks(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(console := io.BytesIO(), "cp1252"))
    assert cli.exit_status(lambda argv: print("café → 答", end="", flush=True), []) == 0
    assert console.getvalue() == b"caf\xe9 \\u2192 \\u7b54"


@pytest.mark.parametrize("command", [*objectives.names(), *TOOLS])
def test_the_short_help_names_only_flags_that_the_command_has(capsys, command):
    pages = []
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit):
            cli.main([command, flag])
        pages.append(capsys.readouterr().out)
    short, whole = (set(re.findall(r"--[\w-]+", page)) for page in pages)
    assert short < whole and len(pages[0].splitlines()) < 50
    # The short page reads each field's help from its source, and the long one from the field.
    everything = "".join(pages[1].split())
    for flag, text in re.findall(r"^  --(\w+).*? {2,}(.*?\.)(?: |$)", pages[0], re.MULTILINE):
        assert "".join(text.split()) in everything or flag in ("config", "debug", "help"), flag


@pytest.mark.parametrize(
    "argv, variable, passed_on, shown",
    [
        (["a"], "", ["a"], False),
        (["a"], "1", ["a"], True),
        (["--debug", "a"], "", ["a"], True),
        (["a", "--debug"], "0", ["a"], True),
        (["--debug", "underflow_overflow"], "", ["--debug", "underflow_overflow"], False),
    ],
)
def test_debug_shows_the_traceback(capsys, monkeypatch, argv, variable, passed_on, shown):
    def fail(argv):
        raise InputError(argv)

    monkeypatch.setenv("CHUNK_TRL_DEBUG", variable)
    assert cli.exit_status(fail, argv) == 2
    text = capsys.readouterr().err
    assert text.endswith(f"Error: {passed_on}\n") and ("Traceback" in text) == shown


@pytest.mark.parametrize("terminal", [False, True])
def test_only_a_terminal_gets_progress_bars(capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    cli.exit_status(lambda argv: tqdm(total=2, disable=False).close(), [])
    assert ("0/2" in capsys.readouterr().err) == terminal


def imports(program, argv, *modules):
    """Which of `modules` a process called `program` has imported when `cli.main(argv)` is over."""
    script = f"""
import atexit, sys
sys.argv[0] = {program!r}
from chunk_trl import cli
atexit.register(lambda: print([name for name in {modules} if name in sys.modules]))
cli.main({argv})"""
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.splitlines()[-1]


def test_the_programs_help_imports_no_library_of_training():
    assert imports("bin/chunk-trl", ["sft", "--help"], "torch", "chunk_trl.cli") == "['chunk_trl.cli']"


@pytest.mark.slow
@pytest.mark.parametrize("program, argv", [("mine.py", ["sft", "--help"]), ("chunk-trl", ["merge"])])
def test_curlora_is_registered_for_any_script_and_any_command_without_trl(program, argv):
    assert imports(program, argv, "trl", "chunk_trl.curlora") == "['chunk_trl.curlora']"
