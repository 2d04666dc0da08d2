"""The parts of a conversation, each of which must reach the text that is trained.

Templates leave things out in silence, and in two ways. One is by a part's place, as with a second call: a twin of the
conversation shows that, in which each part is a mark that occurs nowhere else. The other is by what the part says, as
with all that comes before a `</think>`, and only the real text shows that.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from chunk_trl.data.layouts.messages import Message

# A template may trim or escape the characters between these runs.
_RUN = re.compile(r"""[^\s\\"'<>&\x00-\x1f]+""")
_ROLES = {"system": "a system message", "user": "the user's", "assistant": "the assistant's", "tool": "a tool's result"}


@dataclass(frozen=True)
class Part:
    """`at` is the place of its message, or None for a part of a tool. `name` is for an error message."""

    at: int | None
    name: str
    text: str
    is_reasoning: bool = False

    def is_in(self, text: str) -> bool:
        if self.text in text:
            return True
        position = 0
        for run in _RUN.findall(self.text):
            if (position := text.find(run, position)) < 0:
                return False
            position += len(run)
        return True


def parts_of(messages: list[Message], tools: list[dict[str, Any]]) -> Iterator[Part]:
    for number, tool in enumerate(tools, 1):
        function, where = tool["function"], f"tool {number}"
        yield Part(None, where, str(function["name"]))
        yield Part(None, f"the description of {where}", str(function.get("description") or ""))
        parameters = function.get("parameters")
        properties = parameters.get("properties") if isinstance(parameters, dict) else None
        for name, schema in properties.items() if isinstance(properties, dict) else ():
            yield Part(None, f"a parameter of {where}", name)
            if isinstance(schema, dict):
                yield Part(None, f"the description of a parameter of {where}", str(schema.get("description") or ""))
    for at, message in enumerate(messages):
        where = f"message {at + 1}"
        if "reasoning_content" in message:
            yield Part(at, f"the reasoning of {where}", message["reasoning_content"], is_reasoning=True)
        yield Part(at, f"the text of {where} ({_ROLES[message['role']]})", message["content"])
        for number, call in enumerate(message.get("tool_calls", ()), 1):
            yield Part(at, f"tool call {number} of {where}", call["function"]["name"])
            for text in _texts(call["function"]["arguments"]):
                yield Part(at, f"an argument of tool call {number} of {where}", text)


def _texts(value: Any) -> Iterator[str]:
    """The keys, strings and numbers within a JSON value. Templates have their own spellings of true and null."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield key
            yield from _texts(member)
    elif isinstance(value, list):
        for member in value:
            yield from _texts(member)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def twin_of(messages: list[Message], tools: list[dict[str, Any]]) -> tuple[list[Message], list[dict[str, Any]]]:
    """A conversation of the same shape, with a mark for each part. Most rows of a data set share a few twins."""
    marks = (f"Zq{number}x" for number in count())

    def marked_tool() -> dict[str, Any]:
        name, description, parameter = next(marks), next(marks), next(marks)
        properties = {parameter: {"type": "string", "description": next(marks)}}
        parameters = {"type": "object", "properties": properties, "required": [parameter]}
        return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}

    twins, names = [], {}
    for message in messages:
        twin = message | {key: next(marks) for key in ("reasoning_content", "content") if message.get(key, "").strip()}
        if "tool_calls" in message:
            names = {call["id"]: next(marks) for call in message["tool_calls"]}
            twin["tool_calls"] = [
                call | {"function": {"name": names[call["id"]], "arguments": {next(marks): next(marks)}}}
                for call in message["tool_calls"]
            ]
        if "name" in message:
            twin["name"] = names.get(message.get("tool_call_id"), "tool")
        twins.append(twin)
    return twins, [marked_tool() for _ in tools]
