"""The keys of a row and of the objects in it: renamed by the flags, and taken when used, so the rest can be named."""

import json
import math
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from chunk_trl.data.readers.json_files import Number, embedded, refuse_repeats
from chunk_trl.data.readers.records import BadRow, fold, quoted
from chunk_trl.data.sources.locate import listed
from chunk_trl.errors import InputError

_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
# The ways in which other trainers' data says whether a message is learned.
_VERB = "(?:(?:is|has|do|should|use|with|compute|calculate)_)?"
_LEARN = rf"weight|loss_(weight|scale)|(step_)?loss_mask|{_VERB}(loss|train(ing|able)?|learn(able)?)"
_MARK = re.compile(rf"{_LEARN}|(?P<skip>{_VERB}(mask(ed)?|ignored?|skip(ped)?)|(no|skip|ignore|mask)_loss)")
_MOST_KEPT = 100
_fold_column = lru_cache(maxsize=1024)(fold)


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def as_text(value: Any, what: str) -> str:
    """The text that a value stands for. Nothing, in any of its spellings, is the empty string."""
    if is_empty(value) or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Number):
        return value.typed
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, dict | list):
        kind = "an object" if isinstance(value, dict) else "a list"
        raise BadRow(f"{what} should be text, but is {kind}: {quoted(value)}; write it as one string")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_weight(value: Any) -> float | None:
    """A number or a truth value, however it was typed."""
    if value is None:
        return None
    try:
        return _TRUTHS[text] if (text := str(value).strip().lower()) in _TRUTHS else float(text)
    except ValueError:
        return None


def plain(value: Any) -> Any:
    """A copy that holds only what JSON has."""
    return json.loads(json.dumps(value, default=str))


class Members(dict[str, Any]):
    """An object under folded keys. Use it in a `with`: at the end, keys that still hold something join `unused`."""

    def __init__(self, value: Any, what: str, unused: dict[str, None]) -> None:
        if isinstance(value, str) and value.lstrip().startswith(("{", '"{')):
            value = embedded(value, what)
        if not isinstance(value, dict):
            raise BadRow(f"{what} should be an object, but is {quoted(value)}")
        refuse_repeats(value)
        self.what, self.unused = what, unused
        for key, item in value.items():
            if self.get(name := fold(key)) is None:
                self[name] = item
            elif item is not None and item != self[name]:
                raise BadRow(f"two keys of {what} are both read as {quoted(name)}; remove one")

    def __enter__(self) -> "Members":
        return self

    def __exit__(self, *error: object) -> None:
        if error[0] is None:
            self.unused.update((key, None) for key, value in self.items() if not is_empty(value))

    def take(self, *keys: str) -> Any:
        """The first of these that holds something."""
        filled = [key for key in keys if not is_empty(self.get(key))]
        return next((self.pop(key) for key in filled or keys if self.get(key) is not None), None)

    def marks(self) -> set[bool]:
        """What the keys that mark this object say on whether to learn it. A weight other than 0 or 1 stays unused."""
        if detail := next((key for key in ("train_detail", "training_detail") if self.get(key)), None):
            raise BadRow(f'{self.what} has "{detail}", but a message is learned whole or not at all; split it')
        said = set()
        if isinstance(self.get("label"), bool):  # any other label is a class
            said.add(self.pop("label"))
        for key in [key for key in self if not is_empty(self[key])]:
            if not (mark := _MARK.fullmatch(key)):
                continue
            weight = as_weight(self[key])
            if weight is None or weight < 0 or (key == "mask" and not isinstance(self[key], bool)):
                raise BadRow(f'"{key}": {quoted(self[key])} in {self.what} is unclear; write "weight": 0 or 1')
            said.add(bool(weight) != bool(mark["skip"]))
            if weight in (0, 1):
                del self[key]
        return said


def parse_map(value: Any, flag: str, targets: Collection[str]) -> dict[str, str]:
    """Read YOURS=OURS pairs from the command line, or a mapping from a YAML file."""
    items = [f"{source}={target}" for source, target in value.items()] if isinstance(value, Mapping) else value or []
    mapping = {}
    for item in map(str, items if isinstance(items, list | tuple) else [items]):
        for pair in item.split(",") if item.count("=") > 1 else [item]:
            source, equals, target = pair.rpartition("=")
            if not equals or fold(target) not in targets:
                known = ", ".join(sorted(targets))
                raise InputError(f"{flag} {quoted(pair)}: write YOURS=OURS, where OURS is one of {known}.")
            mapping[fold(source)] = fold(target)
    return mapping


class Renaming:
    """`known` are the columns that may be read, and `unseen` those that a flag names and no row has had yet."""

    def __init__(self, renames: dict[str, str], known: frozenset[str]) -> None:
        self.renames, self.known, self.unseen = renames, known, set(renames)
        self.unused: dict[str, None] = {}

    def name(self, column: str) -> str:
        return self.renames.get(_fold_column(column), _fold_column(column))

    def mapped(self, fields: Mapping[str, Any]) -> list[str]:
        return [self.name(column) for column in fields if _fold_column(column) in self.renames]

    def apply(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The fields under folded names. A column that the user mapped takes the place of one of that name."""
        refuse_repeats(fields)
        own: dict[str, Any] = {}
        mapped: dict[str, Any] = {}
        for column, value in fields.items():
            name, into = self.name(column), mapped if _fold_column(column) in self.renames else own
            self.unseen.discard(_fold_column(column))
            if name == "kto_tag" and as_weight(into.get(name)) in (0, 1):  # Of several verdicts, any false one counts.
                into[name] = value if as_weight(value) == 0 else into[name]
                continue
            # In Arrow, rows with "Output" and rows with "output" each get the other as a null.
            if value is not None and into.get(name) not in (None, value) and name in self.known:
                raise BadRow(f"two columns are both read as {quoted(name)}; rename or remove one")
            if (value is not None or name not in into) and name != "unused":
                into[name] = value
        self.unused.update((name, None) for name in mapped if name in own)
        return own | mapped

    def leave(self, row: Mapping[str, Any], used: Collection[str | None]) -> None:
        """Remember this row's other columns. One with no name and no value comes from a separator at a line's end."""
        if len(self.unused) < _MOST_KEPT:
            self.unused.update((name, None) for name, value in row.items() if name not in used and (name or value))

    def notes(self) -> list[str]:
        return unused_note("Columns", self.unused)


def unused_note(what: str, names: Collection[str]) -> list[str]:
    shown = [quoted(name, 30) if name else "one without a name" for name in names]
    return [f"{what} not used: {listed(shown, 30)}."] if names else []
