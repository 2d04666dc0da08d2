"""JSON Lines, JSON arrays and runs of indented objects, told apart by content and read a record at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from chunk_trl.data.readers.json_values import DECODER
from chunk_trl.data.readers.lines import numbered_lines
from chunk_trl.data.readers.records import (
    MAX_NESTING,
    MAX_RECORD_CHARS,
    TOO_DEEP,
    TOO_LONG,
    Broken,
    Reading,
    Record,
    quoted,
    too_deep,
)
from chunk_trl.errors import InputError

_BLOCK = 1 << 18
# A comma after a record is harmless, and `cat` leaves a BOM wherever a file began.
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
_WRAPPERS = ("data", "rows", "records", "items", "examples", "instances", "results", "train")


def read_json(stream: TextIO, name: str, reading: Reading) -> Iterator[Record | Broken]:
    head = stream.read(_BLOCK)
    stream.seek(0)
    values = _per_line(stream, name) if _is_json_lines(head) else _free_form(_Window(stream), name)
    first = next(values, None)
    key = _wrapper_key(first[1]) if isinstance(first, tuple) else None
    second = next(values, None) if key else None
    if key and second is None and isinstance(first, tuple):
        others = ", ".join(other for other in first[1] if other != key) or "nothing else"
        reading.notes.append(f'{name}: read the list under "{key}" (the file also has {others}).')
        for index, value in enumerate(first[1][key], 1):
            yield _record(f'{name}, record {index} of "{key}"', value, reading)
        return
    for group in ((first, second), values):
        for item in group:
            if item is not None:
                yield item if isinstance(item, Broken) else _record(*item, reading)


def _is_json_lines(head: str) -> bool:
    lines = [line for line in head.split("\n", 200)[:200] if line.strip()]
    if not lines:
        return True
    if lines[0].lstrip().startswith("["):
        return len(lines) > 1 and _is_whole(lines[0]) and _is_whole(lines[1])
    if lines[0].strip() != "{":
        # An indented object closes on a line of its own.
        return _is_whole(lines[0]) or not any(line.rstrip(", ") == "}" for line in lines)
    return any(line.startswith("{") and _is_whole(line) for line in lines)


def _is_whole(line: str) -> bool:
    try:
        DECODER.raw_decode(line.lstrip())
    except (json.JSONDecodeError, RecursionError):
        return False
    return True


def _wrapper_key(value: Any) -> str | None:
    for key, rows in value.items() if isinstance(value, dict) else ():
        if key.casefold() in _WRAPPERS and isinstance(rows, list) and rows and isinstance(rows[0], dict):
            return key
    return None


def _record(place: str, value: Any, reading: Reading) -> Record | Broken:
    if isinstance(value, dict):
        return Record(place, value)
    if isinstance(value, str):
        return Record(place, {reading.text_column: value})
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return Record(place, {"messages": value})
    return Broken(place, f"a row should be a JSON object, but this is {json.dumps(value)[:40]}")


def _decode(text: str, start: int) -> tuple[Any, int]:
    value, end = DECODER.raw_decode(text, start)
    if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING and too_deep(value):
        raise RecursionError
    return value, end


def _skip_gap(text: str, start: int) -> int:
    gap = _GAP.match(text, start)
    return gap.end() if gap else start


def _invalid(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos : error.pos + 40].partition("\n")[0]
    found = quoted(rest, 30) if rest else "the end of the line"
    return f"not valid JSON ({error.msg.removesuffix(' at')} at {found})"


def _per_line(stream: TextIO, name: str) -> Iterator[tuple[str, Any] | Broken]:
    for number, line in numbered_lines(stream):
        place = f"{name}, line {number}"
        if line is None:
            yield Broken(place, TOO_LONG)
            continue
        line, values, position = line.rstrip("\n"), [], 0
        try:
            while (position := _skip_gap(line, position)) < len(line):
                value, position = _decode(line, position)
                values.append(value)
        except json.JSONDecodeError as error:
            yield Broken(place, f"{_invalid(error)}, column {error.colno}")
        except RecursionError:
            yield Broken(place, TOO_DEEP)
        else:
            yield from ((place, value) for value in values)


class _Window:
    """The part of a stream that holds the record being read, and the line on which that record starts."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.text, self.position, self.line = stream, "", 0, 1
        # The spaces before the current record, if it opens its line.
        self.indent: str | None = ""

    def grow(self) -> bool:
        kept = self.text[self.position :]
        more = self.stream.read(max(_BLOCK, len(kept)))
        if more:
            self.text, self.position = kept + more, 0
        return bool(more)

    def advance(self, position: int) -> None:
        passed = self.text[self.position : position]
        self.line += passed.count("\n")
        _, newline, rest = passed.rpartition("\n")
        if rest.strip():
            self.indent = None
        elif newline or self.indent is not None:
            self.indent = rest if newline else f"{self.indent}{rest}"
        self.position = position

    def peek(self) -> str:
        """The first character of whatever comes next, or "" at the end."""
        while True:
            self.advance(_skip_gap(self.text, self.position))
            if self.position < len(self.text) or not self.grow():
                return self.text[self.position : self.position + 1]

    def take(self) -> Any:
        while True:
            try:
                value, end = _decode(self.text, self.position)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if may_be_cut and len(self.text) - self.position > MAX_RECORD_CHARS:
                    raise OverflowError from None
                if not (may_be_cut and self.grow()):
                    raise
                continue
            if end - self.position > MAX_RECORD_CHARS:
                raise OverflowError
            if end < len(self.text) or not self.grow():
                self.advance(end)
                return value

    def skip_to_sibling(self, indent: str) -> None:
        """Move to the next line that opens an object at this indent, or to the end."""
        marker = f"\n{indent}{{"
        while (found := self.text.find(marker, self.position)) < 0:
            self.advance(max(self.position, len(self.text) - len(marker)))
            if not self.grow():
                self.advance(len(self.text))
                return
        self.advance(found + len(marker) - 1)


def _free_form(window: _Window, name: str) -> Iterator[tuple[str, Any] | Broken]:
    in_array, index, lost_place = False, 0, False
    while next_char := window.peek():
        if next_char == ("]" if in_array else "["):
            in_array = not in_array
            window.advance(window.position + 1)
            continue
        index += 1
        line, indent = window.line, window.indent
        try:
            value = window.take()
        except json.JSONDecodeError as error:
            line += window.text.count("\n", window.position, error.pos)
            problem = _invalid(error)
        except RecursionError:
            problem = TOO_DEEP
        except OverflowError:
            problem = TOO_LONG
        else:
            lost_place = False
            yield f"{name}, line {line} (record {index})", value
            continue
        place = f"{name}, line {line} (record {index})"
        if indent is None:
            raise InputError(
                f"{place}: {problem}. The records of this file do not each open a line, so there is no telling "
                "where the next one starts, and this one cannot be skipped: mend it."
            )
        yield Broken(place, problem)
        window.skip_to_sibling(indent)
        lost_place = True
    if in_array and not lost_place:
        yield Broken(f"{name}, line {window.line}", "the file ends before its closing ]; it may have been cut short")
