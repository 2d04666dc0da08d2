"""What a row means, free of its format and layout. Two rows that mean the same are equal here."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from chunk_trl.data.layouts.columns import Layout
from chunk_trl.data.layouts.messages import Message, as_text, is_chat, number_calls, plain, read_messages, read_tools
from chunk_trl.data.readers.decoding import utf8
from chunk_trl.data.readers.json_values import embedded
from chunk_trl.data.readers.records import BadRow, Drop, digest, quoted
from chunk_trl.data.tokenize.vocabulary import shared_length

EMPTY_ANSWER = "empty answer"
EQUAL_ANSWERS = "equal answers"


@dataclass(frozen=True)
class Chat:
    """A conversation that ends in an answer. `answers` are the positions of the messages to learn."""

    messages: list[Message]
    answers: list[int]
    tools: list[dict[str, Any]] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Raw:
    """Text that goes through no chat template. Plain text is all answer."""

    prompt: str
    answer: str


@dataclass(frozen=True)
class Tokens:
    input_ids: list[int]
    learn: list[bool]


@dataclass(frozen=True)
class Pair:
    """Two answers to one prompt."""

    chosen: Chat | Raw
    rejected: Chat | Raw


Sample = Chat | Raw | Tokens | Pair


def identity(sample: Sample) -> int:
    """A 64-bit hash of what the sample says. Raises `BadRow` if it is not text that a tokenizer can take."""
    return digest(utf8(json.dumps(sample, default=vars, ensure_ascii=False)))


def build(layout: Layout, row: Mapping[str, Any], *, task: str, from_table: bool, roles: Mapping[str, str]) -> Sample:
    """The sample in a row whose columns have folded names. Raises `BadRow` or `Drop`."""
    return _Builder(layout.parts(row), row, from_table, roles).build(layout.format, task)


@dataclass(frozen=True)
class _Builder:
    columns: dict[str, str]
    row: Mapping[str, Any]
    from_table: bool
    roles: Mapping[str, str]

    def build(self, format: str, task: str) -> Sample:
        if format == "tokens":
            return self.tokens()
        if format == "text":
            if not self.text("text").strip():
                raise Drop("empty text")
            return Raw("", self.text("text"))
        if format == "preference":
            return self.pair(task)
        if "chat" in self.columns:
            return self.chat([], self.messages("chat"))
        if format == "prompt_completion" and not self.holds_chat("prompt") and not self.holds_chat("answer"):
            return _raw(self.text("prompt"), self.text("answer"))
        if self.holds_chat("prompt"):
            return self.chat(self.messages("prompt"), self.answer("answer"))
        return self.chat([], self.question() + self.answer("answer"))

    def value(self, part: str) -> Any:
        return self.row[self.columns[part]] if part in self.columns else None

    def text(self, part: str) -> str:
        return as_text(self.value(part), f'"{self.columns.get(part)}"')

    def messages(self, part: str) -> list[Message]:
        return read_messages(self.value(part), f'"{self.columns[part]}"', self.roles)

    def holds_chat(self, part: str) -> bool:
        value = self.value(part)
        if isinstance(value, list) and value and isinstance(value[0], str):  # Arrow's JSON type
            value = value[0]
        elif not self.from_table:
            return is_chat(value)
        try:
            return isinstance(value, str) and value.startswith(("[", "{")) and is_chat(embedded(value, part))
        except BadRow:
            return False

    def answer(self, part: str) -> list[Message]:
        return self.messages(part) if self.holds_chat(part) else [{"role": "assistant", "content": self.text(part)}]

    def question(self) -> list[Message]:
        """The user's turn, after LLaMA-Factory's `history` of [question, answer] pairs."""
        history = embedded(self.value("history") or [], '"history"')
        if is_chat(history):
            earlier = self.messages("history")
        elif isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            turns = [{"role": role, "content": turn[at]} for turn in history for at, role in enumerate(_EXCHANGE)]
            earlier = read_messages(turns, '"history"', {})
        else:
            raise BadRow(f'"history" should be a list of [question, answer] pairs, but is {quoted(history)}')
        pieces = [text for part in ("prompt", "input", "context") if (text := self.text(part)).strip()]
        return [*earlier, {"role": "user", "content": "\n\n".join(pieces)}]

    def chat(self, prompt: list[Message], rest: list[Message]) -> Chat:
        """A conversation in which the assistant's messages in `rest` are learned."""
        system = self.text("system")
        if system.strip() and not any(message["role"] == "system" for message in prompt + rest):
            prompt = [{"role": "system", "content": system}, *prompt]
        messages: list[Message] = []
        answers: list[int] = []
        for at, message in enumerate(prompt + rest):
            if message["role"] == "system" and not message["content"].strip():
                continue
            message = plain(message) if "tool_calls" in message else dict(message)
            if message.pop("weight", 1) and message["role"] == "assistant" and at >= len(prompt) and messages:
                answers.append(len(messages))
            messages.append(message)
        if not answers:
            raise Drop("no answer")
        if not all(messages[at]["content"].strip() or "tool_calls" in messages[at] for at in answers):
            raise Drop(EMPTY_ANSWER)
        if not any(message["content"].strip() for message in messages[: answers[0]]):
            raise Drop("empty prompt")
        number_calls(messages)
        options = embedded(self.value("options") or {}, '"chat_template_kwargs"')
        if not isinstance(options, dict):
            raise BadRow(f'"chat_template_kwargs" should be an object, but is {quoted(options)}')
        tools = self.value("tools")
        if tools is None and self.holds_chat("prompt"):  # OpenAI's preference layout keeps them inside `input`.
            prompt_value = embedded(self.value("prompt"), "the prompt")
            tools = prompt_value.get("tools") if isinstance(prompt_value, dict) else None
        return Chat(messages[: answers[-1] + 1], answers, read_tools(tools), plain(options))

    def pair(self, task: str) -> Sample:
        sides = ("chosen", "rejected")
        column = self.columns.get("prompt", "prompt")
        answers: list[Chat | Raw]
        if column == "prompt" and not any(self.holds_chat(part) for part in ("prompt", *sides)):
            prompt, texts = self.text("prompt"), [self.text(side) for side in sides]
            if "prompt" not in self.columns and all(texts):
                if texts[0] == texts[1]:
                    raise Drop(EQUAL_ANSWERS)
                # Whole transcripts: the prompt is what they share, up to the space before the first differing word.
                prompt = texts[0][: shared_length(*texts)]
                prompt = _LAST_WORD.sub("", prompt[::-1], count=1)[::-1]
                texts = [text[len(prompt) :] for text in texts]
            answers = [_raw(prompt, text) for text in texts[: 2 if task == "dpo" else 1]]
        else:
            chosen, rejected = (self.answer(side) for side in sides)
            if chosen and chosen[0]["role"] != "assistant":  # Each side is a whole conversation.
                shared = 0
                while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
                    shared += 1
                history, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
                if task == "dpo" and any(side[0]["role"] != "assistant" for side in (chosen, rejected) if side):
                    raise BadRow("the chosen and the rejected conversation differ before the answer")
            elif self.holds_chat("prompt") or column.startswith(("messages", "conversation")):
                history = self.messages("prompt")
            else:
                history = self.question()
            answers = [self.chat(history, side) for side in (chosen, rejected)[: 2 if task == "dpo" else 1]]
        if task != "dpo":
            return answers[0]
        if answers[0] == answers[1]:
            raise Drop(EQUAL_ANSWERS)
        return Pair(*answers)

    def tokens(self) -> Tokens:
        lists = {part: embedded(self.value(part), f'"{part}"') for part in self.columns if self.value(part)}
        if "input_ids" not in lists:
            raise Drop("empty text")
        ids = lists["input_ids"]
        for part, values in lists.items():
            if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
                raise BadRow(f'"{part}" should be a list of whole numbers, but is {quoted(values)}')
            if len(values) != len(ids):
                raise BadRow(f'"{part}" has {len(values)} entries and "input_ids" has {len(ids)}')
        labels = lists.get("labels", ids)
        if any(label not in (-100, token) for label, token in zip(labels, ids, strict=True)):
            raise BadRow('each of "labels" should be -100 or the token at the same place; the trainer does the shift')
        masks = [lists[part] for part in ("completion_mask", "assistant_masks") if part in lists]
        kept = [at for at, attended in enumerate(lists.get("attention_mask", [1] * len(ids))) if attended]
        return Tokens([ids[at] for at in kept], [labels[at] != -100 and all(m[at] for m in masks) for at in kept])


_EXCHANGE = ("user", "assistant")
_LAST_WORD = re.compile(r"\S*\s*")


def _raw(prompt: str, answer: str) -> Raw:
    if not answer.strip():
        raise Drop(EMPTY_ANSWER)
    return Raw(prompt, answer)
