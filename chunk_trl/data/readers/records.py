"""What every reader yields, whatever the file format, and the limits that a record must keep."""

import unicodedata
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import islice
from typing import Any

MAX_RECORD_CHARS = 16_000_000
MAX_NESTING = 64
MAX_MESSAGES = 10_000

TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters; split it into several rows"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels"


class BadRow(Exception):
    """One row cannot be used. The message says why and what to do; whoever catches it adds where."""


class Drop(Exception):
    """One row is well formed but has nothing to teach. The message is the reason under which it is counted."""

    def __init__(self, reason: str, length: int = 0, prompt_length: int = 0) -> None:
        super().__init__(reason)
        self.length, self.prompt_length = length, prompt_length  # in tokens, of a row that max_length costs its answer


@dataclass(frozen=True, slots=True)
class Record:
    place: str
    fields: Mapping[str, Any]
    # A table holds only strings, so a list of messages in it is still to be decoded.
    from_table: bool = False
    # A long text comes in several records.
    continues: bool = False


@dataclass(frozen=True, slots=True)
class Broken:
    place: str
    problem: str


@dataclass(frozen=True)
class Reading:
    """How to read files. `columns` are the folded names that matter: they find a header and spare decoding the rest."""

    columns: frozenset[str]
    encoding: str | None = None
    text_column: str = "text"
    numbered_columns: bool = False  # a table has no header, and its columns are named 1, 2, ...
    corpus: bool = False  # for pretraining: a text file is one text, not a row a line
    marks: frozenset[str] = frozenset()  # more columns to decode, whose names are too common to find a header by
    endings: tuple[str, ...] = ()  # of files that a task reads by itself
    renames: Mapping[str, str] = field(default_factory=dict)
    found: list[str] = field(default_factory=list)  # every file and split in the places that were opened
    notes: list[str] = field(default_factory=list)


def take_head(records: Iterator[Record | Broken], count: int) -> Generator[Broken, None, list[Record | Broken]]:
    """Return so many records, from the first good one on. Broken ones before it are yielded, to be refused at once."""
    for record in records:
        if isinstance(record, Record):
            return [record, *islice(records, count - 1)]
        yield record
    return []


def fold(name: object) -> str:
    """The form in which column and role names are compared: " Non-Preferred Output" is non_preferred_output."""
    text = unicodedata.normalize("NFKC", str(name))
    return "_".join(text.replace("\ufeff", "").replace("\u200b", "").replace("-", " ").casefold().split())


def digest(content: Any) -> int:
    """A 64-bit hash of these bytes, which is the same in every process."""
    return int.from_bytes(blake2b(content, digest_size=8).digest())


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True


def quoted(value: object, limit: int = 60) -> str:
    """A short, printable form of something from the user's file, for a message."""
    text = str(value)
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:limit])
    return f'"{shown}…"' if len(text) > limit else f'"{shown}"'
