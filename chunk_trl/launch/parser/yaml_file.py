"""Read a `--config` file in bounded time and memory, with each key's line and each value as it was typed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from chunk_trl.errors import InputError

MOST_BYTES = 2**20
MOST_LEVELS = 32
_TOO_DEEP = f"is nested more than {MOST_LEVELS} levels deep, or holds itself through an alias. Flatten it."


class _Loader(yaml.SafeLoader):
    """No setting is a date, so `2026-02-30` is text. `1e-6` is a number, although YAML 1.1 wants a dot in it."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+[eE][-+]\d+$"), list("-+0123456789"))


@dataclass(frozen=True)
class Entry:
    """One `key: value` of the file."""

    key: str
    node: yaml.Node
    where: str

    def value(self) -> Any:
        """As YAML reads it."""
        with _yaml_errors(self.where):
            try:
                return _Loader("").construct_object(self.node, deep=True)
            except (ValueError, LookupError, OverflowError) as error:  # `!!int x`, or thousands of digits
                raise InputError(
                    f"{self.where}: YAML cannot read the value of {self.key}. Put it in quotes."
                ) from error

    def variables(self) -> dict[str, str]:
        """As the mapping under `env`."""
        if not isinstance(self.node, yaml.MappingNode):
            raise InputError(f"{self.where}: env must map variable names to values.")
        variables = {}
        for key, node in _pairs(self.node, self.where):
            name = key.value if isinstance(key, yaml.ScalarNode) else ""
            if not name or "=" in name or key.tag.endswith((":int", ":float", ":null")):
                shown = repr(name) if name else "a key"
                raise InputError(f"{self.where}: {shown} under env is not a variable's name. Write `NAME: value`.")
            if not isinstance(node, yaml.ScalarNode):
                raise InputError(f"{self.where}: {name} under env must be one value. Put it in quotes.")
            variables[name] = node.value
        return variables


def read_entries(path: Path) -> list[Entry]:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"--config {path} cannot be read: {error.strerror}.") from error
    if len(data) > MOST_BYTES:
        raise InputError(f"--config {path} is larger than 1 MiB, the limit. Is it the file of settings?")
    hint = ""
    if pasted := re.search(rb"(?m)^[ \w-]*:?\xc2\xa0", data):  # YAML would blame the next line, for something else
        line = data.count(b"\n", 0, pasted.start()) + 1
        hint = f" Line {line} has a no-break space, as text from a web page may. Type a plain one."
    with _yaml_errors(str(path), hint):
        root = yaml.compose(data, _Loader)
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold one `key: value` a line, such as `max_steps: 100`.{hint}")
    _check_nodes(root, path)

    lines: dict[str, int] = {}
    for key, _ in root.value:
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{_place(path, key)}: a key must be a setting's name, not a list or a mapping.")
        if key.value in lines:
            raise InputError(f"{_place(path, key)}: {key.value} is already set on line {lines[key.value]}. Keep one.")
        lines[key.value] = key.start_mark.line + 1
    return [Entry(str(key.value), node, _place(path, key)) for key, node in _pairs(root, str(path))]


def _check_nodes(root: yaml.Node, path: Path) -> None:
    """Walk the file as if its aliases were written out, since all that reads the values will."""
    size, pending = 0, [(root, 0)]
    while pending:
        node, level = pending.pop()
        if level > MOST_LEVELS:
            raise InputError(f"{_place(path, node)} {_TOO_DEEP}")
        if isinstance(node, yaml.ScalarNode):
            size += len(node.value)
            if re.search("[\0\ud800-\udfff]", node.value):
                raise InputError(f"{_place(path, node)} has an escape that is no character. Use 'single quotes'.")
        else:
            inner = node.value if isinstance(node, yaml.SequenceNode) else [n for pair in node.value for n in pair]
            size += len(inner)
            pending += [(child, level + 1) for child in inner]
        if size > MOST_BYTES:
            raise InputError(f"{path} is larger than 1 MiB, the limit, once its aliases are written out. Use fewer.")


def _pairs(mapping: yaml.MappingNode, where: str) -> list[tuple[yaml.Node, yaml.Node]]:
    """With what `<<` merges in first, so that the mapping's own keys win."""
    with _yaml_errors(where):
        _Loader("").flatten_mapping(mapping)
    return mapping.value


def _place(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


@contextmanager
def _yaml_errors(where: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except RecursionError:
        raise InputError(f"{where} {_TOO_DEEP}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two from an escape beyond Unicode
        if mark := getattr(error, "problem_mark", None):
            where = f"{where.partition(', line ')[0]}, line {mark.line + 1}"
        problem = " ".join(str(getattr(error, "problem", error)).split())
        if isinstance(error, yaml.reader.ReaderError):
            problem += ". Save it as plain text in UTF-8"
        raise InputError(f"{where} is not valid YAML: {problem}.{hint}") from error
