"""TRL's parser, made strict: flags and YAML keys get the same checks, and a mistake names the nearest right one."""

import argparse
import difflib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin, get_type_hints

import yaml
from trl import TrlParser

from chunk_trl.errors import InputError
from chunk_trl.launch.help import short_help

_UNSET = object()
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
# ChunkFT's spellings, which are accepted as they are.
_ALIASES = {
    "TaskType": "lora_task_type",
    "lora_rank": "lora_r",
    "max_seq_length": "max_length",
    "block_size": "max_length",
    "dataset_dir": "dataset_name",
    "train_file": "dataset_name",
    "validation_file": "eval_dataset_name",
    "test_file": "predict_dataset_name",
    "evaluation_strategy": "eval_strategy",
    "warmup_ratio": "warmup_steps",  # which reads a number below 1 as a share of the run
}


def suggestion(name: str, known: Iterable[str], prefix: str = "") -> str:
    """' Did you mean X?' for the nearest of `known`, or nothing."""
    known = list(known)
    name = name.replace("-", "_").lower()
    nearest = [_RENAMED[name]] if _RENAMED.get(name) in known else difflib.get_close_matches(name, known, n=1)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


class StrictParser(TrlParser):
    """Reads the fields of some dataclasses from flags and `--config`, and returns only those that the user set."""

    def __init__(self, classes: Sequence[type], prog: str | None) -> None:
        self.hints = {name: hint for cls in classes for name, hint in get_type_hints(cls).items()}
        self.options: dict[str, argparse.Action] = {}
        self.aliases = {alias: field for alias, field in _ALIASES.items() if alias not in self.hints}
        # An abbreviation would turn a typo into another flag, and break whenever a flag is added.
        usage = "%(prog)s [--config FILE.yaml] [flags]"
        super().__init__(classes, prog=prog, allow_abbrev=False, usage=usage, add_help=False)
        self.add_argument("-h", "--help", action="store_true", help="Show the flags that matter most.")
        self.add_argument("--help-all", "--help_all", action="help", help="Show this list.")
        self.add_argument("--config", action="append", help="A YAML file of these flags. Flags override it.")

    def add_argument(self, *names: Any, **settings: Any) -> argparse.Action:
        field = names[0].removeprefix("--")
        if field not in self.hints:
            return super().add_argument(*names, **settings)
        kinds = self._kinds(field)
        if {int, str} <= kinds:
            settings["type"] = _number_or_word
        elif dict in kinds and str not in kinds:
            settings["type"] = _mapping
        elif kinds == {bool, type(None)}:
            settings.update(nargs="?", const=True)
        elif field == "optim":
            settings["type"] = _optimizer
        aliases = [f"--{alias}" for alias, target in self.aliases.items() if target == field]
        self.options[field] = super().add_argument(*names, *aliases, **settings)
        return self.options[field]

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        namespace, unknown = self.parse_known_args(argv, argparse.Namespace(**dict.fromkeys(self.options, _UNSET)))
        if vars(namespace).pop("help"):
            print(short_help(self.prog, self.options, self._users_flags()))
            self.exit()
        if unknown:
            raise InputError(self._describe_unknown(unknown))
        given: dict[str, Any] = {}
        for path in vars(namespace).pop("config") or []:
            given.update(self._read_config(Path(path).expanduser()))
        return given | {name: value for name, value in vars(namespace).items() if value is not _UNSET}

    def _users_flags(self) -> dict[str, str]:
        """The flags that a copied recipe has added."""
        classes = [base for cls in self.dataclass_types for base in cls.__mro__]
        theirs = [
            cls for cls in classes if cls.__module__.partition(".")[0] not in ("chunk_trl", "trl", "transformers")
        ]
        names = [name for cls in theirs for name in vars(cls).get("__annotations__", ()) if name in self.options]
        return {name: self.options[name].help or "" for name in names}

    def _kinds(self, field: str) -> set[Any]:
        hint = self.hints[field]
        members = [hint] if get_origin(hint) in (list, dict) else get_args(hint) or [hint]
        return {get_origin(member) or member for member in members}

    def _describe_unknown(self, words: list[str]) -> str:
        names = [word.split("=")[0] for word in words if word.startswith("-") and word.lstrip("-")[:1].isalpha()]
        if not names:
            hint = f" To read it, write --config {words[0]}." if words[0].endswith((".yaml", ".yml")) else ""
            return f"{words[0]!r} belongs to no flag.{hint or ' Quote a value that has spaces in it.'}"
        known = [*self.options, "config"]
        return " ".join(f"{name} is not a flag.{suggestion(name.lstrip('-'), known, '--')}" for name in names)

    def _read_config(self, path: Path) -> dict[str, Any]:
        try:
            loader = yaml.SafeLoader(path.read_bytes())
            root = loader.get_single_node()
            if not isinstance(root, yaml.MappingNode):
                raise InputError(f"{path} must hold one `key: value` a line, such as `max_steps: 100`.")
            _refuse_repeats(root, path)
            loader.flatten_mapping(root)
            entries = [(key, node, loader.construct_object(node, deep=True)) for key, node in root.value]
        except OSError as error:
            raise InputError(f"--config {path} cannot be read: {error.strerror}.") from error
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            where = f"{path}, line {mark.line + 1}" if mark else str(path)
            raise InputError(f"{where} is not valid YAML: {getattr(error, 'problem', error)}.") from error

        values: dict[str, Any] = {}
        spellings: dict[str, str] = {}
        for key, node, value in entries:
            where, field = f"{path}, line {key.start_mark.line + 1}", str(key.value).replace("-", "_")
            field = self.aliases.get(field, field)
            if spellings.setdefault(field, key.value) != key.value:
                raise InputError(f"{where}: {key.value} is another spelling of {spellings[field]}, above. Keep one.")
            if field == "env":
                if not isinstance(value, dict):
                    raise InputError(f"{where}: env must map variable names to values.")
                os.environ.update({str(name): str(setting) for name, setting in value.items()})
            elif field in self.options:
                values[field] = self._config_value(field, node, value, where)
            else:
                raise InputError(f"{where}: {key.value} is not a setting.{suggestion(field, self.options)}")
        return values

    def _config_value(self, field: str, node: yaml.Node, value: Any, where: str) -> Any:
        option, kinds = self.options[field], self._kinds(field)
        if value is None:
            if type(None) not in kinds:
                raise InputError(f"{where}: {field} has no value. Give it one, or remove the line.")
            return None
        if isinstance(node, yaml.ScalarNode):
            # The text as typed, since YAML reads `no` as false, `007` as 7 and `1e-4` as a string.
            text = str(value) if isinstance(value, bool) and bool in kinds else node.value
            converted = _convert(option, text, where)
            return [converted] if option.nargs == "+" else converted
        if isinstance(value, list) and list in kinds:
            pairs = zip(node.value, value, strict=True)
            return [_convert(option, n.value, where) if isinstance(n, yaml.ScalarNode) else v for n, v in pairs]
        if isinstance(value, dict) and dict in kinds:
            return value
        raise InputError(f"{where}: {field} cannot be a {'list' if isinstance(value, list) else 'mapping'}.")


def _refuse_repeats(root: yaml.MappingNode, path: Path) -> None:
    lines: dict[str, int] = {}
    for key, _ in root.value:
        name, line = str(key.value), key.start_mark.line + 1
        if name in lines:
            raise InputError(f"{path}, line {line}: {name} is already set on line {lines[name]}. Keep one.")
        lines[name] = line


def _convert(option: argparse.Action, text: str, where: str) -> Any:
    convert: Callable[[str], Any] = option.type if callable(option.type) else str
    try:
        value = convert(text)
    except (ValueError, TypeError, argparse.ArgumentTypeError) as error:
        kind = _KINDS.get(convert.__name__, "something else")
        raise InputError(f"{where}: {option.dest} must be {kind}, not {text!r}.") from error
    if option.choices is not None and value not in option.choices:
        choices = [str(choice) for choice in option.choices]
        raise InputError(f"{where}: {option.dest} cannot be {text!r}. It takes {', '.join(choices)}.")
    return value


def _number_or_word(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _optimizer(text: str) -> str:
    return "adamw_torch_fused" if text == "adamw_hf" else text  # transformers dropped its own AdamW


def _mapping(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object, such as '{{\"key\": 1}}'")
    return value
