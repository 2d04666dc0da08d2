"""From a command line, YAML files or Python keywords to the settings that the user gave. Only `strict` imports TRL."""

import argparse
import difflib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any

from chunk_trl.errors import InputError

Given = Sequence[str] | Mapping[str, Any]
"""The words of a command line, or the keywords of a call."""

_KINDS = {"int": "a whole number", "float": "a number", "string_to_bool": "true or false", "_mapping": "a JSON object"}
# Names from other tools and older releases, whose counterpart here is not the nearest in spelling.
_RENAMED = {
    "model": "model_name_or_path",
    "dataset": "dataset_name",
    "data": "dataset_name",
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "batch_size": "per_device_train_batch_size",
    "model_max_length": "max_length",
    "dataset_config_name": "dataset_config",
    "torch_dtype": "dtype",
    "resume": "resume_from_checkpoint",
}


def suggestion(name: str, known: Iterable[str], prefix: str = "") -> str:
    """' Did you mean X?' for the nearest of `known`, or nothing."""
    known = list(known)
    name = name.replace("-", "_").lower()
    nearest = [_RENAMED[name]] if _RENAMED.get(name) in known else difflib.get_close_matches(name, known, n=1)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def convert(option: argparse.Action, text: str, where: str) -> Any:
    """One value, checked as it would be on the command line."""
    read: Callable[[str], Any] = option.type if callable(option.type) else str
    try:
        value = read(text)
    except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
        problem = f" must be {_KINDS[read.__name__]}, not {text!r}" if read.__name__ in _KINDS else f": {error}"
        raise InputError(f"{where}: {option.dest}{problem}.") from error
    if option.choices is not None and value not in option.choices:
        choices = [str(choice) for choice in option.choices]
        raise InputError(f"{where}: {option.dest} cannot be {text!r}. It takes {', '.join(choices)}.")
    return value


def convert_keyword(option: argparse.Action, value: Any, where: str, *, takes_list: bool) -> Any:
    """A Python value for `option`. Data in memory, and a mapping in a list, are kept as they are."""
    if option.dest.endswith(("dataset_name", "general_text")):
        from chunk_trl.data.sources.locate import name_of  # Not for `--help`: it imports TRL.

        return name_of(value)
    if takes_list:
        items = value if isinstance(value, list | tuple | set) else [value]
        return [item if isinstance(item, dict) else convert(option, _text(item), where) for item in items]
    if isinstance(value, list | tuple | set | dict):
        raise InputError(f"{where}: {option.dest} cannot be a {type(value).__name__}.")
    return convert(option, _text(value), where)


def _text(value: object) -> str:
    if isinstance(value, str | os.PathLike) and not isinstance(value, Enum):
        return os.fspath(value)
    return str(getattr(value, "value", value)).removeprefix("torch.")  # an enum's member, a number or a dtype
