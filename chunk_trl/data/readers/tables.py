"""CSV and TSV as spreadsheets and people write them. A cell is always the text that was typed."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal, TextIO

from chunk_trl.data.readers.lines import numbered_lines
from chunk_trl.data.readers.records import MAX_RECORD_CHARS, TOO_LONG, Broken, Reading, Record, fold, quoted
from chunk_trl.errors import InputError

_HEADER_WITHIN_LINES = 50
_WELL_QUOTED = re.compile(r'"(?:[^"]|"")*+"')


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    header: list[str]
    header_line: int
    quotes: bool = True
    padded: bool = False


def read_table(stream: TextIO, name: str, reading: Reading, usual_delimiter: str) -> Iterator[Record | Broken]:
    # The csv module's limit is global and far lower than ours.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    dialect = _find_header(stream, reading, usual_delimiter)
    if dialect is None:
        return
    headed = not reading.numbered_columns
    if not headed:
        dialect = replace(dialect, header=[str(at + 1) for at in range(len(dialect.header))], header_line=0)
    names = [fold(cell) for cell in dialect.header]
    for column in reading.columns:
        if names.count(column) > 1:
            raise InputError(f"{name}, line {dialect.header_line}: two columns are named {quoted(column)}; rename one.")
    if dialect.header_line > 1:
        reading.notes.append(f"{name}: the header is on line {dialect.header_line}; what is above it is not read.")
    if headed and _is_padded(stream, dialect):
        dialect = replace(dialect, padded=True)
        reading.notes.append(f"{name}: a space follows the separators, in the header too, so it is not read as text.")
    if dialect.delimiter == "\t" and _quotes_are_text(stream, dialect):
        dialect = replace(dialect, quotes=False)

    header, width = [cell.strip() for cell in dialect.header], len(names)
    for line, cells in _rows(stream, dialect):
        place = f"{name}, line {line}"
        if isinstance(cells, str):
            yield Broken(place, cells)
        elif any(cell.strip() for cell in cells[width:]):
            yield Broken(
                place,
                f"{len(cells)} cells under a header of {width}; "
                f"put a cell that holds {quoted(dialect.delimiter)} in double quotes",
            )
        elif width == 1 or not headed or [fold(cell[:100]) for cell in cells] != names:  # Joined files repeat theirs.
            yield Record(place, dict(zip(header, cells, strict=False)), from_table=True)


def _find_header(stream: TextIO, reading: Reading, usual_delimiter: str) -> _Dialect | None:
    """The line and delimiter that give the most known column names; failing that, the widest early line."""
    lines = [(number, line) for number, line in islice(_until_too_long(stream), _HEADER_WITHIN_LINES) if line.strip()]
    candidates = [
        _Dialect(delimiter, _header_cells(line, delimiter), number)
        for number, line in lines
        for delimiter in dict.fromkeys(usual_delimiter + ",;\t|")
    ]
    if not candidates:
        return None

    def known(dialect: _Dialect) -> int:
        return len(reading.columns.intersection(fold(cell) for cell in dialect.header))

    def filled(dialect: _Dialect) -> int:
        return sum(bool(cell.strip()) for cell in dialect.header)

    best = max(candidates, key=known)
    rivals = [other for other in candidates if other.delimiter == best.delimiter]
    # One known word in a line as wide as those above it is a cell of data, not a header under a title.
    above = [filled(other) for other in rivals if other.header_line < best.header_line]
    if known(best) > 1 or (known(best) == 1 and sum(count >= filled(best) for count in above) <= (filled(best) == 1)):
        return best
    return max((other for other in candidates if other.header_line == lines[0][0]), key=filled)


def _until_too_long(stream: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in numbered_lines(stream):
        yield number, (line or "?")[:100_000]
        if line is None:
            return


def _header_cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True))


def _is_padded(stream: TextIO, dialect: _Dialect) -> bool:
    """Whether the file was typed as `a, b`. Stray spaces in the header alone say nothing about the cells."""
    from_header = _rows(stream, replace(dialect, header_line=dialect.header_line - 1))
    rows = (cells for _, cells in islice(from_header, _HEADER_WITHIN_LINES))
    padded = 0
    for cells in rows:
        if isinstance(cells, str):
            break
        if len(cells) > 1 and cells[1].startswith(" "):
            padded += 1
        elif len(cells) > 1 and not (padded and {dialect.delimiter, '"', "\n"}.intersection(cells[1])):
            return False  # But a cell that needs quotes may have them right after the separator.
    return padded > 1


def _quotes_are_text(stream: TextIO, dialect: _Dialect) -> bool:
    """Spreadsheets quote the cells of a TSV file and most programs do not: take the reading that fits the file."""
    stray, misfits = False, {True: 0, False: 0}
    for quotes in misfits:
        for _, cells in _rows(stream, replace(dialect, quotes=quotes)):
            if cells == TOO_LONG:
                break
            if isinstance(cells, str) or len(cells) != len(dialect.header):
                misfits[quotes] += 1
            elif not quotes:
                stray = stray or any('"' in cell and not _WELL_QUOTED.fullmatch(cell) for cell in cells)
    return misfits[False] < misfits[True] or (misfits[False] == misfits[True] and stray)


class _Feed:
    """Hands lines to the csv module, and remembers those of the current row so that they can be read again."""

    def __init__(self, lines: Iterator[tuple[int, str | None]]) -> None:
        self.lines = lines
        self.again: deque[tuple[int, str | None]] = deque()
        self.row: list[tuple[int, str | None]] = []
        self.size = 0

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        number, line = self.again.popleft() if self.again else next(self.lines)
        self.row.append((number, line))
        self.size += len(line or "")
        if line is None or self.size > MAX_RECORD_CHARS:
            raise OverflowError
        return line


def _rows(stream: TextIO, dialect: _Dialect) -> Iterator[tuple[int, list[str] | str]]:
    """Yield the first line of each row that is not blank, with its cells or with what is wrong."""
    stream.seek(0)
    feed = _Feed(islice(numbered_lines(stream), dialect.header_line, None))
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if dialect.quotes else csv.QUOTE_NONE
    reader = csv.reader(
        feed, delimiter=dialect.delimiter, quoting=quoting, skipinitialspace=dialect.padded, strict=True
    )
    while True:
        feed.row, feed.size = [], 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except (csv.Error, OverflowError) as error:
            quote = 'a quoted cell is not closed, or holds a " that is not doubled ("")'
            yield feed.row[0][0], TOO_LONG if isinstance(error, OverflowError) else quote
            # An open quote swallows the rows after it.
            feed.again.extendleft(reversed(feed.row[1:]))
        else:
            if any(cell.strip().strip("\x1a") for cell in cells):
                yield feed.row[0][0], cells
