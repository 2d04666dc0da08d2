"""Labels go by name, so that no order or numbering can mix them up. Those on a scale are numbers, in any spelling."""

import math
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from chunk_trl.data.readers.records import BadRow, quoted, utf8
from chunk_trl.data.sources.locate import listed
from chunk_trl.errors import InputError

_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_GROUPED = re.compile(r"-?\d{1,3}([., '])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+")
_LIKE_A_MEASURE = re.compile(r"[-+(]?[$\u20ac\u00a3]? ?\d+([., '\u2019]\d+)* ?[%$\u20ac\u00a3)]?")
_EITHER = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")


def as_text(value: Any, what: str) -> str:
    """Text that a tokenizer can take, with a number as it was typed."""
    if isinstance(value, int | float):
        return getattr(value, "typed", str(value))
    if not isinstance(value, str | None):
        raise BadRow(f"{what} should be text, but is {quoted(value)}")
    if not (value and value.strip()):
        raise BadRow(f"{what} is empty")
    utf8(value)
    return value


def as_number(text: str) -> float | None:
    try:
        number = float(text.replace("\u2212", "-")) if "_" not in text else math.nan
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def label_name(value: Any, names: Sequence[str] | None) -> str | None:
    """One spelling for 1, "1" and "1.0", or the name that `names` gives that number. None is no label.

    01 and 1e3 are codes, and stay as they were typed.
    """
    if value is None or (isinstance(value, float) and math.isnan(value)) or not str(value).strip():
        return None
    text = unicodedata.normalize("NFKC", as_text(value, "the label")).strip()
    if text.lower() in ("true", "false"):
        text = text.lower()
    elif as_number(text) is not None and not re.match(r"\W?0\d|\d+[eE]\d", text):
        number = Decimal(text.replace("\u2212", "-"))  # A float would merge long codes.
        text = str(int(number)) if number == int(number) else text
    if not names:
        return text
    if name := next((name for name in names if name == text), None) or named_alike(names).get(loosely(text)):
        return name
    coded = any(map(str.isdecimal, names))
    text = {"false": "0", "true": "1"}.get(text, text) if len(names) == 2 else text
    if text.isdecimal() and len(text) < 10 and int(text) < len(names) and not (text[:1] == "0" != text and coded):
        return names[int(text)]
    if text in ("-1", "-"):  # how published data sets mark a row without an answer
        return None
    raise BadRow(f"the label {quoted(text)} is none of {listed(list(names), 10)}, nor 0 to {len(names) - 1}")


def loosely(name: str) -> str:
    """What two spellings of one label have in common."""
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".")


def named_alike(names: Iterable[str]) -> dict[str, str]:
    return {loosely(name): name for name in names}


def in_order(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=lambda name: (as_number(name) is None, as_number(name) or 0, name))


def has_names(labels: Sequence[str]) -> bool:
    """Whether a head's labels say anything. transformers calls unnamed ones LABEL_0, LABEL_1 and so on."""
    return any(label != f"LABEL_{number}" for number, label in enumerate(labels))


def match_head(names: Sequence[str], head: Sequence[str]) -> dict[str, int] | None:
    """Where each of the data's labels is in the model's own head, or None if that head is for other labels."""
    for spelling in (str, loosely):
        places = {spelling(label): number for number, label in enumerate(head)}
        if all(spelling(name) in places for name in names):
            return {name: places[spelling(name)] for name in names}
    by_number = {name: number for name in names for number, label in enumerate(head) if _same_number(name, label)}
    return by_number if len(set(by_number.values())) == len(names) else None


def _same_number(name: str, label: str) -> bool:
    return name.isdecimal() and label.isdecimal() and name.lstrip("0") == label.lstrip("0")


def require_one_spelling(places: Mapping[str, str], what: str) -> None:
    """`places` gives the first place of each label."""
    alike = named_alike(places)
    if odd := next((name for name in places if alike[loosely(name)] != name), None):
        twins = [f"{quoted(name)} ({places[name]})" for name in places if loosely(name) == loosely(odd)]
        raise InputError(f"One {what} is spelled {listed(twins)}. Use one spelling, or list the labels with --labels.")


def warn_of_unseen(trained: Iterable[str], held_out: Mapping[str, str], what: str) -> None:
    """`held_out` gives the first place of each label."""
    if unseen := in_order(held_out.keys() - set(trained)):
        warnings.warn(
            f"The {what} {listed([quoted(name) for name in unseen])} occurs only in the held-out data, first at "
            f"{held_out[unseen[0]]}. The model cannot learn it, and those rows count against the score.",
            stacklevel=1,
        )


def measure(label: str) -> float:
    text = label.replace("\u2212", "-")
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    number = as_number(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
    if number is None:
        raise BadRow(f"the label {quoted(label)} is not a number, which regression needs")
    return number


def refuse_thousands(places: Mapping[str, str]) -> None:
    """1.200 is read as a fraction, which is wrong beside 4,5. `places` gives the first place of each label."""
    marks = {found[1]: name for name in places if (found := re.search(r"([.,])\d+$", name)) and not _either(name)}
    for name, place in places.items():
        if other := _either(name) and marks.get("," if "." in name else "."):
            raise InputError(
                f"{place}: the label {quoted(name)} may be in thousands or a fraction, since another is "
                f"{quoted(other)}. Write the numbers without a mark between thousands."
            )


def _either(name: str) -> bool:
    return bool(_EITHER.fullmatch(name))


def are_measures(places: Mapping[str, str]) -> bool:
    """Whether the labels are numbers on a scale. Labels that only nearly are would silently become classes."""
    fractions = [name for name in places if "." in name and as_number(name) is not None]
    words = [name for name in places if as_number(name) is None]
    nearly = [name for name in words if _LIKE_A_MEASURE.fullmatch(name.replace("\u2212", "-"))]
    if words and len(fractions) + len(nearly) > len(words) - len(nearly):
        odd = min(reversed(words), key=lambda name: (name in nearly, bool(_DECIMAL_COMMA.fullmatch(name))))
        raise InputError(
            f"{places[odd]}: the label {quoted(odd)} is not a plain number, among labels that look like measures. "
            "Mend it, or say which they are: --problem_type regression (which reads 2,5 as 2.5) or classification."
        )
    return bool(fractions) and not words
