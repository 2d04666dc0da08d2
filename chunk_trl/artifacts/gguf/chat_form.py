"""Take a Jinja chat template apart, by rendering conversations in which every part is a mark.

A rendered conversation is a sequence of slots, such as the user's text or the name of a call, with text between them.
In most templates that text depends only on the slots on either side of it. `go_template` rebuilds those.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import Any

from transformers import PreTrainedTokenizerBase

# The slots. A call has its arguments as one JSON object, or else one by one, as keys and values.
SYSTEM, TOOL, USER, REASONING, ANSWER = "system", "tool", "user", "reasoning", "answer"
NAME, ARGUMENTS, KEY, VALUE, RESULT, END = "name", "arguments", "key", "value", "result", "end"
_MARK = re.compile(r"Zq7([a-z]+)\dZ")
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_FUNCTION = {"name": "probe", "description": "A probe.", "parameters": _PARAMETERS}
_TOOL = {"type": "function", "function": _FUNCTION}

Message = dict[str, Any]
Step = tuple[str, str, bool]
"""A slot, the next one, and whether that comes after the user's last message."""


def _mark(slot: str, number: int = 0) -> str:
    return f"Zq7{slot}{number}Z"


_ARGUMENTS = {_mark(KEY, 0): _mark(VALUE), _mark(KEY, 1): _mark(VALUE)}
_USER = {"role": "user", "content": _mark(USER)}
_CALL = {"id": "call00001", "type": "function", "function": {"name": _mark(NAME), "arguments": _ARGUMENTS}}
# Its line break shows whether a template writes a result as a JSON string.
_RESULT = {"role": "tool", "content": f"{_mark(RESULT)}\n.", "tool_call_id": "call00001"}


class Irregular(Exception):
    """The template fails, loses a part, or has text that depends on more than the slots around it."""


@dataclass
class ChatForm:
    tokenizer: PreTrainedTokenizerBase
    heads: dict[tuple[bool, bool], list[str]] = field(default_factory=dict)
    """By whether there are a system message and tools: text and slots in turn, up to the user's first message."""
    between: dict[Step, str] = field(default_factory=dict)
    without_thinking: dict[Step, str] = field(default_factory=dict)
    """The end of a prompt, where `enable_thinking=False` changes it."""
    thinks_by_default: bool = True
    wraps_tools: bool = False
    """Whether a tool is listed as {"type": "function", "function": ...}."""
    tool_indent: int | None = None
    quotes_results: bool = False

    def has(self, slot: str) -> bool:
        return any(after == slot for _, after, _ in self.between)

    def learn(self, turns: list[Message], has_system: bool, has_tools: bool) -> None:
        messages = [{"role": "system", "content": _mark(SYSTEM)}] * has_system + turns
        pieces = self._render(messages, has_tools)
        slots = pieces[1::2]
        first = slots.index(USER) if USER in slots else 0
        shown = [slot for slot in slots[first:] if slot not in (REASONING, ARGUMENTS, KEY, VALUE)]
        if sorted(slots[:first]) != [SYSTEM] * has_system + [TOOL, TOOL] * has_tools or shown != list(_slots_of(turns)):
            raise Irregular
        head, steps = pieces[: 2 * first + 1], list(_steps(pieces[2 * first + 1 :]))
        between = dict(steps) | self.between
        if self.heads.setdefault((has_system, has_tools), head) != head or any(
            between[at] != text for at, text in steps
        ):
            raise Irregular
        self.between = between
        if (quiet := self._render(messages, has_tools, enable_thinking=False)[-1]) != pieces[-1]:
            self.without_thinking[steps[-1][0]] = quiet
        self.thinks_by_default &= self._render(messages, has_tools, enable_thinking=True) == pieces

    def _render(self, messages: list[Message], has_tools: bool, **options: bool) -> list[str]:
        """Text and slots in turn."""
        tools = [_TOOL, _TOOL] if has_tools else None
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=True, **options
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Irregular from error
        for wraps, indent in product((True, False), (None, 2, 4)):
            if (listed := json.dumps(_TOOL if wraps else _FUNCTION, indent=indent)) in text:
                text, self.wraps_tools, self.tool_indent = text.replace(listed, _mark(TOOL)), wraps, indent
        self.quotes_results |= json.dumps(_RESULT["content"]) in text
        for result in (json.dumps(_RESULT["content"]), _RESULT["content"]):
            text = text.replace(result, _mark(RESULT))
        return _MARK.split(text.replace(json.dumps(_ARGUMENTS), _mark(ARGUMENTS)))


def _slots_of(turns: list[Message]) -> Iterator[str]:
    """Those that no template may leave out."""
    for message in turns:
        if message["content"]:
            yield {"user": USER, "assistant": ANSWER, "tool": RESULT}[message["role"]]
        yield from [NAME] * len(message.get("tool_calls", ()))


def _steps(pieces: list[str]) -> Iterator[tuple[Step, str]]:
    """`pieces` starts with a slot."""
    slots = [*pieces[::2], END]
    last_user = max(at for at, slot in enumerate(slots) if slot == USER)
    for at, (before, after) in enumerate(pairwise(slots)):
        yield (before, after, at >= last_user), pieces[2 * at + 1]


def read_form(tokenizer: PreTrainedTokenizerBase, *, tools: bool, reasoning: bool) -> ChatForm:
    """Raises `Irregular` if conversations with these features have no such form."""
    form = ChatForm(tokenizer)
    plain = {"role": "assistant", "content": _mark(ANSWER)}
    answers = [plain, plain | {"reasoning_content": _mark(REASONING)}] if reasoning else [plain]
    form.learn([_USER], False, False)
    for answer in answers:
        form.learn([_USER, answer, _USER, answer, _USER], False, False)
    try:
        form.learn([_USER, plain, _USER], True, False)
    except Irregular:
        if (True, False) in form.heads:
            raise
        # The template has no system role. As in an extended one, the message then opens the user's.
        form.heads[True, False] = [*form.heads[False, False], SYSTEM, "\n\n"]
    for has_system, answer in product((False, True), answers) if tools else ():
        asks = answer | {"content": "", "tool_calls": [_CALL]}
        form.learn([_USER, asks, _RESULT, asks, _RESULT, answer, _USER, asks, _RESULT, asks, _RESULT], has_system, True)
        bare = _CALL | {"function": {"name": _mark(NAME), "arguments": {}}}
        # What a template cannot express here, it cannot have been trained on either.
        rarer: list[list[Any]]
        rarer = [[asks | {"tool_calls": [_CALL, _CALL]}, _RESULT, _RESULT], [answer | {"tool_calls": [_CALL]}, _RESULT]]
        rarer += [[asks | {"tool_calls": [bare, bare]}, _RESULT, _RESULT]] if form.has(KEY) else []
        for turns, going_on in product(rarer, ([answer], [])):
            with suppress(Irregular):
                form.learn([_USER, *turns, *going_on, _USER, *turns], has_system, True)
    return form
