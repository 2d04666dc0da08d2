"""`chunk-trl`: pick the command, and turn its failures into a message and an exit status."""

import difflib
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from chunk_trl.console import bars_only_on_a_terminal, escape_unencodable
from chunk_trl.errors import InputError, RunError
from chunk_trl.launch.parser.help import COMMANDS as TAKE_RECIPE_FLAGS
from chunk_trl.launch.parser.help import short_help

_TRAINER_DEBUG = ("underflow_overflow", "tpu_metrics_debug")
_BROKEN_PIPE = 141  # what a shell reports of a program that SIGPIPE ended

Command = Callable[[list[str]], int | None]

# Name -> (a file in recipes/ or "module:function", what it does). Nothing is imported until it is asked for.
_COMMANDS = {
    "sft": ("sft.py", "fine-tune a model on conversations, prompts with answers, or text"),
    "dpo": ("dpo.py", "tune a model on pairs of a preferred and a rejected answer"),
    "pretrain": ("pretrain.py", "pretrain on raw text, from a model or from scratch"),
    "glue": ("glue.py", "classify or score one or two texts"),
    "qa": ("qa.py", "extractive question answering"),
    "ner": ("ner.py", "tag named entities"),
    "generation": ("generation.py", "generate a target from a source, such as a summary"),
    "tasks": ("tasks.py", "tune a causal model on a prompted benchmark task"),
    "plan": ("chunk_trl.commands.plan:main", "say what fits in memory, before any weights are downloaded"),
    "inspect": ("chunk_trl.commands.inspect:main", "show what the trainer would see, without loading weights"),
    "merge": ("chunk_trl.commands.merge:main", "merge an adapter into a plain transformers model"),
    "check": ("chunk_trl.commands.check:main", "prove by inference that a saved model works"),
    "eval": ("chunk_trl.commands.eval:main", "compare a tuned model with its base on held-out data"),
    "chat": ("chunk_trl.commands.chat:main", "talk to a model or an adapter"),
    "export": ("chunk_trl.commands.export:main", "write a GGUF file, and check it in llama.cpp"),
    "push": ("chunk_trl.commands.push:main", "merge if needed, check, and upload to the Hub"),
}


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
        with bars_only_on_a_terminal():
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
    if name not in _COMMANDS:
        nearest = difflib.get_close_matches(name, _COMMANDS, n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        raise InputError(f"{name!r} is not a command.{hint} The commands are {', '.join(_COMMANDS)}.")
    if name in TAKE_RECIPE_FLAGS and {"-h", "--help"} & set(rest):
        print(short_help(f"chunk-trl {name}"))
        sys.exit(0)  # as argparse does
    return _load(_COMMANDS[name][0])(rest)


def _load(target: str) -> Command:
    import_module("chunk_trl.curlora")  # registers it with PEFT
    import_module("chunk_trl.models.unused_packages").keep_unused_packages_quiet()
    if target.endswith(".py"):
        return runpy.run_path(str(_recipes_folder() / target))["main"]
    module, function = target.split(":")
    return getattr(import_module(module), function)


def _recipes_folder() -> Path:
    """Inside the package when it is installed, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"


def _usage() -> str:
    lines = [f"  {name:<12}{summary}" for name, (_, summary) in _COMMANDS.items()]
    return "\n".join(
        [
            "usage: chunk-trl COMMAND [flags]",
            "",
            *lines,
            "",
            "chunk-trl COMMAND --help lists its flags. --debug shows an error's traceback.",
        ]
    )
