"""Decode JSON so that nothing typed is lost: numbers keep their spelling, and a repeated key is an error."""

import ast
import json
import math
from typing import Any

from chunk_trl.data.readers.records import TOO_DEEP, BadRow, quoted, too_deep

# Python's parser needs hundreds of bytes for each character of a literal.
_MAX_LITERAL_CHARS = 1_000_000


class Number(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 is not trained as 1.5."""

    typed: str

    def __new__(cls, typed: str) -> "Number":
        number = super().__new__(cls, typed)
        number.typed = str(typed)
        return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if members[key] != value:
                # Not raised here: the reader must still learn where the record ends.
                return Repeated(members, key)
    return members


class Repeated(dict):
    """An object in which `key` came twice with different values."""

    def __init__(self, members: dict[str, Any], key: str) -> None:
        super().__init__(members)
        self.key = key


def refuse_repeats(value: Any) -> None:
    if isinstance(value, Repeated):
        raise BadRow(f"the key {quoted(value.key)} comes twice in one object, with different values; keep one")


def _integer(typed: str) -> int | Number:
    return int(typed) if len(typed) < 4000 else Number(typed)  # Python refuses to convert longer ones.


def _constant(typed: str) -> Number | None:
    return None if math.isnan(float(typed)) else Number(typed)  # pandas writes an empty cell as NaN.


DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=Number, parse_int=_integer, parse_constant=_constant)


def embedded(value: Any, what: str) -> Any:
    """Decode a list or an object that was stored as a string: as JSON, or as the Python literal that pandas writes."""
    if not isinstance(value, str):
        return value
    try:
        decoded = DECODER.decode(value)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        decoded = _python_literal(value)
        if decoded is None:
            raise BadRow(f"{what} should hold JSON, but is {quoted(value)} ({error.msg})") from None
    if too_deep(decoded):
        raise BadRow(TOO_DEEP)
    return decoded


def _python_literal(text: str) -> Any:
    if len(text) > _MAX_LITERAL_CHARS or not text.lstrip().startswith(("[", "{")):
        return None
    try:
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
