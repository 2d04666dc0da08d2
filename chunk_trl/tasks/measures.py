"""Labels that are numbers on a scale, as spreadsheets in any country write them."""

import re
from collections.abc import Mapping

from chunk_trl.data.readers.records import BadRow, quoted
from chunk_trl.errors import InputError
from chunk_trl.tasks.labels import as_number

_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_GROUPED = re.compile(r"-?\d{1,3}([., '])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+")
_LIKE_A_MEASURE = re.compile(r"[-+(]?[$\u20ac\u00a3]? ?\d+([., '\u2019]\d+)* ?[%$\u20ac\u00a3)]?")
_EITHER = re.compile(r"-?[1-9]\d{0,2}([.,])\d{3}")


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
