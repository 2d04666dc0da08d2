"""What a row means, free of its format and layout. Two rows that mean the same are equal here."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from chunk_trl.data.layouts.columns import LOSS_MASKS, VERDICTS, Layout, RowKind
from chunk_trl.data.layouts.images import ANY_PLACEHOLDER, PLACEHOLDER, image_columns, listed_in, place_images
from chunk_trl.data.layouts.members import as_text, as_weight, is_empty, plain
from chunk_trl.data.layouts.messages import MEDIA, NO_SOUND, ONLY_TEXT, Message, MessageReader, is_chat
from chunk_trl.data.layouts.tools import has_arrow_nulls, number_calls, read_tools
from chunk_trl.data.readers.columnar import without_nulls
from chunk_trl.data.readers.json_files import embedded
from chunk_trl.data.readers.pictures import IMAGE_COLUMN, Picture
from chunk_trl.data.readers.records import BadRow, Drop, digest, quoted, utf8
from chunk_trl.data.tokenize.options import read_options
from chunk_trl.data.tokenize.vocabulary import shared_length

EMPTY_ANSWER = "empty answer"
EMPTY_PROMPT = "empty prompt"
EQUAL_ANSWERS = "equal answers"
NOT_TO_BE_LEARNED = "marked as not to be learned"
_EXCHANGE = ("user", "assistant")
_LAST_WORD = re.compile(r"\S*\s*")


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


@dataclass(frozen=True)
class Judged:
    """One answer, with a verdict on it."""

    answer: Chat | Raw
    desirable: bool


Sample = Chat | Raw | Tokens | Pair | Judged


def answers_of(sample: Sample) -> tuple[Chat | Raw | Tokens, ...]:
    """Each with its prompt, the chosen one first."""
    if isinstance(sample, Pair):
        return sample.chosen, sample.rejected
    return (sample.answer if isinstance(sample, Judged) else sample,)


def _content(value: Any) -> Any:
    return value.digest if isinstance(value, Picture) else vars(value)


def identity(sample: Sample) -> int:
    """A 64-bit hash of what the sample says. Raises `BadRow` if it is not text that a tokenizer can take."""
    text = utf8(json.dumps(sample, default=_content, ensure_ascii=False))
    if isinstance(sample, Judged):  # by its prompt alone, so that the answers to one prompt are held out together
        answer = sample.answer
        text = json.dumps(answer.prompt if isinstance(answer, Raw) else answer.messages[: answer.answers[0]]).encode()
    return digest(text)


class Builder:
    """Makes the sample of a row whose columns have folded names. `used` gathers the columns that went into it."""

    def __init__(
        self,
        layout: Layout,
        row: Mapping[str, Any],
        from_table: bool,
        reader: MessageReader,
        options: dict[str, Any],
        folder: Path = Path(),
    ) -> None:
        if has_arrow_nulls(row):
            row = {column: without_nulls(value) for column, value in row.items()}
        self.format, self.columns, self.row, self.from_table = layout.format, layout.parts(row), row, from_table
        self.layout, self.reader, self.options = layout, reader, options
        self.used = {column for column in self.columns.values() if is_empty(row[column])}
        self.folder, self.image_columns = folder, image_columns(row) if reader.takes_images else []

    def build(self, kind: RowKind) -> Sample:
        """Raises `BadRow` or `Drop`."""
        desirable = self.take_verdict() if kind.verdicts and self.format != "preference" else None
        self.heed_marks()
        sample = self.sample(self.format, kind)
        if desirable is not None:
            sample = Judged(_last_answer(sample), desirable)
        # A column of images may not have been decoded, and then holds None.
        media = [column for column in self.row if MEDIA.fullmatch(column) and self.row[column] not in ([], "")]
        if self.reader.takes_images:
            self.used.update(name for name in self.row if IMAGE_COLUMN.fullmatch(name) and is_empty(self.row[name]))
            media = [column for column in media if not IMAGE_COLUMN.fullmatch(column)]
        found = ANY_PLACEHOLDER.findall(json.dumps(sample, default=_content)) if media and not kind.corpus else []
        if found := [each for each in found if not (self.reader.takes_images and each == PLACEHOLDER)]:
            why = ONLY_TEXT if IMAGE_COLUMN.fullmatch(media[0]) else NO_SOUND
            raise BadRow(
                f'{found[0]} stands for something in the column "{media[0]}", and {why}. '
                f"To train on it as it is, add --column_map {media[0]}=unused"
            )
        return sample

    def take_verdict(self) -> bool:
        """Whether the answer is desirable. The column is then left out, since it is no mark against the row."""
        column = next((name for name in VERDICTS if not is_empty(self.row.get(name))), None)
        if column is None:
            raise BadRow(
                'the row has no "label" that says whether its answer is desirable, and is no pair of "chosen" and '
                '"rejected". If another column says so, add --column_map YOUR_COLUMN=label'
            )
        if (verdict := as_weight(self.row[column])) not in (0, 1):
            raise BadRow(f'"{column}" is {quoted(self.row[column])}; write true or 1 if desirable, else false or 0')
        self.used.add(column)
        self.row = {name: value for name, value in self.row.items() if name not in VERDICTS}
        self.columns = self.layout.parts(self.row)
        return bool(verdict)

    def heed_marks(self) -> None:
        """KTO's data has a verdict on each answer. A number under `label` is a class, and other weights are unused."""
        if (verdict := as_weight(self.row.get("kto_tag"))) in (0, 1):  # in any layout, for --column_map to map to
            self.used.add("kto_tag")
            if not verdict:
                raise Drop(NOT_TO_BE_LEARNED)
        for part in ("verdict", "weight") if self.format != "preference" else ("weight",):
            value = self.peek(part)
            is_class = part == "verdict" and str(value).strip().lower() not in ("true", "false")
            if not is_class and as_weight(value) in (0, 1) and not as_weight(self.value(part)):
                raise Drop(NOT_TO_BE_LEARNED)

    def sample(self, format: str, kind: RowKind) -> Sample:
        if format == "tokens":
            return self.tokens()
        if format == "text":
            if not self.text("text").strip():
                raise Drop("empty text")
            if self.image_columns:  # a caption
                return self.chat([{"role": "user", "content": ""}], self.answer("text"))
            return Raw("", self.text("text"))
        if format == "preference":
            return self.pair(kind)
        if "chat" in self.columns:
            return self.chat([], self.messages("chat", embedded(self.value("mask") or [], '"loss_mask"')))
        if format == "prompt_completion" and self.is_raw("prompt", "answer"):
            return _raw(self.text("prompt"), self.text("answer"))
        if self.holds_chat("prompt"):
            return self.chat(self.messages("prompt"), self.answer("answer"))
        return self.chat([], self.question() + self.answer("answer"))

    def peek(self, part: str) -> Any:
        return self.row[self.columns[part]] if part in self.columns else None

    def value(self, part: str) -> Any:
        if part in self.columns:
            self.used.add(self.columns[part])
        return self.peek(part)

    def text(self, part: str) -> str:
        return as_text(self.value(part), f'"{self.columns.get(part)}"')

    def messages(self, part: str, mask: Any = None) -> list[Message]:
        return self.reader.read(self.value(part), f'"{self.columns[part]}"', mask)

    def holds_chat(self, part: str) -> bool:
        value = self.peek(part)
        if isinstance(value, list) and value and isinstance(value[0], str):  # Arrow's JSON type
            value = value[0]
        elif not self.from_table:
            return is_chat(value)
        try:
            return isinstance(value, str) and value.startswith(("[", "{")) and is_chat(embedded(value, part))
        except BadRow:
            return False

    def is_raw(self, *parts: str) -> bool:
        """Only a chat template knows where an image goes."""
        return not (self.image_columns or any(map(self.holds_chat, parts)))

    def answer(self, part: str) -> list[Message]:
        return self.messages(part) if self.holds_chat(part) else [{"role": "assistant", "content": self.text(part)}]

    def question(self) -> list[Message]:
        """The user's turn, after LLaMA-Factory's `history` of [question, answer] pairs."""
        history = embedded(self.value("history") or [], '"history"')
        if is_chat(history):
            earlier = self.messages("history")
        elif isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            turns = [{"role": role, "content": turn[at]} for turn in history for at, role in enumerate(_EXCHANGE)]
            earlier = MessageReader({}, self.reader.unused).read(turns, '"history"')
        else:
            raise BadRow(f'"history" should be a list of [question, answer] pairs, but is {quoted(history)}')
        pieces = [text for part in ("prompt", "input", "context") if (text := self.text(part)).strip()]
        if not pieces:  # A system message or a history does not make up for the question.
            raise Drop(EMPTY_PROMPT)
        return [*earlier, {"role": "user", "content": "\n\n".join(pieces)}]

    def chat(self, prompt: list[Message], rest: list[Message]) -> Chat:
        """A conversation in which the assistant's messages in `rest` are learned."""
        system = self.reader.text(self.peek("system"), f'"{self.columns.get("system")}"')
        own = [message["content"] for message in prompt + rest if message["role"] == "system"]
        if system in own or not any(map(str.strip, own)):
            self.value("system")
        if not any(map(str.strip, own)):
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
        try:
            place_images(messages, listed_in(self.row, self.image_columns), self.folder)
        except BadRow as problem:
            unused = "".join(
                f". To train on the text alone, add --column_map {name}=unused" for name in self.image_columns[:1]
            )
            raise BadRow(f"{problem}{unused * (PLACEHOLDER not in str(prompt + rest))}") from None
        self.used.update(self.image_columns)
        if not any(message["content"].strip() for message in messages[: answers[0]]):
            raise Drop(EMPTY_PROMPT)
        number_calls(messages, self.reader.unused)
        options = self.options | read_options(self.value("options"), '"chat_template_kwargs"')
        if self.reader.tools and self.peek("tools") not in (None, "", [], self.reader.tools):
            raise BadRow('the row has "tools" both as a column and beside its messages; keep one')
        tools = read_tools(self.value("tools") or self.reader.tools, self.reader.unused)
        return Chat(messages[: answers[-1] + 1], answers, tools, options)

    def pair(self, kind: RowKind) -> Sample:
        sides = ("chosen", "rejected")
        column = self.columns.get("prompt", "prompt")
        answers: list[Chat | Raw]
        if column == "prompt" and self.is_raw("prompt", *sides):
            prompt, texts = self.text("prompt"), [self.text(side) for side in sides]
            if "prompt" not in self.columns and all(texts):
                if texts[0] == texts[1]:
                    raise Drop(EQUAL_ANSWERS)
                # Whole transcripts: the prompt is what they share, up to the space before the first differing word.
                prompt = texts[0][: shared_length(*texts)]
                prompt = _LAST_WORD.sub("", prompt[::-1], count=1)[::-1]
                texts = [text[len(prompt) :] for text in texts]
            answers = [_raw(prompt, text) for text in texts[: 2 if kind.pairs else 1]]
        else:
            chosen, rejected = (self.answer(side) for side in sides)
            if chosen and chosen[0]["role"] != "assistant":  # Each side is a whole conversation.
                if kind.pairs and rejected and rejected[0]["role"] == "assistant":  # Or the chosen one alone.
                    if chosen[-1]["role"] != "assistant":
                        raise BadRow(f'"{self.columns["chosen"]}" does not end in the answer that is chosen')
                    rejected = chosen[:-1] + rejected
                shared = 0
                while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
                    shared += 1
                history, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
                if kind.pairs and any(side[0]["role"] != "assistant" for side in (chosen, rejected) if side):
                    raise BadRow("the chosen and the rejected conversation differ before the answer")
            elif self.holds_chat("prompt") or column.startswith(("messages", "conversation")):
                history = self.messages("prompt")
            else:
                history = self.question()
            answers = [self.chat(history, side) for side in (chosen, rejected)[: 2 if kind.pairs else 1]]
        if not kind.pairs:
            self.used.discard(self.columns["rejected"])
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
        masks = [lists[part] for part in LOSS_MASKS if part in lists]
        kept = [at for at, attended in enumerate(lists.get("attention_mask", [1] * len(ids))) if attended]
        return Tokens([ids[at] for at in kept], [labels[at] != -100 and all(m[at] for m in masks) for at in kept])


def _last_answer(sample: Sample) -> Chat | Raw:
    """A verdict is on what follows the user's last message."""
    if isinstance(sample, Chat):
        asked = max((at for at, message in enumerate(sample.messages) if message["role"] == "user"), default=0)
        return replace(sample, answers=[at for at in sample.answers if at > asked])
    if isinstance(sample, Raw) and sample.prompt:
        return sample
    raise BadRow("the row is one text, and a verdict needs a prompt and an answer to it")


def _raw(prompt: str, answer: str) -> Raw:
    if not answer.strip():
        raise Drop(EMPTY_ANSWER)
    if not prompt.strip():
        raise Drop(EMPTY_PROMPT)
    return Raw(prompt, answer)
