"""One record's columns, found by their usual names or through `--column_map`."""

from collections.abc import Mapping
from typing import Any

from chunk_trl.data.layouts.renaming import Renaming
from chunk_trl.data.readers.decoding import utf8
from chunk_trl.data.readers.json_values import embedded
from chunk_trl.data.readers.records import BadRow, Record, quoted
from chunk_trl.data.sources.locate import listed

ID_COLUMNS = ("id", "idx", "index", "query_id", "paper_id")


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


def as_text(value: Any, what: str) -> str:
    """Text that a tokenizer can take, with a number as it was typed."""
    if isinstance(value, int | float):
        return getattr(value, "typed", str(value))
    if not isinstance(value, str | None):
        raise BadRow(f"{what} should be text, but is {quoted(value)}")
    if not (value and value.strip()):
        raise BadRow(f"{what} is empty")
    utf8(value)
    return value


def member(value: Any, key: str, kind: Any = object) -> Any:
    """`value[key]`, in a nested record whose shape has not been checked."""
    if not isinstance(value, dict) or value.get(key) is None:
        raise BadRow(f"{quoted(key)} is missing from {quoted(value)}")
    if not isinstance(value[key], kind):
        raise BadRow(f"{quoted(key)} should be of type {kind.__name__}, but is {quoted(value[key])}")
    return value[key]
