"""One record's columns, found by their usual names, through `--column_map`, or by position in a headerless table."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from statistics import mean
from typing import Any

from chunk_trl.data.layouts.members import Renaming
from chunk_trl.data.readers.json_files import embedded
from chunk_trl.data.readers.records import BadRow, Broken, Reading, Record, fold, quoted
from chunk_trl.data.sources.locate import Part, listed
from chunk_trl.errors import InputError
from chunk_trl.tasks.labels import as_number, as_text

ID_COLUMNS = ("id", "idx", "index", "query_id", "paper_id")
_ROWS_THAT_VOTE = 200


class Row:
    """`class_names` holds, by column, the names that a Hub data set or a Parquet file gives to its numbers."""

    def __init__(self, record: Record, renaming: Renaming, class_names: Mapping[str, list[str]]) -> None:
        self.place, self.from_table, self.class_names = record.place, record.from_table, class_names
        self.used: set[str | None] = set()
        self.fields, self.mapped = renaming.apply(record.fields), renaming.mapped(record.fields)

    @property
    def id(self) -> Any:
        return self.get(*(name for name in ID_COLUMNS if self.fields.get(name) is not None))

    def find(self, *names: str) -> str | None:
        """The first of these columns that the row has. One that the user mapped comes before all others."""
        return next((name for source in (self.mapped, self.fields) for name in names if name in source), None)

    def get(self, *names: str) -> Any:
        self.used.add(name := self.find(*names))
        return None if name is None else self.fields[name]

    def require(self, *names: str) -> Any:
        if self.find(*names) is None:
            raise self.lacks(names[0])
        return self.get(*names)

    def text(self, *names: str) -> str:
        return as_text(self.require(*names), f"the column {quoted(self.find(*names))}")

    def structure(self, *names: str) -> Any:
        """A list or an object, which in a table is written out as text."""
        value = self.get(*names)
        written = isinstance(value, str) and self.from_table and value.lstrip().startswith(("[", "{"))
        return embedded(value, f"the column {quoted(self.find(*names))}") if written else value

    def lacks(self, name: str) -> BadRow:
        has = listed([quoted(column, 30) for column in self.fields], 8) or "none"
        return BadRow(f"there is no column {quoted(name)}, only {has}; name yours with --column_map YOURS={name}")


def member(value: Any, key: str, kind: Any = object) -> Any:
    """`value[key]`, in a nested record whose shape has not been checked."""
    if not isinstance(value, dict) or value.get(key) is None:
        raise BadRow(f"{quoted(key)} is missing from {quoted(value)}")
    if not isinstance(value[key], kind):
        raise BadRow(f"{quoted(key)} should be of type {kind.__name__}, but is {quoted(value[key])}")
    return value[key]


def with_any_header(part: Part, reading: Reading) -> Iterator[Record | Broken]:
    """A part's records. Columns without a header are named 1, 2, ... for `--column_map`, or else by what they hold."""
    numbered = replace(reading, numbered_columns=True, notes=[])
    first = _first_rows(part, replace(reading, notes=[]), 1)
    words = {name for name in reading.columns if not name.isdecimal()}
    if first and not (first[0].from_table and words.isdisjoint(map(fold, first[0].fields))):
        yield from part.read(reading)
        return
    rows = _first_rows(part, numbered, _ROWS_THAT_VOTE)
    columns = {name: [row.fields.get(name, "").strip() for row in rows] for name in (rows[0].fields if rows else ())}
    # A header has no number in it, and none of its words comes again below.
    if not any(as_number(top) is not None or (top and top in rest) for top, *rest in columns.values()):
        yield from part.read(reading)
        return
    roles = {} if words != reading.columns else _roles(part.name, columns)
    if roles:
        said = " ".join(f"{number}={role}" for number, role in roles.items())
        reading.notes.append(f"{part.name} has no header, and is read as with --column_map {said}.")
    for record in part.read(numbered):
        if isinstance(record, Record) and roles:
            record = replace(record, fields={roles.get(n, n): cell for n, cell in record.fields.items()})
        yield record


def _first_rows(part: Part, reading: Reading, count: int) -> list[Record]:
    return [record for record in islice(part.read(reading), _ROWS_THAT_VOTE) if isinstance(record, Record)][:count]


def _roles(name: str, columns: dict[str, list[str]]) -> dict[str, str]:
    def varies(cells: list[str]) -> bool:
        return len(set(cells)) > len(cells) / 2

    texts = [n for n, cells in columns.items() if varies(cells) and mean(" " in cell for cell in cells) > 0.5]
    rest = [n for n, cells in columns.items() if n not in texts and all(cells)]
    roles = dict(zip(texts, ("text", "text2"), strict=False))
    counts = all(cell.isdecimal() for cell in columns["1"]) and len(set(columns["1"])) == len(columns["1"])
    if "1" in rest and (counts or varies(columns["1"])) and (len(rest) > 1 or (counts and len(columns["1"]) > 10)):
        roles[rest.pop(0)] = "id"
    if len(rest) > 1:  # CoLA names each sentence's source beside its label
        rest = [n for n in rest if all(as_number(cell) is not None for cell in columns[n])] or rest
    if len(texts) not in (1, 2) or len(rest) > 1:
        raise InputError(
            f"{name} has no header, and its {len(columns)} columns do not show which is which. Add a header, or "
            "name them by number, such as --column_map 2=text 3=label."
        )
    return dict(sorted((roles | dict.fromkeys(rest, "label")).items()))
