"""The flags of the commands that work on a saved model: both spellings, and errors that name the nearest flag."""

import argparse
import difflib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from chunk_trl.artifacts.check.check_model import MAX_NEW_TOKENS
from chunk_trl.console import is_text
from chunk_trl.errors import InputError
from chunk_trl.launch.parser import convert_keyword, suggestion

DTYPE_HELP = "float32, bfloat16 or float16 (default: that of training, or float32 if that would lose the update)"
LLAMA_CPP_HELP = "llama.cpp's checkout or install prefix (default: $LLAMA_CPP, then PATH)"


def positive(text: str) -> int:
    """A flag's type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"it must be a whole number of 1 or more, not {text}")
    return int(text)


def true_or_false(text: str) -> bool:
    """A flag's type."""
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"it must be true or false, not {text}")
    return text.lower() == "true"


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
        self._flags: dict[str, argparse.Action] = {}

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`.")

    def flag(self, name: str, help: str, **options: Any) -> None:
        """As in the recipes, a flag may be spelt with underscores or with hyphens."""
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        self._flags[name] = self.add_argument(*spellings, help=help, **options)

    def sampling_flags(self) -> None:
        prompt = "answer this, not the sample prompts; may be repeated"
        self.flag("prompt", prompt, action="append", dest="prompts", metavar="PROMPT", default=[], type=text_flag)
        self.flag("system", "the system prompt to generate with", type=text_flag)
        self.flag("max_new_tokens", "the longest answer (default: %(default)s)", type=int, default=MAX_NEW_TOKENS)

    def four_bit_flag(self, default: str) -> None:
        help = f"true: quantize the weights on loading; false: never (default: {default})"
        self.flag("load_in_4bit", help, type=true_or_false, nargs="?", const=True, metavar="BOOL")

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        known, unknown = self.parse_known_args(argv)
        if unknown:
            near = difflib.get_close_matches(unknown[0].partition("=")[0], [f"--{name}" for name in self._flags], 1)
            self.error(f"{unknown[0]} is unknown" + (f" (did you mean {near[0]}?)" if near else ""))
        return vars(known)

    def read_keywords(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The same flags, given in Python. None leaves one at its default."""
        flags = self._flags | {flag.dest: flag for flag in self._flags.values()}
        options = {flag.dest: flag.default for flag in flags.values()}
        for name, value in keywords.items():
            if (flag := flags.get(name)) is None:
                raise InputError(f"{self.prog}: {name} is not a setting.{suggestion(name, flags)}")
            if flag.nargs == 0 and not isinstance(value, bool | None):
                raise InputError(f"{self.prog}: {name} must be True or False, not {value!r}.")
            if flag.nargs == 0 or (isinstance(value, dict) and name.endswith("_kwargs")):
                options[flag.dest] = value
            elif value is not None:
                takes_list = flag.nargs == "+" or isinstance(flag.default, list)
                options[flag.dest] = convert_keyword(flag, value, self.prog, takes_list=takes_list)
        if missing := [name for name, flag in flags.items() if flag.required and options[name] is None]:
            raise InputError(f"{self.prog}: {missing[0]} is missing.")
        return options
