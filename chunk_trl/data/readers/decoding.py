"""Bytes to text, in one call for every format, and text to lines that keep the size limit."""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, TextIO

from chunk_trl.data.readers.records import MAX_RECORD_CHARS, BadRow, quoted
from chunk_trl.errors import InputError

# `cat` leaves a BOM wherever a file began, and DOS a Ctrl-Z where one ended.
FILE_MARKS = "\ufeff\x1a"
FENCE = re.compile(r"\A```\w*[ \t]*(\n|\Z)")  # around data that was copied from a chat or a README
UNDECODED_LINE = re.compile("(^.*[\udc80-\udcff].*\n?)", re.MULTILINE)
_BLOCK = 1 << 16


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
