"""TRL's parser, made strict: flags, YAML keys and keywords are checked alike, and a mistake names the nearest one."""

import argparse
import copy
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin, get_type_hints

import yaml
from trl import TrlParser
from trl.scripts.utils import DatasetConfig

from chunk_trl.errors import InputError
from chunk_trl.launch.parser import Given, convert, convert_keyword, suggestion
from chunk_trl.launch.parser.help import MEANINGS, short_help
from chunk_trl.launch.parser.other_tools import DATASET_ADVICE, VALUES, equivalent
from chunk_trl.launch.parser.yaml_file import Entry, read_entries

_UNSET = object()
_MOST_PROBLEMS = 100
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


class StrictParser(TrlParser):
    """Reads the fields of some dataclasses from flags or keywords, and `--config`. Returns those that were set."""

    def __init__(self, classes: Sequence[type], prog: str | None) -> None:
        # Where two classes have a field of one name, both get the value of the first's flag.
        self.hints = {name: hint for cls in reversed(classes) for name, hint in get_type_hints(cls).items()}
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
        if field in self.options:
            return self.options[field]
        settings["help"] = MEANINGS.get(field, settings.get("help"))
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

    def read(self, settings: Given) -> dict[str, Any]:
        problems: list[str] = []
        read = self._read_keywords if isinstance(settings, Mapping) else self._read_words
        direct = read(settings, problems)  # type: ignore[arg-type]
        given: dict[str, Any] = {}
        variables: dict[str, str] = {}
        for path in direct.pop("config", None) or []:
            given |= self._read_config(Path(path).expanduser(), problems)
            variables |= given.pop("env", {})
        if len(problems) > 1:
            more = [f"... and {len(problems) - _MOST_PROBLEMS:,} more."] * (len(problems) > _MOST_PROBLEMS)
            raise InputError("\n  ".join([f"{len(problems):,} settings are wrong:", *problems[:_MOST_PROBLEMS], *more]))
        if problems:
            raise InputError(problems[0])
        os.environ.update(variables)
        return given | direct

    def _read_words(self, argv: Sequence[str], problems: list[str]) -> dict[str, Any]:
        namespace, unknown = self.parse_known_args(argv, argparse.Namespace(**dict.fromkeys(self.options, _UNSET)))
        if vars(namespace).pop("help"):
            print(short_help(self.prog, self.options, self._users_flags()))
            self.exit()
        problems += self._describe_unknown(unknown)
        return {name: value for name, value in vars(namespace).items() if value is not _UNSET}

    def _read_keywords(self, keywords: Mapping[str, Any], problems: list[str]) -> dict[str, Any]:
        """None leaves a setting unset."""
        values: dict[str, Any] = {}
        for key, value in keywords.items():
            field = self.aliases.get(key, key)
            if field != "config" and field not in self.options:
                hint = equivalent(field, str(value), self.options) or suggestion(field, self.options)
                problems.append(f"{self.prog}: {key} is not a setting.{hint}")
            elif value is None:
                continue
            elif field == "config":
                values[field] = value if isinstance(value, list | tuple) else [value]
            elif isinstance(value, dict) and dict in self._kinds(field):
                values[field] = copy.deepcopy(value)  # Trainers change some of these.
            else:
                option = self.options[field]
                takes_list = option.nargs == "+" or (isinstance(value, list | tuple) and list in self._kinds(field))
                values[field] = convert_keyword(option, value, self.prog, takes_list=takes_list)
        problems += _unknown_dataset_keys(values.get("datasets"), self.prog)
        return values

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

    def _describe_unknown(self, words: list[str]) -> list[str]:
        problems = []
        for word, after in zip(words, [*words[1:], "--"], strict=False):
            if word.startswith("-") and word.lstrip("-")[:1].isalpha():
                name, _, value = word.partition("=")
                key, text = name.lstrip("-").replace("-", "_"), value or (None if after.startswith("--") else after)
                hint = suggestion(key, [*self.options, "config"], "--")
                problems.append(f"{name} is not a flag.{equivalent(key, text, self.options, flags=True) or hint}")
        if words and not problems:
            hint = f" To read it, write --config {words[0]}." if words[0].endswith((".yaml", ".yml")) else ""
            return [f"{words[0]!r} belongs to no flag.{hint or ' Quote a value that has spaces in it.'}"]
        return problems

    def _read_config(self, path: Path, problems: list[str]) -> dict[str, Any]:
        """The file's settings, and its variables as `env`. What is wrong with a line joins `problems`."""
        values: dict[str, Any] = {}
        spellings: dict[str, str] = {}
        for entry in read_entries(path):
            field = entry.key.replace("-", "_")
            field = self.aliases.get(field, field)
            text = entry.node.value if isinstance(entry.node, yaml.ScalarNode) else None
            try:
                if spellings.setdefault(field, entry.key) != entry.key:
                    problems.append(
                        f"{entry.where}: {entry.key} is another spelling of {spellings[field]}, above. Keep one."
                    )
                elif field == "env":
                    values[field] = entry.variables()
                elif field not in self.options:
                    hint = equivalent(field, text, self.options)
                    hint = hint or suggestion(field, self.options if len(problems) < _MOST_PROBLEMS else ())
                    problems.append(f"{entry.where}: {entry.key} is not a setting.{hint}")
                elif advice := VALUES.get((field, str(text))):
                    problems.append(f"{entry.where}: {field} cannot be {text!r}. {advice}.")
                else:
                    values[field] = self._config_value(field, entry)
                    problems += _unknown_dataset_keys(values[field], entry.where) if field == "datasets" else []
            except InputError as problem:
                problems.append(str(problem))
        return values

    def _config_value(self, field: str, entry: Entry) -> Any:
        option, kinds, node, where = self.options[field], self._kinds(field), entry.node, entry.where
        # Of one word, YAML is asked only whether it is null or true. It would take long over thousands of digits.
        is_text = isinstance(node, yaml.ScalarNode) and node.tag.endswith((":int", ":float", ":value", ":merge"))
        value = node.value if is_text else entry.value()
        if value is None:
            if type(None) not in kinds:
                raise InputError(f"{where}: {field} has no value. Give it one, or remove the line.")
            return None
        if isinstance(node, yaml.ScalarNode):
            # The text as typed, since YAML reads `no` as false, `007` as 7 and `1e-4` as a string.
            text = str(value) if isinstance(value, bool) and bool in kinds else node.value
            converted = convert(option, text, where)
            return [converted] if option.nargs == "+" else converted
        if isinstance(value, list) and list in kinds:
            pairs = zip(node.value, value, strict=True)
            return [convert(option, n.value, where) if isinstance(n, yaml.ScalarNode) else v for n, v in pairs]
        if isinstance(value, dict) and dict in kinds:
            return value
        raise InputError(f"{where}: {field} cannot be a {'list' if isinstance(value, list) else 'mapping'}.")


def _unknown_dataset_keys(entries: Any, where: str) -> list[str]:
    known = [field.name for field in fields(DatasetConfig)]
    keys = dict.fromkeys(key for entry in entries or () if isinstance(entry, dict) for key in entry if key not in known)
    hints = {key: f" {DATASET_ADVICE[key]}." if key in DATASET_ADVICE else suggestion(str(key), known) for key in keys}
    return [f"{where}: an entry of datasets has no key {key}.{hint}" for key, hint in hints.items()]


def _number_or_word(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _optimizer(text: str) -> str:
    return "adamw_torch_fused" if text == "adamw_hf" else text  # transformers dropped its own AdamW


def _mapping(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object, such as '{{\"key\": 1}}'")
    return value
