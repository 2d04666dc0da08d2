"""JSON Lines, JSON arrays and runs of indented objects, told apart by content and read a record at a time.

Nothing typed is lost in decoding: numbers keep their spelling, and a repeated key is an error.

Each record is parsed by the standard library; this file only finds where the next one starts. `json.load` would hold
the whole array. ijson and Arrow stream it, but neither goes on after a broken record, nor gives a record's line.
"""

import ast
import json
import math
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from chunk_trl.data.readers.records import (
    FENCE,
    FILE_MARKS,
    MAX_NESTING,
    MAX_RECORD_CHARS,
    TOO_DEEP,
    TOO_LONG,
    BadRow,
    Broken,
    Reading,
    Record,
    fold,
    numbered_lines,
    quoted,
    too_deep,
)
from chunk_trl.errors import InputError

# Python's parser needs hundreds of bytes for each character of a literal.
_MAX_LITERAL_CHARS = 1_000_000
_BLOCK = 1 << 18
_MARGIN = 256  # what is kept of the text that has been passed: enough for any indent
_VALUE = re.compile(rf"[^\s,{FILE_MARKS}]")  # A comma after a record is harmless.
_FENCE_END = re.compile(r"[^`\w]")
_WRAPPERS = ("data", "rows", "records", "items", "examples", "instances", "results", "train")
_Values = Iterator[tuple[str, Any] | Broken]


class Number(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 is not trained as 1.5."""

    __slots__ = ("typed",)
    typed: str

    def __new__(cls, typed: str) -> "Number":
        number = super().__new__(cls, typed)
        number.typed = str(typed)
        return number


class _Repeated(dict):
    key: str  # which came twice, with different values


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    for key, value in pairs if len(members) < len(pairs) else ():
        if members[key] != value:  # Not raised here: the reader must still learn where the record ends.
            members = _Repeated(members)
            members.key = key
            break
    return members


def refuse_repeats(value: Any) -> None:
    if isinstance(value, _Repeated):
        raise BadRow(f"the key {quoted(value.key)} comes twice in one object, with different values; keep one")


def _integer(typed: str) -> int | Number:
    return int(typed) if len(typed) < 4000 else Number(typed)  # Python refuses to convert longer ones.


def _constant(typed: str) -> Number | None:
    return None if math.isnan(float(typed)) else Number(typed)  # pandas writes an empty cell as NaN.


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=Number, parse_int=_integer, parse_constant=_constant)


def decode_at(text: str, start: int) -> tuple[Any, int]:
    """The value that starts here, and where it ends. Raises `JSONDecodeError`, or `BadRow` if it is nested too deep."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING and too_deep(value):
        raise BadRow(TOO_DEEP)
    return value, end


def embedded(value: Any, what: str) -> Any:
    """Decode a list or an object that was stored as a string: as JSON, or as the Python literal that pandas writes."""
    if not isinstance(value, str):
        return value
    try:
        decoded, end = decode_at(text := value.strip(), 0)
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        if (decoded := _python_literal(text)) is None:
            raise BadRow(f"{what} should hold JSON, but is {quoted(value)} ({error.msg})") from None
    encoded_twice = isinstance(decoded, str) and decoded.lstrip().startswith(("[", "{", '"'))
    return embedded(decoded, what) if encoded_twice else decoded


def _python_literal(text: str) -> Any:
    if len(text) > _MAX_LITERAL_CHARS or not text.startswith(("[", "{")):
        return None
    try:
        return decode_at(json.dumps(ast.literal_eval(text)), 0)[0]
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def read_json(stream: TextIO, name: str, reading: Reading) -> Iterator[Record | Broken]:
    per_line = _is_json_lines(FENCE.sub("", stream.read(_BLOCK).lstrip(FILE_MARKS)))
    stream.seek(0)
    values = _per_line(stream, name) if per_line else _free_form(_Window(stream), name)
    head = list(islice(values, 1))
    whole = head[0][1] if head and isinstance(head[0], tuple) else None
    if key := _wrapper_key(whole):
        head += islice(values, 1)
    if whole and key and len(head) == 1:
        others = ", ".join(other for other in whole if other != key) or "nothing else"
        reading.notes.append(f'{name}: read the list under "{key}" (the file also has {others}).')
        head = [(f'{name}, record {index} of "{key}"', value) for index, value in enumerate(whole[key], 1)]
    for item in chain(head, values):
        yield item if isinstance(item, Broken) else _record(*item, reading)


def _is_json_lines(head: str) -> bool:
    first, *rest = [line for line in head.lstrip().split("\n", 200)[:200] if line.strip()] or [""]
    if first.startswith("["):
        return bool(rest) and _is_whole(first) and _is_whole(rest[0])
    if first.strip() == "{":
        return any(line.startswith("{") and _is_whole(line) for line in rest)
    # An indented object closes on a line of its own.
    return bool(first) and (_is_whole(first) or not any(line.rstrip(", ") == "}" for line in rest))


def _is_whole(line: str) -> bool:
    try:
        return bool(decode_at(line.lstrip(), 0))
    except (json.JSONDecodeError, BadRow):
        return False


def _wrapper_key(value: Any) -> str | None:
    for key, rows in value.items() if isinstance(value, dict) else ():
        if key.casefold() in _WRAPPERS and isinstance(rows, list) and rows and isinstance(rows[0], dict):
            return key
    return None


def _record(place: str, value: Any, reading: Reading) -> Record | Broken:
    if isinstance(value, str) and value.startswith("{") and not reading.corpus and _is_whole(value):
        inner, end = decode_at(value, 0)  # a row that was encoded twice
        value = inner if not value[end:].strip() and reading.columns.intersection(map(fold, inner)) else value
    if isinstance(value, dict):
        return Record(place, value)
    if isinstance(value, str):
        return Record(place, {reading.text_column: value})
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return Record(place, {"messages": value})
    return Broken(place, f"a row should be a JSON object, but this is {json.dumps(value)[:40]}")


def _problem(error: json.JSONDecodeError | BadRow) -> str:
    if isinstance(error, BadRow):
        return str(error)
    rest = error.doc[error.pos : error.pos + 40].partition("\n")[0]
    return f"not valid JSON ({error.msg.removesuffix(' at')} at {quoted(rest, 30) if rest else 'the end of the line'})"


def _per_line(stream: TextIO, name: str) -> _Values:
    for number, line in numbered_lines(stream, filler=","):
        place, values, end = f"{name}, line {number}", [], 0
        try:
            if line is None:
                raise BadRow(TOO_LONG)
            line = FENCE.sub("", line).rstrip("\n")
            while start := _VALUE.search(line, end):
                value, end = decode_at(line, start.start())
                values.append((place, value))
        except (json.JSONDecodeError, BadRow) as error:
            yield Broken(place, _problem(error) + (f", column {error.colno}" if hasattr(error, "colno") else ""))
        else:
            yield from values


class _Window:
    """The part of a stream that holds the record being read, and the line on which that record starts."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self.text, self.at, self.line = stream, "\n", 1, 1

    def grow(self) -> bool:
        if more := self.stream.read(max(_BLOCK, len(self.text) - self.at)):
            self.text, self.at = self.text[max(self.at - _MARGIN, 0) :] + more, min(self.at, _MARGIN)
        return bool(more)

    def advance(self, to: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, to), to

    def seek(self, pattern: re.Pattern[str]) -> str:
        """Move to the next character that matches and return it, or "" at the end."""
        while not (found := pattern.search(self.text, self.at)):
            self.advance(len(self.text))
            if not self.grow():
                return ""
            self.advance(len(self.text) - len(self.text[self.at :].lstrip()))  # far quicker than the pattern
        self.advance(found.start())
        return found[0]

    def take(self) -> Any:
        while True:
            try:
                value, end = decode_at(self.text, self.at)
            except json.JSONDecodeError as error:
                if error.pos < len(self.text) - 16 and not error.msg.startswith("Unterminated"):
                    raise  # The fault is not where the window cuts the record.
                if len(self.text) - self.at > MAX_RECORD_CHARS:
                    raise BadRow(TOO_LONG) from None
                if not self.grow():
                    raise
                continue
            if end - self.at > MAX_RECORD_CHARS:
                raise BadRow(TOO_LONG)
            if end < len(self.text) or not self.grow():
                self.advance(end)
                return value


def _free_form(window: _Window, name: str) -> _Values:
    in_array, index, due = False, 0, _VALUE
    while char := window.seek(due):
        if char == ("]" if in_array else "["):
            in_array = not in_array
            window.advance(window.at + 1)
            continue
        if due is _VALUE and char == "`":
            window.seek(_FENCE_END)
            continue
        index, line, due = index + 1, window.line, _VALUE
        try:
            yield f"{name}, line {line} (record {index})", window.take()
        except (json.JSONDecodeError, BadRow) as error:
            line += window.text.count("\n", window.at, getattr(error, "pos", 0))
            place = f"{name}, line {line} (record {index})"
            if not (indent := re.search(r"\n[ \t]*\Z", window.text[max(window.at - _MARGIN, 0) : window.at])):
                raise InputError(
                    f"{place}: {_problem(error)}. The records of this file do not each open a line, so there is no "
                    "telling where the next one starts, and this one cannot be skipped: mend it."
                ) from None
            yield Broken(place, _problem(error))
            window.advance(window.at + 1)
            due = re.compile(rf"\{{(?<={indent[0]}\{{)")
    if in_array and due is _VALUE:
        yield Broken(f"{name}, line {window.line}", "the file ends before its closing ]; it may have been cut short")
