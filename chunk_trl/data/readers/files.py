"""Open one file, decide what it is, and read it. Plain text gives a row per line, or for pretraining long pieces."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, TextIO

from chunk_trl.data.readers.columnar import read_parquet
from chunk_trl.data.readers.json_files import read_json
from chunk_trl.data.readers.records import (
    FILE_MARKS,
    TOO_LONG,
    UNDECODED_LINE,
    Broken,
    Reading,
    Record,
    decoded,
    fold,
    numbered_lines,
)
from chunk_trl.data.readers.tables import read_table
from chunk_trl.errors import InputError

KINDS = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".txt": "text",
    ".text": "text",
}
CORPUS_KINDS = KINDS | dict.fromkeys((".md", ".rst", ".tex", ".raw", ".tokens"), "text")
_OPENS_LIKE_JSON = re.compile(r'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:')
_OTHER_FILES = {
    b"PK\x03\x04": "is a workbook or a zip archive; save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "is an Office document; save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it, or use gzip",
    b"\xfd7zXZ": "is compressed with xz; unpack it, or use gzip",
    b"version https://git-lfs": "is a Git LFS pointer, not the data; fetch it with `git lfs pull`",
}
_OF_AN_IMAGE_FOLDER = {"file_name": "image", "file_names": "images"}  # the columns of `datasets`' metadata files
PIECE_CHARS = 4096
_MOST_WHITE_SPACE = 100_000


def kind_by_name(path: Path, kinds: dict[str, str] = KINDS) -> str | None:
    return kinds.get(Path(path.name.lower().removesuffix(".gz").removesuffix(".gzip")).suffix)


def read_file(path: Path, reading: Reading) -> Iterator[Record | Broken]:
    name, kind = str(path), kind_by_name(path)
    if is_index := reading.images and path.name.lower().startswith("metadata."):
        reading = replace(reading, marks=reading.marks | _OF_AN_IMAGE_FOLDER.keys())
    with open_text(path, reading) as text:
        if kind == "parquet" or _magic(text.buffer).startswith(b"PAR1"):
            records = read_parquet(text.buffer, name, reading)
        else:
            records = _read_text(text, name, kind, reading)
        for record in records:
            if reading.images and isinstance(record, Record):
                record = replace(record, folder=path.parent, fields=_as_images(record) if is_index else record.fields)
            yield record


def _as_images(record: Record) -> dict[str, Any]:
    return {_OF_AN_IMAGE_FOLDER.get(fold(name), name): value for name, value in record.fields.items()}


@contextmanager
def open_text(path: Path, reading: Reading) -> Iterator[TextIO]:
    """A file's text, unpacked and decoded."""
    try:
        with path.open("rb") as raw:
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic = _magic(stream)
            for signature, problem in _OTHER_FILES.items():
                if magic.startswith(signature):
                    raise InputError(f"{path} {problem}.")
            yield decoded(stream, magic, reading.encoding)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}); fetch or write it again.") from error
    except UnicodeError as error:
        raise InputError(f"{path} cannot be decoded ({error}); name its encoding with --dataset_encoding.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error


def _magic(stream: IO[bytes]) -> bytes:
    magic = stream.read(32)
    stream.seek(0)
    return magic


def _read_text(text: TextIO, name: str, kind: str | None, reading: Reading) -> Iterator[Record | Broken]:
    head = text.read(4096).lstrip(FILE_MARKS)
    text.seek(0)
    if kind == "json" or _OPENS_LIKE_JSON.match(head):
        return read_json(text, name, reading)
    # Excel's "Text (tab delimited)" and "Unicode text" are tables named .txt.
    named_columns = reading.columns.intersection(map(str.strip, head.partition("\n")[0].casefold().split("\t")))
    if kind in ("csv", "tsv") or len(named_columns) > 1:
        return read_table(text, name, reading, "," if kind == "csv" else "\t")
    if reading.corpus:
        if head.count("\0") > 1 + len(head) // 100:  # Scraped text has a stray NUL now and then.
            raise InputError(f"{name} is not text, or is in an encoding that --dataset_encoding must name.")
        return read_whole(text, name, reading)
    if kind == "text":
        return read_lines(text, name, reading)
    raise InputError(f"{name}: cannot tell its format. Give it one of these endings: {', '.join(KINDS)}.")


def read_lines(stream: TextIO, name: str, reading: Reading) -> Iterator[Record | Broken]:
    for number, line in numbered_lines(stream):
        if line is None:
            yield Broken(f"{name}, line {number}", TOO_LONG)
        elif (text := line.strip("\n" + FILE_MARKS)).strip():
            yield Record(f"{name}, line {number}", {reading.text_column: text})


def read_whole(stream: TextIO, name: str, reading: Reading) -> Iterator[Record]:
    """Records that join up to the file's text. A line that cannot be decoded is one of its own, and so is named."""
    text, first, number, continues = "", 1, 1, False
    while block := stream.read(PIECE_CHARS) + stream.readline(PIECE_CHARS):
        block = block.strip(FILE_MARKS).replace("\n\ufeff", "\n")
        for piece in [block] if block.isascii() else UNDECODED_LINE.split(block):
            # White space stays with the text before it: a record of nothing else is dropped as empty.
            if (piece.strip() and text.strip()) or len(text) > _MOST_WHITE_SPACE + 2 * PIECE_CHARS:
                yield Record(f"{name}, line {first}", {reading.text_column: text}, continues=continues)
                text, continues = "", True
            first = number if piece.strip() or not text else first
            text, number = text + piece, number + piece.count("\n")
    if text:
        yield Record(f"{name}, line {first}", {reading.text_column: text}, continues=continues)
