"""Decode JSON so that nothing typed is lost: numbers keep their spelling, and a repeated key is an error."""

import ast
import json
import math
from typing import Any

from chunk_trl.data.readers.records import MAX_NESTING, TOO_DEEP, BadRow, quoted, too_deep

# Python's parser needs hundreds of bytes for each character of a literal.
_MAX_LITERAL_CHARS = 1_000_000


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
