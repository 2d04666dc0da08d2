"""One model's side of a conversation, rendered by the code that rendered its training data."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from transformers import TextStreamer

from chunk_trl.console import is_text
from chunk_trl.data.layouts.samples import Chat
from chunk_trl.data.readers.records import BadRow
from chunk_trl.data.tokenize.templates import Templates
from chunk_trl.data.tokenize.turns import Conversation
from chunk_trl.data.tokenize.vocabulary import Vocabulary
from chunk_trl.errors import InputError
from chunk_trl.evaluation.answers import generate
from chunk_trl.evaluation.speaker import Speaker


class _Streamer(TextStreamer):
    """Hands on the answer as it grows, without its stop token."""

    def __init__(self, speaker: Speaker, show: Callable[[str], None]) -> None:
        super().__init__(speaker.tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self.stops, self.show = speaker.stops, show

    def put(self, value: Any) -> None:
        if value.dim() > 1 or int(value[0]) not in self.stops:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.show(text)


@dataclass
class Dialogue:
    speaker: Speaker
    model: Any
    system: str | None
    max_new_tokens: int
    temperature: float = 0
    answering: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Entered around each answer: an adapter's base is the same model, with the adapter off."""
    turns: list[dict[str, str]] = field(default_factory=list)

    @cached_property
    def _templates(self) -> Templates:
        return Templates(Vocabulary(self.speaker.tokenizer))

    def _prompt(self, turns: list[dict[str, str]]) -> list[int]:
        tokenizer = self.speaker.tokenizer
        if not tokenizer.chat_template:
            text = "\n\n".join(filter(None, [self.system, turns[-1]["content"]]))
            vocabulary = Vocabulary(tokenizer)
            return vocabulary.opening + vocabulary.encode(text)
        opening = [{"role": "system", "content": self.system}] if self.system else []
        messages = [*opening, *turns, {"role": "assistant", "content": ""}]
        try:
            chat = Chat(messages, [len(messages) - 1])
            conversation = Conversation(chat, self._templates.for_chat(chat), set())
            return self._templates.vocabulary.encode(conversation.prompt(chat.answers[0]))
        except BadRow as error:
            raise InputError(f"On this turn, {error}.") from None

    def answer(self, text: str, show: Callable[[str], None]) -> list[str]:
        """Stream the answer to `show`, and return what the user should be told about it."""
        if not is_text(text):
            raise InputError("This turn is not valid text in the terminal's encoding; type it again.")
        turns, positions, notes = [*self.turns, {"role": "user", "content": text}], self.speaker.positions, []
        wanted = min(self.max_new_tokens, positions // 2)
        while len(prompt := self._prompt(turns)) + wanted > positions and len(turns) > 1:
            turns, notes = turns[2:], [f"The model holds {positions:,} tokens, so the oldest turns were dropped."]
        if len(prompt) >= positions:
            raise InputError(f"This turn has {len(prompt):,} tokens, and the model holds {positions:,}; shorten it.")
        limit, streamer = min(self.max_new_tokens, positions - len(prompt)), _Streamer(self.speaker, show)
        with self.answering():
            (answer,) = generate(self.model, [prompt], self.speaker.stops, limit, self.temperature, streamer)
        said = self.speaker.tokenizer.decode(answer.tokens, clean_up_tokenization_spaces=False)
        self.turns = [*turns, {"role": "assistant", "content": said}]
        return notes + [f"The answer did not stop by itself, and was cut at {limit:,} tokens."] * (not answer.stopped)
