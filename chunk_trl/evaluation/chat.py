"""One model's side of a conversation, rendered by the code that rendered its training data."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from transformers import TextStreamer

from chunk_trl.console import is_text
from chunk_trl.data.layouts.images import place_images
from chunk_trl.data.layouts.messages import Message
from chunk_trl.data.layouts.samples import Chat
from chunk_trl.data.layouts.tools import number_calls, read_tools
from chunk_trl.data.readers.pictures import Picture, find_picture
from chunk_trl.data.readers.records import BadRow
from chunk_trl.data.tokenize.images import RowImages
from chunk_trl.data.tokenize.templates import Templates
from chunk_trl.data.tokenize.turns import Conversation
from chunk_trl.data.tokenize.vocabulary import Vocabulary
from chunk_trl.errors import InputError
from chunk_trl.evaluation.answers import WithImages, generate
from chunk_trl.evaluation.speaker import Speaker
from chunk_trl.models.responses import own_response_template, parse_response
from chunk_trl.models.vision import Vision


class _Streamer(TextStreamer):
    """Hands on the answer as it grows, without its stop token.

    Where the model says how to parse it, its markup is left out, and calls wait until they are whole.
    """

    def __init__(self, speaker: Speaker, prompt: str, show: Callable[[str], None]) -> None:
        super().__init__(speaker.tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self.stops, self.show, self.is_malformed = speaker.stops, show, False
        template = own_response_template(speaker.tokenizer)
        self.parser = template and speaker.tokenizer.get_response_parser(template, prefix=prompt)
        self._in_reasoning = False

    def put(self, value: Any) -> None:
        if value.dim() > 1 or int(value[0]) not in self.stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if not self.parser:
            self.show(text)
        if not self.parser or self.is_malformed:
            return
        try:
            events = self.parser.feed(text) + (self.parser.finalize()[1] if stream_end else [])
        except (ValueError, TypeError):
            self.is_malformed, events = True, []
        for event in events:
            reasons = event["field"] in ("reasoning_content", "thinking")
            if event["type"] == "region_close" and self._in_reasoning:
                self._in_reasoning = False
                self.show("</think>\n")
            elif event["type"] == "region_chunk" and event["field"] != "tool_calls":
                self.show("<think>" * (reasons and not self._in_reasoning) + event["text"])
                self._in_reasoning = reasons


def read_tools_file(path: str) -> list[dict[str, Any]]:
    """A JSON list of tools as OpenAI's API takes them, or an object that has one under "tools"."""
    try:
        value = json.loads(Path(path).expanduser().read_bytes())
        tools = read_tools(value.get("tools", value) if isinstance(value, dict) else value, {})
    except (OSError, ValueError, BadRow) as error:
        raise InputError(f'--tools {path}: {error}. Give a JSON list of tools, as in a row\'s "tools".') from error
    if not tools:
        raise InputError(f"--tools {path} lists no tool.")
    return tools


def read_image(path: str) -> Picture:
    try:
        (picture := find_picture(path, Path())).open()
    except BadRow as problem:
        raise InputError(f"--image: {str(problem).partition('; give a path from')[0]}.") from None
    return picture


@dataclass
class Dialogue:
    speaker: Speaker
    model: Any
    system: str | None
    max_new_tokens: int
    temperature: float = 0
    answering: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Entered around each answer: an adapter's base is the same model, with the adapter off."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    turns: list[Message] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    """Shown with the first turn that the model still holds."""

    @cached_property
    def _vision(self) -> Vision | None:
        return self.speaker.saved.vision() if self.pictures else None

    @cached_property
    def _templates(self) -> Templates:
        return Templates(Vocabulary(self.speaker.tokenizer))

    def _prompt(self, turns: list[Message]) -> list[int]:
        tokenizer = self.speaker.tokenizer
        if not tokenizer.chat_template:
            text = "\n\n".join(filter(None, [self.system, turns[-1]["content"]]))
            vocabulary = Vocabulary(tokenizer)
            return vocabulary.opening + vocabulary.encode(text)
        opening = [{"role": "system", "content": self.system}] if self.system else []
        messages = [*opening, *deepcopy(turns), {"role": "assistant", "content": ""}]
        number_calls(messages, {})
        try:
            place_images(messages, [picture.file for picture in self.pictures], Path())
            images = RowImages(self._vision, chat := Chat(messages, [len(messages) - 1], self.tools))
            images.require_all_in(
                text := Conversation(chat, self._templates.for_chat(chat), set()).prompt(chat.answers[0])
            )
            ids = self._templates.vocabulary.encode(images.expand(text))
            return WithImages(ids, self._vision, images.pictures) if self._vision else ids
        except BadRow as error:
            raise InputError(f"On this turn, {error}.") from None

    def _unanswered(self) -> list[str]:
        """The functions that the last answer called, and whose results are still to come."""
        results = sum(1 for _ in takewhile(lambda turn: turn["role"] == "tool", reversed(self.turns)))
        calls = self.turns[-1 - results].get("tool_calls", []) if self.turns and self.tools else []
        return [call["function"]["name"] for call in calls[results:]]

    def _waiting_note(self) -> list[str]:
        return [f"The next line is the result of {name}." for name in self._unanswered()[:1]]

    def answer(self, text: str, show: Callable[[str], None]) -> list[str]:
        """Stream the answer to `show`, and return what the user should be told about it.

        After an answer that calls tools, `text` is the result of the next call, and the last result is answered.
        """
        if not is_text(text):
            raise InputError("This turn is not valid text in the terminal's encoding; type it again.")
        waiting = self._unanswered()
        new = {"role": "tool", "content": text, "tool_call_id": ""} if waiting else {"role": "user", "content": text}
        turns, positions, notes = [*self.turns, new], self.speaker.positions, []
        if len(waiting) > 1:
            self.turns = turns
            return self._waiting_note()
        wanted = min(self.max_new_tokens, positions // 2)
        while len(prompt := self._prompt(turns)) + wanted > positions:
            if not (later := next((at for at, turn in enumerate(turns) if at and turn["role"] == "user"), 0)):
                break
            turns, notes = turns[later:], [f"The model holds {positions:,} tokens, so the oldest turns were dropped."]
        if len(prompt) >= positions:
            raise InputError(f"This turn has {len(prompt):,} tokens, and the model holds {positions:,}; shorten it.")

        decode = partial(self.speaker.tokenizer.decode, clean_up_tokenization_spaces=False)
        limit, streamer = (
            min(self.max_new_tokens, positions - len(prompt)),
            _Streamer(self.speaker, decode(prompt), show),
        )
        with self.answering():
            (answer,) = generate(self.model, [prompt], self.speaker.stops, limit, self.temperature, streamer)
        response = parse_response(self.speaker.tokenizer, decode(prompt), decode(answer.tokens), self.tools)
        if streamer.is_malformed:
            show(decode(answer.tokens))
        elif streamer.parser:
            show("\n".join(f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in response.calls))
        self.turns = [*turns, response.as_message()]
        if not answer.stopped:
            notes.append(f"The answer did not stop by itself, and was cut at {limit:,} tokens.")
        return notes + self._waiting_note()
