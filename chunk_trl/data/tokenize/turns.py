"""Find the answers in a rendered conversation, whether or not the template marks them, and see that no part is lost.

Templates leave things out in silence, and in two ways. One is by a part's place, as with a second call: a twin of the
conversation shows that, in which each part is a mark that occurs nowhere else. The other is by what the part says, as
with all that comes before a `</think>`, and only the real text shows that.

An answer is what the template adds to its own generation prompt, up to the stop token. So every answer is trained
after the text that it will follow at inference.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from chunk_trl.data.layouts.images import words_of
from chunk_trl.data.layouts.messages import Message
from chunk_trl.data.layouts.samples import Chat
from chunk_trl.data.layouts.tools import in_order_of_calls
from chunk_trl.data.readers.records import BadRow, quoted
from chunk_trl.data.tokenize.remarks import Remark
from chunk_trl.data.tokenize.template import MARK, Template
from chunk_trl.data.tokenize.vocabulary import shared_length

# A template may trim or escape the characters between these runs.
_RUN = re.compile(r"""[^\s\\"'<>&\x00-\x1f]+""")
_ROLES = {"system": "a system message", "user": "the user's", "assistant": "the assistant's", "tool": "a tool's result"}
INLINE_REASONING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_EMPTY_BLOCK = re.compile(r"\s*(<(\w+:)?think>\s*</(\w+:)?think>|<\|channel>thought\s*<channel\|>)\s*")
_THINKING_SWITCH = re.compile(r"enable_thinking|(?<=not )thinking(?= is defined)")
_PROMPT_END = 100  # characters, within which a prompt may have opened a think block
# Each answer costs a rendering of all before it, so in a longer conversation only those within reach are found.
_FEW_ANSWERS = 16
_SHAPES_KEPT = 1024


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
        yield Part(at, f"the text of {where} ({_ROLES[message['role']]})", words_of(message))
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
        twin.pop("images", None)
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


@dataclass(frozen=True)
class Turn:
    prompt: str
    answer: str
    stop: str
    tail: str


@dataclass
class Transcript:
    """Rendered text, with the start, the end and the stop token of each answer in it."""

    text: str
    answers: list[tuple[int, int, str]] = field(default_factory=list)


class Conversation:
    """A chat under one template."""

    def __init__(self, chat: Chat, template: Template, remarks: set[Remark]) -> None:
        self.template, self.remarks, self.options, self.tools = template, remarks, chat.options, chat.tools
        self.messages = in_order_of_calls([self._tidy(message) for message in chat.messages])
        self.answers = chat.answers

    def _tidy(self, message: Message) -> Message:
        vocabulary, content = self.template.vocabulary, message["content"]
        if vocabulary.special.search(content):
            # Data made for another trainer often has these typed in, and the template is about to add its own.
            content = content.removeprefix(vocabulary.bos)
            for stop in (self.template.ending.token, vocabulary.eos):
                if message["role"] == "assistant" and content.rstrip().endswith(stop):
                    content = content.rstrip().removesuffix(stop)
            if vocabulary.special.search(words_of(message | {"content": content})):
                self.remarks.add(Remark.SPECIAL_TOKEN)
        reasons = message["role"] == "assistant" and self.template.takes_reasoning
        if reasons and "reasoning_content" not in message and (thinking := INLINE_REASONING.match(content)):
            reasoning = {"reasoning_content": thinking[1].strip()} if thinking[1].strip() else {}
            return message | reasoning | {"content": content[thinking.end() :]}
        return message | {"content": content}

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        bos = self.template.vocabulary.bos
        text = self.template.render(messages, self.tools, prompt=prompt, options=self.options)
        return text[len(bos) :] if bos and text.startswith(bos * 2) else text

    def prompt(self, at: int) -> str:
        return self._render(self.messages[:at], prompt=True)

    def turn(self, at: int) -> Turn:
        """An empty think block goes to the prompt, since a model that is trained on it learns not to think."""
        message, prompt, through = self.messages[at], self.prompt(at), self._render(self.messages[: at + 1])
        reasoning, thinks = message.get("reasoning_content", "").strip(), prompt.rstrip().endswith("<think>")
        if reasoning and not thinks and not through.startswith(prompt):
            # The prompt has already closed an empty think block, so the model is not to reason here.
            bare = {key: value for key, value in message.items() if key != "reasoning_content"}
            through = self._render([*self.messages[:at], bare])
        if through.startswith(prompt):
            written = through[len(prompt) :]
        else:
            # The template shows a finished turn otherwise than a turn to come: see where its text would begin.
            head = self._render([*self.messages[:at], {"role": "assistant", "content": MARK}]).rpartition(MARK)[0]
            if not prompt.endswith(self.template.header):
                head = head.removesuffix(self.template.header)
            written = through[shared_length(head, through) :]
        if thinks and "</think>" not in written:  # DeepSeek-R1 erases what it prompts for.
            written = f"{reasoning}\n</think>\n\n{written}"
        elif reasoning and self.template.erases_reasoning and not prompt.rstrip().endswith("</think>"):
            written = f"<think>\n{reasoning}\n</think>\n\n{written}"
        ending = self.template.call_ending if "tool_calls" in message else self.template.ending
        answer, tail = ending.cut(written)
        empty = _empty_thinking(prompt, answer, message["content"])
        return Turn(prompt + answer[:empty], answer[empty:], ending.token, tail)

    def whole_turns(self, answers: list[int]) -> dict[int, Turn]:
        """The turns of these answers. Raises `BadRow` if the template leaves any part of the row out of them."""
        turns = {at: self.turn(at) for at in answers}
        if lost := self._lost_part(turns):
            raise BadRow(self._refusal(lost, f"{lost.name}, {quoted(lost.text)}"))
        messages, tools = twin_of(self.messages, self.tools)
        shape, known = json.dumps([messages, tools, self.answers, answers, self.options]), self.template.lost_by_shape
        if shape not in known:
            if len(known) == _SHAPES_KEPT:
                known.clear()
            twin = Conversation(Chat(messages, self.answers, tools, self.options), self.template, set())
            lost = twin._lost_part({at: twin.turn(at) for at in answers})
            known[shape] = self._refusal(lost, lost.name) if lost else None
        if known[shape]:
            raise BadRow(known[shape])
        return turns

    def _lost_part(self, turns: dict[int, Turn]) -> Part | None:
        """An answer's parts must be in what the model learns to write, and all others in some answer's prompt."""
        prompts = [turn.prompt for turn in reversed(turns.values())]
        for part in parts_of(self.messages, self.tools):
            if any(map(part.is_in, [turns[part.at].answer] if part.at in turns else prompts)):
                continue
            if not part.is_reasoning:
                return part
            if part.at in turns:
                if False not in (self.options.get("enable_thinking"), self.options.get("thinking")):
                    return part
                self.remarks.add(Remark.THINKING_OFF)
            elif part.at not in self.answers:
                self.remarks.add(Remark.EARLIER_REASONING)
        return None

    def _refusal(self, part: Part, described: str) -> str:
        fix = "Remove or move that part, or give another template in --chat_template_path"
        switch = _THINKING_SWITCH.search(str(self.template.source))
        if part.is_reasoning and switch and not self.options.get(switch[0]):
            option = f"""--chat_template_kwargs '{{"{switch[0]}": true}}'"""
            fix = f"Turn thinking on with {option}, or set that to false to train without the reasoning"
        return f"the chat template leaves out {described}, so it would not be trained. {fix}"

    def transcripts(self, reach: int | None) -> list[Transcript]:
        """One transcript with every answer in it, or as few as give each answer its own prompt."""
        answers = self.answers
        if reach is not None and len(answers) > _FEW_ANSWERS:
            encode = self.template.vocabulary.encode
            bound = _FEW_ANSWERS
            while bound < len(answers) and len(encode(self.prompt(answers[bound]))) < reach:
                bound *= 2
            answers = answers[:bound] + answers[bound:][-1:]
        transcripts: list[Transcript] = []
        for turn in reversed(self.whole_turns(answers).values()):
            start = len(turn.prompt)
            end = start + len(turn.answer)
            is_within = transcripts and transcripts[-1].text.startswith(turn.prompt + turn.answer)
            if not is_within or end > transcripts[-1].answers[0][0]:
                transcripts.append(Transcript(turn.prompt + turn.answer + turn.tail))
            transcripts[-1].answers.insert(0, (start, end, turn.stop))
        if len(transcripts) > 1:
            self.remarks.add(Remark.SPLIT)
        return transcripts[::-1]


def _empty_thinking(prompt: str, answer: str, content: str) -> int:
    """How many of the answer's first characters belong to an empty think block that the template wrote."""
    before = prompt[-_PROMPT_END:]
    for block in _EMPTY_BLOCK.finditer(before + answer[:_PROMPT_END]):
        if block.start() <= len(before) < block.end(1) and block[1] not in content:
            return block.end() - len(before)
    return 0
