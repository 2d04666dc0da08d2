"""Bring every dialect of chat message (OpenAI, ShareGPT, Anthropic, Gemini) to the one that chat templates read."""

import json
import math
from collections.abc import Mapping
from typing import Any

from chunk_trl.data.readers.json_values import Number, embedded, refuse_repeats
from chunk_trl.data.readers.records import MAX_MESSAGES, BadRow, as_list, fold, quoted

Message = dict[str, Any]

_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai"),
    "function_call": ("function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "tool_result", "ipython"),
}
ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def as_text(value: Any, what: str) -> str:
    """The text that a value stands for. Nothing, in any of its spellings, is the empty string."""
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.typed
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, dict | list):
        if not value:
            return ""
        kind = "an object" if isinstance(value, dict) else "a list"
        raise BadRow(f"{what} should be text, but is {kind}: {quoted(value)}; write it as one string")
    return str(value)


def is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(fold(key) in (*_ROLE_KEYS, "messages") for key in first)


def read_messages(value: Any, what: str, role_map: Mapping[str, str]) -> list[Message]:
    """Messages with `role` and a string `content`, and where given `tool_calls`, `reasoning_content` and `weight`."""
    value = embedded(value, what) if value else []
    if isinstance(value, dict):
        members = _members(value, what)
        value = members.get("messages", [value])
    if not isinstance(value, list):
        raise BadRow(f"{what} should be a list of messages, but is {quoted(value)}")
    if len(value) > MAX_MESSAGES:
        raise BadRow(f"{what} has {len(value):,} messages, over the limit of {MAX_MESSAGES:,}; split the conversation")
    messages: list[Message] = []
    for number, item in enumerate(value, 1):
        where = f"message {number} of {what}"
        for message in _read_message(_members(item, where), where, role_map):
            last = messages[-1] if messages else {}
            if "tool_calls" in message and not message["content"] and last.get("role") == "assistant":
                # ShareGPT spreads over several messages what is one turn: some words, then one or more calls.
                last["tool_calls"] = last.get("tool_calls", []) + message["tool_calls"]
            else:
                messages.append(message)
    return messages


def _members(value: Any, what: str) -> dict[str, Any]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = embedded(value, what)
    if not isinstance(value, dict):
        raise BadRow(f"{what} should be an object, but is {quoted(value)}")
    refuse_repeats(value)
    return {fold(key): item for key, item in value.items()}


def _first(members: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((members[key] for key in keys if members.get(key) is not None), None)


def _read_message(members: dict[str, Any], where: str, role_map: Mapping[str, str]) -> list[Message]:
    typed_role = _first(members, _ROLE_KEYS)
    if typed_role is None:
        raise BadRow(f'{where} has no "role" or "from"; its keys are {quoted(", ".join(members))}')
    role = ROLES.get(role_map.get(fold(typed_role), fold(typed_role)))
    if role is None:
        raise BadRow(
            f"role {quoted(typed_role)} is unknown; map it with --role_map {quoted(fold(typed_role))[1:-1]}=user"
        )
    content = _first(members, _CONTENT_KEYS)
    calls = members.get("tool_calls") or members.get("function_call")
    if role == "function_call" and not calls:
        content, calls = None, content
    others = members.keys() - {*_ROLE_KEYS, *_REASONING_KEYS, "name", "weight", "tool_call_id", "tool_calls"}
    if others and not calls and members.keys().isdisjoint(_CONTENT_KEYS):
        raise BadRow(f'{where} has no "content" or "value"; it has {quoted(", ".join(sorted(others)))}')
    if role == "tool":
        return [_tool_result(content, members.get("tool_call_id"), where)]

    calls = embedded(calls, f"the tool call in {where}") if calls else []
    calls = list(as_list(calls))
    texts, reasoning, results = [], as_text(_first(members, _REASONING_KEYS), f"the reasoning in {where}"), []
    for part in as_list(content):
        kind = fold(part.get("type") or ("text" if "text" in part else "")) if isinstance(part, dict) else ""
        if not kind:
            texts.append(as_text(part, f"the content of {where}"))
        elif kind in ("text", "input_text", "output_text", "refusal"):
            texts.append(as_text(_first(_members(part, where), _CONTENT_KEYS), f"the content of {where}"))
        elif kind in ("thinking", "reasoning"):
            reasoning += as_text(_first(part, (*_REASONING_KEYS, "text")), f"the reasoning in {where}")
        elif kind == "tool_use":
            calls.append(part)
        elif kind == "tool_result":
            results.append(_tool_result(part.get("content"), part.get("tool_use_id"), where))
        else:
            raise BadRow(f"{where} has a content part of type {quoted(kind)}, and only text can be trained on")

    message: Message = {"role": "assistant" if role == "function_call" else role, "content": "".join(texts)}
    if calls:
        if message["role"] != "assistant":
            raise BadRow(f"{where} has tool calls, which only the assistant can make")
        message["tool_calls"] = [_tool_call(call, f"the tool call in {where}") for call in calls]
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    if members.get("weight") in (0, "0"):
        message["weight"] = 0
    return results if results and not message["content"] else [*results, message]


def _tool_result(content: Any, call_id: Any, where: str) -> Message:
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(as_text(part.get("text"), where) for part in content) if content else "[]"
    elif isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {"role": "tool", "content": as_text(content, where), "tool_call_id": as_text(call_id, where)}


def _tool_call(value: Any, what: str) -> Message:
    call = _members(value, what)
    function = _members(call["function"], what) if call.get("function") else call
    if not isinstance(function.get("name"), str):
        raise BadRow(f'{what} has no "name"')
    arguments = embedded(_first(function, ("arguments", "parameters", "input", "args")) or {}, f"{what} (arguments)")
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of {what} should be an object, but are {quoted(arguments)}")
    body = {"name": function["name"], "arguments": plain(arguments)}
    return {"id": as_text(call.get("id"), what), "type": "function", "function": body}


def plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def number_calls(messages: list[Message]) -> None:
    """Give calls ids in order, and tie each result to its call.

    Some layouts have ids and some have none, and they must give the same tokens. Mistral wants nine characters.
    """
    count, waiting = 0, []
    for message in messages:
        if "tool_calls" in message:
            waiting = [(call["id"], call) for call in message["tool_calls"]]
            for _, call in waiting:
                count += 1
                call["id"] = f"call{count:05d}"
        elif message["role"] == "tool":
            typed_id = message.pop("tool_call_id")
            if waiting:
                _, call = waiting.pop(next((at for at, (id_, _) in enumerate(waiting) if id_ == typed_id), 0))
                message.update(tool_call_id=call["id"], name=call["function"]["name"])


def read_tools(value: Any) -> list[dict[str, Any]]:
    value = embedded(value, '"tools"') if value and str(value).strip() else None
    tools = []
    for item in as_list(value or []):
        tool = _members(item, 'an entry of "tools"')
        function = tool.get("function") or {key: member for key, member in tool.items() if key != "type"}
        if not isinstance(function, dict) or "name" not in function:
            raise BadRow(f'an entry of "tools" has no "name": {quoted(item)}')
        function = {"parameters" if key == "input_schema" else key: member for key, member in function.items()}
        tools.append({"type": "function", "function": plain(function)})
    return tools
