"""Labels go by name, from the data to the head and back, so that no order or numbering can mix them up."""

import math
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from chunk_trl.data.readers.records import BadRow, quoted
from chunk_trl.data.sources.locate import listed
from chunk_trl.tasks.readers.rows import as_text


def as_number(text: str) -> float | None:
    try:
        number = float(text.replace("\u2212", "-")) if "_" not in text else math.nan
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def label_name(value: Any, names: Sequence[str] | None) -> str | None:
    """One spelling for 1, "1" and "1.0", or the name that `names` gives that number. None is no label."""
    if value is None or (isinstance(value, float) and math.isnan(value)) or not str(value).strip():
        return None
    text = unicodedata.normalize("NFKC", as_text(value, "the label")).strip()
    if text.lower() in ("true", "false"):
        text = text.lower()
    elif (number := as_number(text)) is not None and number.is_integer():
        text = str(int(number))
    if not names:
        return text
    if name := next((name for name in names if name == text), None) or named_alike(names).get(loosely(text)):
        return name
    text = {"false": "0", "true": "1"}.get(text, text) if len(names) == 2 else text
    if text.isdecimal() and int(text) < len(names):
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
    return None


def warn_of_unseen(trained: Iterable[str], held_out: Mapping[str, str], what: str) -> None:
    """`held_out` gives the first place of each label."""
    if unseen := in_order(held_out.keys() - set(trained)):
        warnings.warn(
            f"The {what} {listed([quoted(name) for name in unseen])} occurs only in the held-out data, first at "
            f"{held_out[unseen[0]]}. The model cannot learn it, and those rows count against the score.",
            stacklevel=1,
        )
