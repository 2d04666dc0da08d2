"""Bring every dialect of chat message (OpenAI, ShareGPT, Anthropic, Gemini) to the one that chat templates read."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from chunk_trl.data.layouts.images import PLACEHOLDER
from chunk_trl.data.layouts.members import Members, as_text, as_weight, is_empty
from chunk_trl.data.layouts.tools import read_call
from chunk_trl.data.readers.json_files import embedded
from chunk_trl.data.readers.pictures import IMAGE_COLUMN, held_in
from chunk_trl.data.readers.records import MAX_MESSAGES, BadRow, as_list, fold, quoted

Message = dict[str, Any]

_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai"),
    "function_call": ("function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "tool_result", "ipython"),
}
ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
MEDIA = re.compile(r"(image|img|video|audio)s?(_?(path|url|file|file_?name|base64|bytes|list)s?|_?\d+)?")
_ROLE_KEYS = ("role", "from", "speaker", "author")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal", "message")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CHANNELS = ("analysis", "commentary", "final")  # of gpt-oss's Harmony format; the first holds the reasoning
_PART_NAMES = {
    "text": ("text", "input_text", "output_text", "refusal"),
    "reasoning": ("thinking", "reasoning", "reasoning_text"),
    "call": ("tool_use", "tool_call", "function_call", "functioncall"),
    "result": ("tool_result", "tool_response", "function_response", "functionresponse"),
    "image": ("image", "image_url", "input_image", "inlinedata", "inline_data"),
}
ONLY_TEXT = "only text can be trained on here: images need `sft` or `dpo`, and a model that takes them"
NO_SOUND = "sound and video cannot be trained on"
_PARTS = {name: kind for kind, names in _PART_NAMES.items() for name in names}


def is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(fold(key) in (*_ROLE_KEYS, "messages") for key in first)


@dataclass
class _Content:
    """What the parts of one message come to. `marks` has what each of them says on whether to learn it."""

    text: str = ""
    reasoning: str = ""
    calls: list[Message] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    marks: set[bool | None] = field(default_factory=set)
    images: list[Any] = field(default_factory=list)  # for each placeholder so far; None if the row's column has it


@dataclass
class MessageReader:
    """Reads the messages of one row. Keys that it has no use for join `unused`."""

    roles: Mapping[str, str]
    unused: dict[str, None]
    tools: Any = None  # OpenAI's preference layout keeps them beside the messages
    takes_images: bool = False

    def read(self, value: Any, what: str, mask: Any = None) -> list[Message]:
        """Messages with `role`, a string `content`, and where given `tool_calls`, `reasoning_content` and `weight`.

        `mask` has a weight for each message.
        """
        value = embedded(value, what) if value else []
        if isinstance(value, dict) and "messages" in map(fold, value):
            with Members(value, what, self.unused) as wrapper:
                value, self.tools = wrapper.take("messages"), wrapper.take("tools") or self.tools
        if not isinstance(value, list | dict):
            raise BadRow(f"{what} should be a list of messages, but is {quoted(value)}")
        if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
            value = [dict(zip(value, row, strict=True)) for row in zip_longest(*value.values())]  # a `Sequence` feature
        if len(value) > MAX_MESSAGES:
            raise BadRow(f"{what} has {len(value):,} messages, over the limit of {MAX_MESSAGES:,}; split it")
        if mask and not (isinstance(mask, list) and len(mask) == len(as_list(value))):
            raise BadRow(
                f'"loss_mask" should have a 0 or 1 for each message of {what}, but is {quoted(mask)}; if it means '
                "something else, add --column_map loss_mask=unused"
            )
        messages: list[Message] = []
        for number, item in enumerate(as_list(value), 1):
            with Members(item, f"message {number} of {what}", self.unused) as members:
                if mask and not as_weight(mask[number - 1]):
                    members["no_loss"] = True
                for message in self._message(members):
                    if messages and _continues(messages[-1], message):
                        _join(messages[-1], message, members.what)
                    else:
                        messages.append(message)
        return messages

    def text(self, value: Any, what: str) -> str:
        """A string, Anthropic's list of parts, or Gemini's object that holds one."""
        if isinstance(value, dict) and value.keys() & {"parts", "content"}:
            with Members(value, what, self.unused) as members:
                members.take("role")
                value = members.take(*_CONTENT_KEYS)
        content = self._content(value, what)
        if content.reasoning or content.calls or content.results or content.images:
            raise BadRow(f"{what} should be text, but is {quoted(value)}")
        return content.text

    def _message(self, members: Members) -> list[Message]:
        where, keys = members.what, ", ".join(members)
        if (typed_role := members.take(*_ROLE_KEYS)) is None:
            raise BadRow(f'{where} has no "role" or "from"; its keys are {quoted(keys)}')
        if (role := ROLES.get(self.roles.get(fold(typed_role), fold(typed_role)))) is None:
            fix = f"--role_map {quoted(fold(typed_role))[1:-1]}=user"
            raise BadRow(f"role {quoted(typed_role)} is unknown; map it with {fix}")
        beside: list[Any] = []  # as Ollama has images
        for key in [key for key in members if MEDIA.fullmatch(key) and members[key]]:
            if not (self.takes_images and IMAGE_COLUMN.fullmatch(key)):
                raise BadRow(f"{where} has {quoted(key)}, and {ONLY_TEXT if IMAGE_COLUMN.fullmatch(key) else NO_SOUND}")
            beside += as_list(members.pop(key))
        if beside and role != "user":
            raise BadRow(f"{where} has an image, which only the user's messages can have")
        answers = role in ("assistant", "function_call")
        marks, reasoning = members.marks(), members.take(*_REASONING_KEYS) if answers else ""
        calls = None if role == "tool" else members.take("tool_calls", "function_call")
        others = members.keys() - {"name", "tool_call_id", "tool_calls", *_REASONING_KEYS}
        if others and not calls and others.isdisjoint(_CONTENT_KEYS):
            raise BadRow(f'{where} has no "content" or "value"; it has {quoted(", ".join(sorted(others)))}')
        value = members.take(*_CONTENT_KEYS)
        if True in marks and not answers:
            self.unused[f"weight of a {role} message"] = None
        if role == "tool":
            return self._results(value, members.take("tool_call_id"), members.take("name"), where)
        if role == "function_call":
            role = "assistant"
            value, calls = (value, calls) if calls else (None, value)

        content = self._content(value, where)
        if answers and members.get("channel") in _CHANNELS and members.pop("channel") == "analysis":
            content.reasoning, content.text = content.reasoning + content.text, ""
        if content.reasoning and not answers:
            raise BadRow(f"{where} has reasoning, which only the assistant can have")
        listed = []
        for item in as_list(embedded(calls, f"the tool call in {where}")) if calls else ():
            with Members(item, f"the tool call in {where}", self.unused) as call:
                content.marks |= call.marks() or {None}
                listed.append(read_call(call))
        if beside and PLACEHOLDER not in content.text:
            content.text = PLACEHOLDER * len(beside) + content.text
        message: Message = {"role": role, "content": content.text}
        if images := content.images + beside:
            message["images"] = images
        if calls := listed + content.calls:
            if role != "assistant":
                raise BadRow(f"{where} has tool calls, which only the assistant can make")
            message["tool_calls"] = calls
        if (reasoning := as_text(reasoning, f"the reasoning in {where}") + content.reasoning).strip():
            message["reasoning_content"] = reasoning
        # A part without a mark goes by its message's.
        marks |= {mark is not False for mark in content.marks if mark is not None or not marks}
        if len(marks) > 1 and role == "assistant":
            raise BadRow(f"{where} is marked both to be learned and not; a message is learned whole or not at all")
        if marks == {False}:
            message["weight"] = 0
        return content.results if content.results and not (content.text or calls) else [*content.results, message]

    def _content(self, value: Any, where: str) -> _Content:
        content = _Content()
        for item in as_list(value):
            if not isinstance(item, dict) or not item:
                content.text += as_text(item, f"the content of {where}")
                content.marks |= set() if is_empty(item) else {None}
                continue
            with Members(item, f"a part of {where}", self.unused) as part:
                content.marks |= part.marks() or {None}
                self._part(part, content, item, where)
        return content

    def _part(self, part: Members, content: _Content, typed: dict[str, Any], where: str) -> None:
        # Gemini has no "type": the key that holds the part is its type.
        name = fold(part.take("type") or next((key for key in part if key in _PARTS and part[key] is not None), ""))
        if not name:
            raise BadRow(f"{part.what} should be text, but is {quoted(typed)}; give it a type")
        if (kind := _PARTS.get(name)) is None or (kind == "image" and not self.takes_images):
            why = ONLY_TEXT if kind else NO_SOUND if re.search("audio|video", name) else "that type is not known"
            raise BadRow(f"there is a part of type {quoted(name)} in {where}, and {why}")
        if kind == "image":
            content.images += [None] * (content.text.count(PLACEHOLDER) - len(content.images)) + [held_in(part)]
            content.text += PLACEHOLDER
            part.clear()
        elif kind == "call":
            content.calls.append(read_call(part))
        elif kind == "result":
            nested = isinstance(part.get(name), dict)
            with Members(part.pop(name), part.what, self.unused) if nested else part as result:
                value = result.take(*_CONTENT_KEYS, "response", "output")
                call_id = result.take("tool_use_id", "tool_call_id", "id")
                content.results += self._results(value, call_id, result.take("name"), part.what)
        elif part.keys().isdisjoint(keys := (*_REASONING_KEYS * (kind == "reasoning"), *_CONTENT_KEYS)) and part:
            raise BadRow(f'{part.what} has no "text" or "value"; it has {quoted(", ".join(part))}')
        elif kind == "reasoning" or part.take("thought"):
            content.reasoning += self.text(part.take(*keys), part.what)  # Mistral's is a list of parts again
        else:
            content.text += as_text(part.take(*keys), part.what)

    def _results(self, value: Any, call_id: Any, name: Any, where: str) -> list[Message]:
        """A result is text, parts, or any JSON at all, which is trained as JSON."""
        results = []
        if isinstance(value, list) and value and all(map(_is_part, value)):
            content = self._content(value, where)
            if content.calls or content.reasoning or content.images:
                raise BadRow(f"{where} is a tool's result, which cannot hold reasoning, a call or an image")
            results, value = content.results, content.text
        elif isinstance(value, dict | list):
            value = json.dumps(value, ensure_ascii=False, default=str)
        result = {"role": "tool", "content": as_text(value, where), "tool_call_id": as_text(call_id, where)}
        result |= {"name": as_text(name, where)} if name else {}
        return results if results and not value else [*results, result]


def _is_part(item: Any) -> bool:
    """Whether this is a content part, and not a piece of a tool's own JSON that happens to have a "type"."""
    keys = {fold(key): value for key, value in item.items() if value is not None} if isinstance(item, dict) else {}
    kind = keys.get("type")
    if kind in ("image", "image_url", "input_image", "input_audio"):
        return not keys.keys().isdisjoint(("source", "image_url", "input_audio", "data")) or len(keys) == 1
    if kind in _PART_NAMES["text"] + _PART_NAMES["result"]:
        return not keys.keys().isdisjoint(_CONTENT_KEYS)
    return not keys.keys().isdisjoint(("functionresponse", "function_response"))


def _continues(last: Message, message: Message) -> bool:
    """One turn may be spread over several messages: words and then calls, or reasoning and then the answer."""
    only_reasons = "reasoning_content" in last and not (last["content"] or "tool_calls" in last)
    only_calls = "tool_calls" in message and not message["content"]
    return last["role"] == message["role"] == "assistant" and (only_reasons or only_calls)


def _join(last: Message, message: Message, where: str) -> None:
    if last.get("weight") != message.get("weight"):
        raise BadRow(
            f"{where} is in the same turn as the message before it, and only one of the two is marked to "
            "be learned. A turn is learned whole or not at all: give both the same weight, or remove one"
        )
    last["content"] += message["content"]
    if "tool_calls" in message:
        last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
    if "reasoning_content" in message:
        last["reasoning_content"] = "\n\n".join(filter(None, (m.get("reasoning_content") for m in (last, message))))
