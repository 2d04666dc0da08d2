"""`--column_map` and `--role_map`: the names under which every recipe reads a record's columns."""

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from chunk_trl.data.layouts.members import as_weight
from chunk_trl.data.readers.json_values import refuse_repeats
from chunk_trl.data.readers.records import BadRow, fold, quoted
from chunk_trl.data.sources.locate import listed
from chunk_trl.errors import InputError

_MOST_KEPT = 100
_fold_column = lru_cache(maxsize=1024)(fold)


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
