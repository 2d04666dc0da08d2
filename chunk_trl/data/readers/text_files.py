"""Plain text files: a row per line for fine-tuning, or the whole text in pieces for pretraining."""

from collections.abc import Iterator
from typing import TextIO

from chunk_trl.data.readers.decoding import FILE_MARKS, UNDECODED_LINE, numbered_lines
from chunk_trl.data.readers.records import TOO_LONG, Broken, Reading, Record

PIECE_CHARS = 4096
_MOST_WHITE_SPACE = 100_000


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
