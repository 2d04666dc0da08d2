"""The flags of the commands that work on a saved model: both spellings, and errors that name the nearest flag."""

import argparse
import difflib
import sys
from collections.abc import Sequence
from typing import NoReturn

from chunk_trl.artifacts.check.check_model import MAX_NEW_TOKENS
from chunk_trl.console import is_text
from chunk_trl.errors import InputError

DTYPE_HELP = "float32, bfloat16 or float16 (default: that of training, or float32 if that would lose the update)"
LLAMA_CPP_HELP = "llama.cpp's checkout or install prefix (default: $LLAMA_CPP, then PATH)"


def positive(text: str) -> int:
    """A flag's type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it must be a whole number of 1 or more, not {text}")
    return int(text)


def text_flag(text: str) -> str:
    """The type of a flag whose value goes to a tokenizer."""
    if not is_text(text):
        raise argparse.ArgumentTypeError(
            f"it is not {sys.getfilesystemencoding()} text; convert it, such as with iconv"
        )
    return text


class CommandParser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str) -> None:
        super().__init__(prog=f"chunk-trl {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`.")

    def flag(self, name: str, help: str, **options: object) -> None:
        """As in the recipes, a flag may be spelt with underscores or with hyphens."""
        self.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), help=help, **options)  # type: ignore[arg-type]

    def sampling_flags(self) -> None:
        self.flag(
            "prompt",
            "answer this, not the sample prompts; may be repeated",
            action="append",
            default=[],
            type=text_flag,
        )
        self.flag("system", "the system prompt to generate with", type=text_flag)
        self.flag("max_new_tokens", "the longest answer (default: %(default)s)", type=int, default=MAX_NEW_TOKENS)

    def read(self, argv: Sequence[str]) -> dict:
        known, unknown = self.parse_known_args(argv)
        if unknown:
            flags = [word.strip("[]") for word in self.format_usage().split() if word.startswith("[--")]
            near = difflib.get_close_matches(unknown[0].partition("=")[0], flags, 1)
            self.error(f"{unknown[0]} is unknown" + (f" (did you mean {near[0]}?)" if near else ""))
        options = vars(known)
        if "prompt" in options:
            options["prompts"] = options.pop("prompt")
        return options
