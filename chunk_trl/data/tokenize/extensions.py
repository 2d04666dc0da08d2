"""Jinja for what a model's own chat template lacks: a whole template, tools, reasoning, a system role, a fixed date.

An extension goes before the template. It rewrites `messages` into those that the template does understand, and leaves
alone a conversation that does not need it. It must run in llama.cpp too, whose Jinja has no `dict()` and no `append`.
"""
# ruff: noqa: E501

import re
from collections.abc import Callable, Iterable
from datetime import date

Source = str | dict[str, str]
"""A tokenizer's chat template, or its several named ones."""

# The same for every run, so that a command gives the same tokens on any day.
FIXED_DATE = date(2026, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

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


_TEXT_OF = r"""{%- macro text_of(content) %}
    {%- if content is string %}
        {{- content }}
    {%- elif content %}
        {%- for part in content %}{{ part.text or '' }}{% endfor %}
    {%- endif %}
{%- endmacro %}
"""

# Hermes' form: calls go into the assistant's text, and the results of one turn become one message from the user.
CALLS = r"""{%- set extended = namespace(messages=[], text='') %}
{%- for message in messages %}
    {%- if message.role == 'tool' %}
        {%- set extended.text = extended.text + '<tool_response>\n' + text_of(message.content) + '\n</tool_response>' %}
        {%- if loop.last or messages[loop.index0 + 1].role != 'tool' %}
            {%- set extended.messages = extended.messages + [{'role': 'user', 'content': extended.text}] %}
            {%- set extended.text = '' %}
        {%- else %}
            {%- set extended.text = extended.text + '\n' %}
        {%- endif %}
    {%- elif message.tool_calls %}
        {%- set extended.text = text_of(message.content) %}
        {%- for call in message.tool_calls %}
            {%- set function = call.function if call.function else call %}
            {%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson %}
            {%- set extended.text = extended.text + ('\n' if extended.text else '') + '<tool_call>\n{"name": "' %}
            {%- set extended.text = extended.text + function.name + '", "arguments": ' + arguments + '}\n</tool_call>' %}
        {%- endfor %}
        {%- set turn = {'role': 'assistant', 'content': extended.text} %}
        {%- if message.reasoning_content %}
            {%- set turn = {'role': 'assistant', 'content': extended.text, 'reasoning_content': message.reasoning_content} %}
        {%- endif %}
        {%- set extended.messages = extended.messages + [turn] %}
        {%- set extended.text = '' %}
    {%- else %}
        {%- set extended.messages = extended.messages + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = extended.messages %}
"""

# Ollama forgets the order of a schema's keys, and an empty "required". With "type" first and the others sorted, it can
# give the same text.
TOOLS = r"""{%- macro schema_of(value) %}
    {%- if value is mapping %}
        {{- '{' }}
        {%- if 'type' in value %}{{ '"type": ' + schema_of(value['type']) }}{% endif %}
        {%- set written = namespace(any='type' in value) %}
        {%- for key, member in value | dictsort(true) %}
            {%- if key != 'type' and (member or key != 'required') %}
                {{- (', ' if written.any else '') + (key | tojson) + ': ' + schema_of(member) }}
                {%- set written.any = true %}
            {%- endif %}
        {%- endfor %}
        {{- '}' }}
    {%- elif value is iterable and value is not string %}
        {{- '[' }}{% for member in value %}{{ ('' if loop.first else ', ') + schema_of(member) }}{% endfor %}{{ ']' }}
    {%- else %}
        {{- value | tojson }}
    {%- endif %}
{%- endmacro %}
{%- if tools %}
    {%- set extended = namespace(text='You can call these tools:\n<tools>\n') %}
    {%- for tool in tools if tool %}
        {%- set function = tool.function if tool.function else tool %}
        {%- set extended.text = extended.text + '{"name": ' + (function.name | tojson) %}
        {%- if function.description %}
            {%- set extended.text = extended.text + ', "description": ' + (function.description | tojson) %}
        {%- endif %}
        {%- set extended.text = extended.text + ', "parameters": ' + schema_of(function.parameters or {}) + '}\n' %}
    {%- endfor %}
    {%- set listing = extended.text + '</tools>' %}
    {%- if messages[0].role == 'system' %}
        {%- set listing = text_of(messages[0].content) + '\n\n' + listing %}
        {%- set messages = messages[1:] %}
    {%- endif %}
    {%- set messages = [{'role': 'system', 'content': listing}] + messages %}
    {%- set tools = none %}
{%- endif %}
"""

REASONING = r"""{%- set extended = namespace(messages=[]) %}
{%- for message in messages %}
    {%- if message.reasoning_content %}
        {%- set text = '<think>\n' + (message.reasoning_content | trim) + '\n</think>\n\n' + text_of(message.content) %}
        {%- set turn = {'role': 'assistant', 'content': text} %}
        {%- if message.tool_calls %}
            {%- set turn = {'role': 'assistant', 'content': text, 'tool_calls': message.tool_calls} %}
        {%- endif %}
        {%- set extended.messages = extended.messages + [turn] %}
    {%- else %}
        {%- set extended.messages = extended.messages + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = extended.messages %}
"""

# Each system message opens the user's message after it, as Gemma 3 and Mistral do it.
SYSTEM = r"""{%- set extended = namespace(messages=[], text='') %}
{%- for message in messages %}
    {%- if message.role == 'system' %}
        {%- set extended.text = extended.text + text_of(message.content) + '\n\n' %}
    {%- elif not extended.text %}
        {%- set extended.messages = extended.messages + [message] %}
    {%- else %}
        {%- if message.role != 'user' %}
            {%- set turns = [{'role': 'user', 'content': extended.text | trim}, message] %}
        {%- elif message.content is string %}
            {%- set turns = [{'role': 'user', 'content': extended.text + message.content}] %}
        {%- else %}
            {%- set turns = [{'role': 'user', 'content': [{'type': 'text', 'text': extended.text}] + message.content}] %}
        {%- endif %}
        {%- set extended.messages = extended.messages + turns %}
        {%- set extended.text = '' %}
    {%- endif %}
{%- endfor %}
{%- set last = [{'role': 'user', 'content': extended.text | trim}] if extended.text else [] %}
{%- set messages = extended.messages + last %}
"""


def each_template(source: Source, change: Callable[[str], str]) -> Source:
    return {name: change(text) for name, text in source.items()} if isinstance(source, dict) else change(source)


def extended(source: Source, extensions: Iterable[str]) -> Source:
    """The template with these extensions before it, which run in the order given."""
    preamble = "".join(extensions)
    return each_template(source, lambda text: _TEXT_OF + preamble + text) if preamble else source


def with_fixed_date(source: Source) -> Source:
    """The template with `FIXED_DATE` wherever it would ask for today's."""

    def fix(text: str) -> str:
        text = _TODAY.sub(lambda call: call[1] + FIXED_DATE.strftime(call[2]) + call[1], text)
        return text.replace("strftime_now is defined", "true")

    return each_template(source, fix)
