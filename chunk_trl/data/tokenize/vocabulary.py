"""The questions we ask of a tokenizer, answered by trying it and not by trusting its settings."""

import re
from typing import Any

from chunk_trl.errors import InputError


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.added: dict[int, str] = {id_: token.content for id_, token in added.items() if token.content.strip()}
        self.ids = {text: id_ for id_, text in self.added.items()}
        special = sorted((token.content for token in added.values() if token.special), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._lengths = {"": 0}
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
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False)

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
