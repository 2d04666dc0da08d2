"""What every reader yields, the limits that a record must keep, and the one call from bytes to lines of text."""

import io
import json
import re
import unicodedata
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import IO, Any, TextIO

from chunk_trl.errors import InputError

MAX_RECORD_CHARS = 16_000_000
MAX_NESTING = 64
MAX_MESSAGES = 10_000

TOO_LONG = f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters; split it into several rows"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels"
# `cat` leaves a BOM wherever a file began, and DOS a Ctrl-Z where one ended.
FILE_MARKS = "\ufeff\x1a"
FENCE = re.compile(r"\A```\w*[ \t]*(\n|\Z)")  # around data that was copied from a chat or a README
UNDECODED_LINE = re.compile("(^.*[\udc80-\udcff].*\n?)", re.MULTILINE)
_BLOCK = 1 << 16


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
    # What the paths of its images are relative to.
    folder: Path = Path()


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
    every_column: bool = False  # is decoded, as for rewards, which may read any
    images: bool = False  # the model takes them, so their columns are read too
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


def decoded(stream: IO[bytes], head: bytes, encoding: str | None) -> TextIO:
    """A byte that the encoding lacks stays in the text as a surrogate, so that `utf8` can name the row that has it."""
    try:
        return io.TextIOWrapper(stream, encoding or json.detect_encoding(head), "surrogateescape")
    except LookupError:
        raise InputError(f"--dataset_encoding {encoding} is not an encoding; try cp1252, gbk or shift_jis.") from None


def utf8(text: str) -> bytes:
    """Raises `BadRow` for what no tokenizer can take."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        code, before = ord(text[error.start]), quoted(text[: error.start].rpartition('"')[2][-20:])
        if 0xDC80 <= code <= 0xDCFF:
            raise BadRow(
                f"byte 0x{code - 0xDC00:02x} after {before} is not valid in the file's encoding; save the file as "
                "UTF-8, or name its encoding, such as --dataset_encoding cp1252"
            ) from None
        raise BadRow(f"\\u{code:04x} after {before} is half of a character; remove or complete it") from None


def numbered_lines(stream: TextIO, filler: str = "") -> Iterator[tuple[int, str | None]]:
    """Yield each line with its newline and its number from 1. A line over the limit comes as None.

    Lines of only white space and `filler` come many at a time, since a small gzip file can hold a billion of them.
    """
    lines, number = re.compile(rf"[\s{re.escape(filler + FILE_MARKS)}]*\n|.+\n?"), 1
    while block := stream.read(_BLOCK) + stream.readline(MAX_RECORD_CHARS + 1):
        for line in [block] if block.isspace() else lines.findall(block):
            yield number, line.strip(FILE_MARKS) if len(line) - line.endswith("\n") <= MAX_RECORD_CHARS else None
            number += line.count("\n")
        while block and not block.endswith("\n"):  # the rest of a line that is over the limit
            block = stream.readline(1 << 20)
            number += block.endswith("\n")
