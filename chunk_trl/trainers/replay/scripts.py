"""What the starting model is asked to write: text from nothing, chats in its own template, or the user's rows.

A script is a generator. It is sent the token that the model drew, and yields that one or another in its place.
"""

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from chunk_trl.artifacts.fingerprint.probe import EXCHANGE, as_list, chat_ids, chat_text, end_of_turn

LEAST_TO_END = 0.02  # the probability with which a chat model ends a finished answer
FREE_OPENING = 3  # tokens of an answer
# Model-written. It stands in for the samples where a run is too short for any, and is never trained on.
PLAIN_TEXT = (
    "The town grew up around a ferry crossing in the twelfth century, and took its present name after the "
    "bridge was built in 1784. By then most of its people worked in the mills. Today it is known for its "
    "market, which is held twice a week.\n\n"
    "Plants turn light, water and carbon dioxide into sugar. The rate depends on the temperature: below about "
    "5 degrees, it almost stops. Researchers have therefore asked whether warmer winters will change what "
    "farmers can grow.\n\n"
    '"I didn\'t think you would come," she said, and opened the door a little wider. He looked at his wet '
    "shoes and laughed. They had not spoken for three years, but neither of them mentioned it.\n\n"
    "To save a file, choose a folder and press Enter. If the disk is full, the program shows an error, and "
    "you can try again later. The company said on Monday that a new version would be released next month, "
    "although prices are expected to rise.\n\n"
)
_MARK = "Zq7mark"
_SENTENCE_END = re.compile(r"[.?!。？！][\"'”]?\s*$")  # noqa: RUF001


class Token(NamedTuple):
    id: int
    scored: bool


class Draw(NamedTuple):
    """The model's own next token, and the one that it finds likeliest."""

    id: int
    likeliest: int


Script = Generator[Token, Draw, None]


@dataclass(frozen=True)
class ChatFrame:
    """The tokens that a chat template puts before a user's first message, and between that and its answer."""

    opening: list[int]
    between: list[int]
    ends: frozenset[int]  # of a turn
    ends_sentence: Callable[[int], bool]


def chat_frame(model: Any, tokenizer: Any, device: torch.device) -> ChatFrame | None:
    """None for a base model. Many of those come with a template, but would never end an answer in it."""
    if not tokenizer.chat_template:
        return None
    end, ids = end_of_turn(tokenizer), chat_ids(tokenizer, EXCHANGE, prompt=False)
    before, _, after = chat_text(tokenizer, [{"role": "user", "content": _MARK}], prompt=True).partition(_MARK)
    opening, between = (tokenizer(text, add_special_tokens=False)["input_ids"] for text in (before, after))
    if end not in ids or not (opening and between):
        return None
    stop = tokenizer(".", add_special_tokens=False)["input_ids"][-1:]
    answered = ids[: len(ids) - 1 - ids[::-1].index(end)] + stop
    logits = model(input_ids=torch.tensor([answered], device=device), use_cache=False).logits[0, -1]
    if logits.float().softmax(-1)[end] < LEAST_TO_END:
        return None
    ends = frozenset({end, *as_list(model.generation_config.eos_token_id)})
    return ChatFrame(opening, between, ends, lambda token: bool(_SENTENCE_END.search(tokenizer.decode([token]))))


def text_opening(tokenizer: Any) -> list[int]:
    """What a document begins after."""
    return [next((id for id in (tokenizer.bos_token_id, tokenizer.eos_token_id) if id is not None), 0)]


def text_script(given: Sequence[int] = ()) -> Script:
    """The given text, which the model then continues. At the end of a document it begins another."""
    draw = yield Token(0, False)
    for token in given:
        draw = yield Token(token, True)
    while True:
        draw = yield Token(draw.id, True)


def chat_script(frame: ChatFrame, length: int, question: Sequence[int] = (), *, leaves_room: bool) -> Script:
    """A question, of the model's own unless one is given, and its answer.

    With `leaves_room`, the answer's first tokens and its end are not scored. A persona, a language or a format is
    chosen there, and all between follows from them, so the model keeps its skill and is free to answer in a new way.
    """
    draw = yield Token(0, False)
    for token in question[: length // 2]:
        draw = yield Token(token, False)
    for count in range(0 if question else length // 3):
        if draw.id in frame.ends or draw.id == frame.between[0]:
            break
        is_last = count > length // 10 and frame.ends_sentence(draw.id)
        draw = yield Token(draw.id, True)
        if is_last:
            break
    for token in frame.between:
        draw = yield Token(token, False)
    for count in range(length):
        is_free = leaves_room and (count < FREE_OPENING or not frame.ends.isdisjoint(draw))
        last, draw = draw.id, (yield Token(draw.id, not is_free))
        if last in frame.ends:
            return
