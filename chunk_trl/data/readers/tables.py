"""CSV and TSV as spreadsheets and people write them. A cell is always the text that was typed.

The `csv` module splits the cells. Its `Sniffer` and CleverCSV choose a dialect by counting characters, which cells of
prose and a title above the header mislead. We know the columns' names, so the header decides it.
"""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import dropwhile, islice, takewhile
from typing import Any, NamedTuple, TextIO

from chunk_trl.data.readers.records import (
    FENCE,
    FILE_MARKS,
    MAX_RECORD_CHARS,
    TOO_LONG,
    Broken,
    Reading,
    Record,
    fold,
    numbered_lines,
    quoted,
)
from chunk_trl.errors import InputError

_HEADER_WITHIN_LINES = 50
_WELL_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_BAD_QUOTE = 'a quoted cell is not closed, or holds a " that is not doubled ("")'


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def read_table(stream: TextIO, name: str, reading: Reading, usual_delimiter: str) -> Iterator[Record | Broken]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))  # It is global, and far lower than ours.
    top, delimiter, header = _find_header(stream, reading, usual_delimiter)
    if reading.numbered_columns:
        top, header = 0, [str(at + 1) for at in range(len(header))]
    names, width = [fold(cell) for cell in header], len(header)
    if twice := [column for column in reading.columns if names.count(column) > 1]:
        raise InputError(f"{name}, line {top}: two columns are named {quoted(min(twice))}; rename one.")
    if top > 1:
        reading.notes.append(f"{name}: the header is on line {top}; what is above it is not read.")
    if padded := top > 0 and _is_padded(stream, top, delimiter):
        reading.notes.append(f"{name}: a space follows the separators, in the header too, so it is not read as text.")
    quotes = delimiter != "\t" or not _quotes_are_text(stream, top, width, padded)

    for line, cells in _rows(stream, top, delimiter, quotes, padded):
        place = f"{name}, line {line}"
        if isinstance(cells, str):
            yield Broken(place, cells)
        elif any(cell.strip() for cell in cells[width:]):
            fix = f"put a cell that holds {quoted(delimiter)} in double quotes"
            yield Broken(place, f"{len(cells)} cells under a header of {width}; {fix}")
        elif width == 1 or not top or [fold(cell[:100]) for cell in cells] != names:  # Joined files repeat theirs.
            yield Record(place, dict(zip(header, cells, strict=False)), from_table=True)


def _find_header(stream: TextIO, reading: Reading, usual_delimiter: str) -> _Header:
    """The line and delimiter that give the most known column names; failing that, the widest first line."""
    lines = takewhile(lambda item: item[1] is not None, numbered_lines(stream))
    written = ((number, line) for number, line in lines if line and FENCE.sub("", line).strip())
    candidates = [
        _Header(number, delimiter, [cell.strip() for cell in cells])
        for number, line in islice(written, _HEADER_WITHIN_LINES)
        for delimiter in dict.fromkeys(usual_delimiter + ",;\t|")
        for cells in csv.reader([line[:100_000].rstrip("\n")], delimiter=delimiter, skipinitialspace=True)
    ] or [_Header(0, usual_delimiter, [])]

    def known(header: _Header) -> int:
        return len(reading.columns.intersection(map(fold, header.cells)))

    def filled(header: _Header) -> int:
        return sum(map(bool, header.cells))

    best = max(candidates, key=known)
    # One known word in a line as wide as those above it is a cell of data, not a header under a title.
    above = [filled(other) for other in candidates if other.delimiter == best.delimiter and other.line < best.line]
    if known(best) > 1 or (known(best) == 1 and sum(count >= filled(best) for count in above) <= (filled(best) == 1)):
        return best
    return max((other for other in candidates if other.line == candidates[0].line), key=filled)


def _is_padded(stream: TextIO, top: int, delimiter: str) -> bool:
    """Whether the file was typed as `a, b`. Stray spaces in the header alone say nothing about the cells."""
    rows = islice((cells for _, cells in _rows(stream, top - 1, delimiter)), _HEADER_WITHIN_LINES)
    seconds = [cells[1] for cells in takewhile(lambda cells: isinstance(cells, list), rows) if len(cells) > 1]
    # A cell that needs quotes may have them right after the separator.
    telling = seconds[:1] + [cell for cell in seconds[1:] if cell[:1] == " " or not {delimiter, '"', "\n"} & {*cell}]
    return len(telling) > 1 and all(cell.startswith(" ") for cell in telling)


def _quotes_are_text(stream: TextIO, top: int, width: int, padded: bool) -> bool:
    """Spreadsheets quote the cells of a TSV file and most programs do not: take the reading that fits the file."""
    stray, misfits = False, {True: 0, False: 0}
    for quotes in misfits:
        for _, cells in takewhile(lambda row: row[1] != TOO_LONG, _rows(stream, top, "\t", quotes, padded)):
            if isinstance(cells, str) or len(cells) != width:
                misfits[quotes] += 1
            elif not quotes:
                stray = stray or any('"' in cell and not _WELL_QUOTED.fullmatch(cell) for cell in cells)
    return misfits[False] < misfits[True] + stray


def _rows(
    stream: TextIO, top: int, delimiter: str, quotes: bool = True, padded: bool = False
) -> Iterator[tuple[int, list[str] | str]]:
    """Yield the first line of each row below line `top` that is not blank, with its cells or with what is wrong."""
    stream.seek(0)
    fenced = FENCE.match(stream.read(32).lstrip(FILE_MARKS))
    stream.seek(0)
    lines = dropwhile(lambda item: item[0] <= top, numbered_lines(stream, filler=delimiter))
    filler = str.maketrans("", "", delimiter + FILE_MARKS)
    again: deque[tuple[int, str | None]] = deque()
    row: list[tuple[int, str | None]] = []

    def feed() -> Iterator[str]:
        size = 0
        while item := again.popleft() if again else next(lines, None):
            if row or item[1] is None or item[1].translate(filler).strip():
                size = size * bool(row) + len(item[1] or "")
                row.append(item)
                if item[1] is None or size > MAX_RECORD_CHARS:
                    raise OverflowError
                yield item[1]

    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=delimiter, quoting=quoting, skipinitialspace=padded, strict=True):
                if any(cell.strip() for cell in cells) and not (fenced and len(cells) == 1 and FENCE.match(cells[0])):
                    yield row[0][0], cells
                row.clear()
            return
        except (csv.Error, OverflowError) as error:
            yield row[0][0], TOO_LONG if isinstance(error, OverflowError) else _BAD_QUOTE
            again.extendleft(reversed(row[1:]))  # An open quote swallows the rows after it.
            row.clear()
