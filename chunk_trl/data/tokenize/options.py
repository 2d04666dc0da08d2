"""`--chat_template_kwargs`: checked once, and written into the template that is saved with the model."""

import inspect
import re
from typing import Any

from transformers import PreTrainedTokenizerBase

from chunk_trl.data.layouts.members import plain
from chunk_trl.data.readers.json_files import embedded
from chunk_trl.data.readers.records import BadRow, quoted
from chunk_trl.data.tokenize.extensions import Source

_RESERVED = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages"} - {"documents"}


def read_options(value: Any, what: str) -> dict[str, Any]:
    options = embedded(value or {}, what)
    if not isinstance(options, dict):
        raise BadRow(f'{what} should be an object such as {{"enable_thinking": false}}, but is {quoted(options)}')
    if wrong := [key for key in options if key in _RESERVED or not str(key).isidentifier()]:
        raise BadRow(f"{what} cannot set {quoted(wrong[0])}")
    return plain(options)


def unread_options(template: Source | None, names: Any) -> list[str]:
    texts = template.values() if isinstance(template, dict) else [template or ""]
    return [name for name in names if not any(re.search(rf"\b{name}\b", text) for text in texts)]


def with_defaults(template: Any, options: dict[str, Any]) -> Any:
    """The template, rendering as it did in training unless its caller says otherwise."""
    if isinstance(template, dict):
        return {name: with_defaults(text, options) for name, text in template.items()}
    # Python's spelling of a JSON value is also Jinja's.
    lines = "".join(
        f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}\n"
        for name, value in options.items()
        if not unread_options(template, [name])
    )
    return lines + template.removeprefix(lines) if lines else template
