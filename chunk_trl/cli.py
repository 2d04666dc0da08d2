"""`chunk-trl`: pick the command, and turn its failures into a message and an exit status."""

import difflib
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from chunk_trl import objectives
from chunk_trl.console import bars_only_on_a_screen, escape_unencodable
from chunk_trl.errors import InputError, RunError
from chunk_trl.launch.parser.help import TOOLS, objective_file, short_help, summary

_TRAINER_DEBUG = ("underflow_overflow", "tpu_metrics_debug")
_BROKEN_PIPE = 141  # what a shell reports of a program that SIGPIPE ended

Command = Callable[[list[str]], int | None]

# Beside the recipes. Each is a file in commands/, which is not imported until it is asked for.
_COMMANDS = ("plan", "inspect", "merge", "check", "eval", "chat", "export", "push")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `chunk-trl ARGV` and return its exit status: 0 done, 1 failed, 2 bad input."""
    return exit_status(_dispatch, argv)


def exit_status(command: Command, argv: Sequence[str] | None = None) -> int:
    """Call `command(argv)`. An `InputError` or `RunError` becomes one paragraph on stderr.

    `--debug` or CHUNK_TRL_DEBUG=1 prints its traceback first.
    """
    given = list(sys.argv[1:] if argv is None else argv)
    words = _without_debug(given)
    escape_unencodable()
    try:
        with bars_only_on_a_screen():
            status = command(words) or 0
        print(end="", flush=True)
        return status
    except BrokenPipeError:  # The reader has had enough, as `head` does. Python flushes once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (InputError, RunError, KeyboardInterrupt) as error:
        if words != given or os.environ.get("CHUNK_TRL_DEBUG", "").lower() not in ("", "0", "false", "no"):
            traceback.print_exception(error)
        if isinstance(error, KeyboardInterrupt):
            print("Interrupted.", file=sys.stderr)
            return 130
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1


def _without_debug(argv: list[str]) -> list[str]:
    """transformers has a `--debug` too, which takes a value, and keeps it."""
    pairs = zip(argv, [*argv[1:], None], strict=False)
    return [word for word, after in pairs if word != "--debug" or after == "" or str(after).startswith(_TRAINER_DEBUG)]


def _dispatch(argv: list[str]) -> int | None:
    if not argv:
        raise InputError(f"name a command.\n\n{_usage()}")
    name, *rest = argv
    if name in ("-h", "--help", "help"):
        print(_usage())
        return 0
    if name == "--version":
        print(f"chunk-trl {version('chunk-trl')}")
        return 0
    if name not in (names := commands()):
        nearest = difflib.get_close_matches(name, names, n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        raise InputError(f"{name!r} is not a command.{hint} The commands are {', '.join(names)}.")
    if name in (*objectives.names(), *TOOLS) and {"-h", "--help"} & set(rest):
        print(short_help(f"chunk-trl {name}"))
        sys.exit(0)  # as argparse does
    import_module("chunk_trl.curlora")  # registers it with PEFT
    with import_module("chunk_trl.models.unasked").unused_packages_quiet():
        if name in _COMMANDS:
            return import_module(f"chunk_trl.commands.{name}").main(rest)
        import_module("chunk_trl.api.recipe").run(name, rest)
    return 0


def commands() -> dict[str, Path]:
    """Each command, and the file that describes it."""
    recipes = {name: objective_file(name) for name in objectives.names()}
    return recipes | {name: Path(__file__).with_name("commands") / f"{name}.py" for name in _COMMANDS}


def _usage() -> str:
    lines = [f"  {name:<12}{summary(file)}" for name, file in commands().items()]
    closing = "chunk-trl COMMAND --help lists its flags. --debug shows an error's traceback."
    return "\n".join(["usage: chunk-trl COMMAND [flags]", "", *lines, "", closing])
