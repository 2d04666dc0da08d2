"""Plain-text forms for what a model's own chat template lacks: a whole template, tools, or a system role."""

import json
from typing import Any

from chunk_trl.data.layouts.messages import Message

# No new token, so that it suits any base model; and answers start on a fresh line, where a token starts too.
PLAIN_TEMPLATE = """\
{%- for message in messages %}
    {%- if loop.first and tools %}
        {{- '### Tools:\\n' }}
        {%- for tool in tools %}
            {{- (tool | tojson) + '\\n' }}
        {%- endfor %}
        {{- '\\n' }}
    {%- endif %}
    {{- '### ' + (message.role | capitalize) + ':\\n' }}
    {%- if message.role == 'assistant' %}
        {%- generation %}
            {%- if message.reasoning_content %}
                {{- '<think>\\n' + (message.reasoning_content | trim) + '\\n</think>\\n\\n' }}
            {%- endif %}
            {{- message.content or '' }}
            {%- for call in message.tool_calls or [] %}
                {{- '\\n' if message.content or not loop.first else '' }}
                {{- '<tool_call>' + (call.function | tojson) + '</tool_call>' }}
            {%- endfor %}
            {{- eos_token }}
        {%- endgeneration %}
        {{- '\\n\\n' }}
    {%- else %}
        {{- message.content + '\\n\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '### Assistant:\\n' }}
{%- endif %}
"""


def plain_template(with_bos: bool) -> str:
    return ("{{- bos_token }}\n" if with_bos else "") + PLAIN_TEMPLATE


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def tools_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    listing = "\n".join(["<tools>", *(_json(tool["function"]) for tool in tools), "</tools>"])
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{listing}"}, *messages[1:]]
    return [{"role": "system", "content": listing}, *messages]


def calls_as_text(messages: list[Message]) -> list[Message]:
    """Calls go into the assistant's text, and the results of one turn's calls become one message from the user."""
    written: list[Message] = []
    for at, message in enumerate(messages):
        if message["role"] == "tool":
            result = f"<tool_response>{message['content']}</tool_response>"
            if at and messages[at - 1]["role"] == "tool":
                written[-1]["content"] += f"\n{result}"
            else:
                written.append({"role": "user", "content": result})
        else:
            calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.get("tool_calls", [])]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            written.append(rest | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    return written


def system_as_text(messages: list[Message]) -> list[Message]:
    """Each system message opens the user's message after it, as Gemma 3 and Mistral do it."""
    written: list[Message] = []
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "system":
            waiting.append(message["content"])
            continue
        if message["role"] == "user":
            message = message | {"content": "\n\n".join([*waiting, message["content"]])}
        elif waiting:
            written.append({"role": "user", "content": "\n\n".join(waiting)})
        written.append(message)
        waiting = []
    return written
