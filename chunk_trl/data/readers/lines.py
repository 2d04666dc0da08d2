"""Lines of a text stream, without ever holding one that is over the size limit."""

from collections.abc import Iterator
from typing import TextIO

from chunk_trl.data.readers.records import MAX_RECORD_CHARS


def numbered_lines(stream: TextIO) -> Iterator[tuple[int, str | None]]:
    """Yield each line with its newline and its number from 1. A line over the limit comes as None."""
    number = 0
    while line := stream.readline(MAX_RECORD_CHARS + 1):
        number += 1
        if len(line) <= MAX_RECORD_CHARS or line.endswith("\n"):
            yield number, line
            continue
        yield number, None
        while line and not line.endswith("\n"):
            line = stream.readline(1 << 20)
