"""Plain text files: a row per line for fine-tuning, or the whole text in pieces for pretraining."""

import re
from collections.abc import Iterator
from typing import TextIO

from chunk_trl.data.readers.lines import numbered_lines
from chunk_trl.data.readers.records import MAX_RECORD_CHARS, TOO_LONG, Broken, Reading, Record

PIECE_CHARS = 4096
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_lines(stream: TextIO, name: str, reading: Reading) -> Iterator[Record | Broken]:
    for number, line in numbered_lines(stream):
        if line is None:
            yield Broken(f"{name}, line {number}", TOO_LONG)
        elif (text := line.strip("\n\ufeff\x1a")).strip():
            yield Record(f"{name}, line {number}", {reading.text_column: text})


def read_whole(stream: TextIO, name: str, reading: Reading) -> Iterator[Record]:
    """Records that join up to the file's text. A line that cannot be decoded is one of its own, and so is named."""
    lines: list[str] = []
    size, first, number = 0, 1, 1
    filled = damaged = continues = False
    while line := stream.readline(PIECE_CHARS):
        line = line.lstrip("\ufeff").rstrip("\x1a")
        bad = not line.isascii() and bool(_UNDECODED.search(line))
        # White space stays with the text before it: a record of nothing else would be dropped as empty.
        due = bad or damaged or size >= PIECE_CHARS
        if (due and filled and line.strip()) or size > MAX_RECORD_CHARS:
            yield Record(f"{name}, line {first}", {reading.text_column: "".join(lines)}, continues=continues)
            lines, size, filled, damaged, continues = [], 0, False, False, True
        if not filled:
            first, filled, damaged = number, bool(line.strip()), bad
        lines.append(line)
        size += len(line)
        number += line.endswith("\n")
    if lines:
        yield Record(f"{name}, line {first}", {reading.text_column: "".join(lines)}, continues=continues)
