"""The questions we ask of a tokenizer, answered by trying it and not by trusting its settings."""

import re
from itertools import chain, islice
from typing import Any

from chunk_trl.errors import InputError
from chunk_trl.models.new_tokens import new_tokens

LONG_TEXT_CHARS = 200_000
_CONTEXT_CHARS = 128
_WORD_END = re.compile(r"(?<=\S)\s")
_TRIES = 32


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.added: dict[int, str] = {id_: token.content for id_, token in added.items() if token.content.strip()}
        self.ids = {text: id_ for id_, text in self.added.items()}
        meant = new_tokens(tokenizer).keys() - {tokenizer.eos_token_id}  # these were added to be written in messages
        special = [token.content for id_, token in added.items() if token.special and id_ not in meant]
        special.sort(key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._lengths = {"": 0}
        self._pieces: dict[tuple[str, str], list[int]] = {}
        self.bos: str = tokenizer.bos_token or ""
        bare, dressed = self.encode("a"), tokenizer.encode("a")
        # What the tokenizer puts before any text by itself: one BOS, or nothing.
        self.opening: list[int] = dressed[: dressed.index(bare[0])] if bare and bare[0] in dressed else []

    @property
    def eos(self) -> str:
        if self.tokenizer.eos_token is None:
            raise InputError("The tokenizer has no EOS token, so no answer could end. Name one with --eos_token.")
        return str(self.tokenizer.eos_token)

    def id_of(self, token: str) -> int:
        return self.ids[token] if token in self.ids else self.tokenizer.convert_tokens_to_ids(token)

    def encode(self, text: str) -> list[int]:
        if len(text) > LONG_TEXT_CHARS:
            return self._encode_in_pieces(text)
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False)

    def _encode_in_pieces(self, text: str) -> list[int]:
        """One call takes 180 bytes a character. The pieces are kept, since a prompt comes again with its answer."""
        earlier, self._pieces = self._pieces, {}
        ids: list[int] = []
        one_of_each: dict[int, int] = {}
        start, context, context_ids, size = 0, "", ids[:], LONG_TEXT_CHARS // 4
        while start < len(text):
            cut = self.cut(text, start + size, size) if len(text) - start > 2 * size else (len(text), "", [])
            key = context, text[start : cut[0]]
            if (piece := self._pieces.get(key) or earlier.get(key)) is None:
                piece = self.beyond(context_ids, self.encode("".join(key)), key[1])
                piece = list(map(one_of_each.setdefault, piece, piece))
            self._pieces[key] = piece
            ids += piece
            start, context, context_ids = cut
        return ids

    def cut(self, text: str, near: int, within: int) -> tuple[int, str, list[int]]:
        """A place where the text that follows changes no token before it, with the text and the ids that lead to it."""
        word_ends = (match.start() for match in _WORD_END.finditer(text, near, near + within))
        for cut in chain(islice(word_ends, _TRIES), range(near, near + _TRIES)):  # Some scripts have no spaces to try.
            context = text[max(0, cut - _CONTEXT_CHARS) : cut]
            ids = self.encode(context)
            if self.encode(context + text[cut : cut + _CONTEXT_CHARS])[: len(ids)] == ids:
                break
        return cut, context, ids

    def beyond(self, context_ids: list[int], ids: list[int], text: str) -> list[int]:
        """The ids of `text`, from those that it got together with the context before it."""
        return ids[len(context_ids) :] if ids[: len(context_ids)] == context_ids else self.encode_continuation(text)

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        options = dict.fromkeys(("add_special_tokens", "split_special_tokens", "return_attention_mask"), False)
        return self.tokenizer(texts, verbose=False, **options)["input_ids"]

    def added_in(self, text: str) -> list[str]:
        return [self.added[id_] for id_ in self.encode(text) if id_ in self.added]

    def encode_after(self, token: str, text: str) -> list[int]:
        """The ids that `text` has when it follows this special token; SentencePiece treats a text's start apart."""
        if token not in self._lengths:
            self._lengths[token] = len(self.encode(token))
        return self.encode(token + text)[self._lengths[token] :]

    def encode_continuation(self, text: str) -> list[int]:
        """Ids for `text` that merge with nothing before it, and that add no space and swallow none."""
        for anchor in ("\n", self.eos, "0", "."):
            head, ids = self.encode(anchor), self.encode(anchor + text)
            if head and ids[: len(head)] == head:
                decode = self.tokenizer.decode
                if anchor != self.eos or decode(ids) == decode(head) + text:
                    return ids[len(head) :]
        return self.encode(text)


def shared_length(first: list[int] | str, second: list[int] | str) -> int:
    if second[: len(first)] == first:
        return len(first)
    return next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))
