"""Tools, and calls to them, from every dialect to the form that chat templates read."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from chunk_trl.data.layouts.members import Members, as_text, plain
from chunk_trl.data.readers.json_files import embedded
from chunk_trl.data.readers.records import BadRow, as_list, quoted

_SCHEMA_KEYS = ("input_schema", "inputschema", "parametersjsonschema")


def read_call(call: Members) -> dict[str, Any]:
    what, call_id = call.what, call.take("id", "call_id")
    for key in ("type", "index"):
        call.take(key)
    if nested := call.take("function", "functioncall", "function_call", "tool_call", "value"):
        with Members(nested, what, call.unused) as function:
            inner = read_call(function)
        return inner | {"id": as_text(call_id, what) or inner["id"]}
    if not isinstance(name := call.take("name"), str):
        raise BadRow(f'{what} has no "name"')
    arguments = embedded(call.take("arguments", "parameters", "input", "args") or {}, f"{what} (arguments)")
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of {what} should be an object, but are {quoted(arguments)}")
    return {"id": as_text(call_id, what), "type": "function", "function": {"name": name, "arguments": plain(arguments)}}


def number_calls(messages: list[dict[str, Any]], unused: dict[str, None]) -> None:
    """Give calls ids in order, and tie each result to its call: by id, else by name, else in order.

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
            typed_id, name = message.pop("tool_call_id"), message.get("name")
            if waiting:
                fit = [(id_ == typed_id != "", call["function"]["name"] == name) for id_, call in waiting]
                _, call = waiting.pop(fit.index(max(fit)))
                if message.pop("name", None) not in (None, call["function"]["name"]):
                    unused["name"] = None
                message.update(tool_call_id=call["id"], name=call["function"]["name"])


def in_order_of_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The messages, with results in the order of their calls: most templates show no ids, so only that ties the two."""
    ordered: list[dict[str, Any]] = []
    waiting: list[str] = []
    for are_results, group in groupby(messages, key=lambda message: "tool_call_id" in message):
        for message in sorted(group, key=lambda result: result["tool_call_id"]) if are_results else group:
            if "tool_calls" in message:
                waiting = [call["id"] for call in message["tool_calls"]]
            elif are_results and message["tool_call_id"] != waiting.pop(0):
                raise BadRow(
                    f"message {len(ordered) + 1} is the result of a call, and an earlier call of that turn has none "
                    "yet, so the model would take it for that one's. Give each call its result"
                )
            ordered.append(message)
    return ordered


def has_arrow_nulls(row: Mapping[str, Any]) -> bool:
    """Whether a row was written from an Arrow table, which gives each call and tool the keys of all the others.

    It shows in nulls where nobody writes one: as the calls of the user, or as the schema of a parameter.
    """
    for item in (item for value in row.values() if isinstance(value, list) for item in value if isinstance(item, dict)):
        if item.get("role") in ("system", "user") and item.get("tool_calls", "") is None:
            return True
        function = item.get("function", item)
        schema = function.get("parameters") if isinstance(function, dict) else None
        properties = schema.get("properties") if isinstance(schema, dict) else None
        if isinstance(properties, dict) and None in properties.values():
            return True
    return False


def read_tools(value: Any, unused: dict[str, None]) -> list[dict[str, Any]]:
    value = embedded(value, '"tools"') if value and str(value).strip() else None
    tools = []
    for item in as_list(value or []):
        with Members(item, 'an entry of "tools"', unused) as tool:
            tool.take("type")
            if declared := tool.take("functiondeclarations", "function_declarations"):
                tools += read_tools(declared, unused)
                continue
            function = tool.take("function") or {key: tool.pop(key) for key in list(tool)}
        if not isinstance(function, dict) or "name" not in function:
            raise BadRow(f'an entry of "tools" has no "name": {quoted(item)}')
        function = {"parameters" if key in _SCHEMA_KEYS else key: member for key, member in function.items()}
        tools.append({"type": "function", "function": plain(function)})
    return tools
