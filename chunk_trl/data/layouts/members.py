"""The objects within a row. A key is taken when it is used, so that those which are left can be named."""

import json
import math
import re
from typing import Any

from chunk_trl.data.readers.json_values import Number, embedded, refuse_repeats
from chunk_trl.data.readers.records import BadRow, fold, quoted

_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
# The ways in which other trainers' data says whether a message is learned.
_VERB = "(?:(?:is|has|do|should|use|with|compute|calculate)_)?"
_LEARN = rf"weight|loss_(weight|scale)|(step_)?loss_mask|{_VERB}(loss|train(ing|able)?|learn(able)?)"
_MARK = re.compile(rf"{_LEARN}|(?P<skip>{_VERB}(mask(ed)?|ignored?|skip(ped)?)|(no|skip|ignore|mask)_loss)")


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def as_text(value: Any, what: str) -> str:
    """The text that a value stands for. Nothing, in any of its spellings, is the empty string."""
    if is_empty(value) or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Number):
        return value.typed
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, dict | list):
        kind = "an object" if isinstance(value, dict) else "a list"
        raise BadRow(f"{what} should be text, but is {kind}: {quoted(value)}; write it as one string")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def as_weight(value: Any) -> float | None:
    """A number or a truth value, however it was typed."""
    if value is None:
        return None
    try:
        return _TRUTHS[text] if (text := str(value).strip().lower()) in _TRUTHS else float(text)
    except ValueError:
        return None


def plain(value: Any) -> Any:
    """A copy that holds only what JSON has."""
    return json.loads(json.dumps(value, default=str))


class Members(dict[str, Any]):
    """An object under folded keys. Use it in a `with`: at the end, keys that still hold something join `unused`."""

    def __init__(self, value: Any, what: str, unused: dict[str, None]) -> None:
        if isinstance(value, str) and value.lstrip().startswith(("{", '"{')):
            value = embedded(value, what)
        if not isinstance(value, dict):
            raise BadRow(f"{what} should be an object, but is {quoted(value)}")
        refuse_repeats(value)
        self.what, self.unused = what, unused
        for key, item in value.items():
            if self.get(name := fold(key)) is None:
                self[name] = item
            elif item is not None and item != self[name]:
                raise BadRow(f"two keys of {what} are both read as {quoted(name)}; remove one")

    def __enter__(self) -> "Members":
        return self

    def __exit__(self, *error: object) -> None:
        if error[0] is None:
            self.unused.update((key, None) for key, value in self.items() if not is_empty(value))

    def take(self, *keys: str) -> Any:
        """The first of these that holds something."""
        filled = [key for key in keys if not is_empty(self.get(key))]
        return next((self.pop(key) for key in filled or keys if self.get(key) is not None), None)

    def marks(self) -> set[bool]:
        """What the keys that mark this object say on whether to learn it. A weight other than 0 or 1 stays unused."""
        if detail := next((key for key in ("train_detail", "training_detail") if self.get(key)), None):
            raise BadRow(f'{self.what} has "{detail}", but a message is learned whole or not at all; split it')
        said = set()
        if isinstance(self.get("label"), bool):  # any other label is a class
            said.add(self.pop("label"))
        for key in [key for key in self if not is_empty(self[key])]:
            if not (mark := _MARK.fullmatch(key)):
                continue
            weight = as_weight(self[key])
            if weight is None or weight < 0 or (key == "mask" and not isinstance(self[key], bool)):
                raise BadRow(f'"{key}": {quoted(self[key])} in {self.what} is unclear; write "weight": 0 or 1')
            said.add(bool(weight) != bool(mark["skip"]))
            if weight in (0, 1):
                del self[key]
        return said
