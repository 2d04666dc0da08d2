"""Grow a vocabulary, and start each new token's rows from those of the pieces that spelled it before.

An added token matches anywhere, also within other words ("kwa" in "backward"), and leaves the space before it as a
token of its own. So in a byte-level BPE a word is added as the tokenizer's training would have added it: by merges,
with and without that space, which come after all the old ones. llama.cpp reads those as transformers does.
"""

import json
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import regex
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from chunk_trl.models.split_weights import whole

# Letters alone, of a script that has spaces between its words.
_WORD = regex.compile(r"(?V1)[[\p{L}\p{M}]--[\p{lb=ID}\p{lb=CJ}\p{lb=SA}]]+")


def new_tokens(tokenizer: Any) -> dict[int, list[int]]:
    """The tokens that `add_tokens` gave this tokenizer since it was loaded, each with the old ones that spell it."""
    return getattr(tokenizer, "new_token_pieces", {})


def add_tokens(tokenizer: PreTrainedTokenizerBase, tokens: Iterable[str | AddedToken]) -> None:
    """Make each a single token. A string that is one already is left alone, and an `AddedToken` is added as it is."""

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    tokens, pieces, size = list(tokens), dict(new_tokens(tokenizer)), max(tokenizer.get_vocab().values()) + 1
    backend: Any = getattr(tokenizer, "backend_tokenizer", None)
    is_bpe = backend is not None and isinstance(backend.model, models.BPE)
    if is_bpe and isinstance(backend.decoder, decoders.ByteLevel):
        words = [token for token in tokens if isinstance(token, str) and _WORD.fullmatch(token)]
        forms = [form for word in words for form in (f" {word}", word)]
        unsplit = [form for form in forms if len(backend.pre_tokenizer.pre_tokenize_str(form)) == 1]
        pieces |= _add_merges(backend, sorted(map(encode, unsplit), key=len), size)
    elif is_bpe and backend.model.byte_fallback:
        # llama.cpp takes SentencePiece's merges from another file. The space at least ties a word to a word's start.
        tokens = [f" {token}" if isinstance(token, str) and _WORD.fullmatch(token) else token for token in tokens]

    known = tokenizer.get_vocab()
    added = [
        token if isinstance(token, AddedToken) else AddedToken(token, normalized=False)
        for token in tokens
        if isinstance(token, AddedToken) or len(encode(token)) > 1 or tokenizer.unk_token_id in encode(token)
    ]
    spellings = {token.content: encode(token.content) for token in added if token.content not in known}
    tokenizer.add_tokens(added)
    for content, spelling in spellings.items():
        pieces[tokenizer.convert_tokens_to_ids(content)] = [old for id_ in spelling for old in pieces.get(id_, [id_])]
    tokenizer.new_token_pieces = pieces


def _add_merges(backend: Tokenizer, spellings: Sequence[list[int]], size: int) -> dict[int, list[int]]:
    """Join the tokens of each spelling into one, from the left. New tokens get the ids from `size` on."""
    vocabulary = backend.get_vocab()  # with the added tokens, which would otherwise get other ids on the next load
    texts = {id_: text for text, id_ in vocabulary.items()}
    ranks: dict[tuple[str, str], int] = {}
    pieces: dict[int, list[int]] = {}
    for spelling in spellings:
        parts = [texts[id_] for id_ in spelling]
        while len(parts) > 1:
            # A merge that an earlier word brought goes first, as it will in the tokenizer.
            pairs = list(pairwise(parts))
            at = min(range(len(pairs)), key=lambda at: ranks.get(pairs[at], len(ranks)))
            ranks.setdefault(pairs[at], len(ranks))
            if (joined := "".join(pairs[at])) not in vocabulary:
                halves = [vocabulary[part] for part in pairs[at]]
                vocabulary[joined] = size + len(pieces)
                pieces[vocabulary[joined]] = [old for half in halves for old in pieces.get(half, [half])]
            parts[at : at + 2] = [joined]
    if ranks:
        settings = json.loads(backend.to_str())
        settings["model"] |= {"vocab": vocabulary, "merges": [*settings["model"]["merges"], *ranks]}
        backend.model = Tokenizer.from_str(json.dumps(settings)).model
    return pieces


@torch.no_grad()
def start_rows(model: PreTrainedModel, pieces: dict[int, list[int]]) -> None:
    """Set each new token's row, in the embedding and in the head, to the mean of its pieces' rows."""
    head = model.get_output_embeddings()
    weights = [model.get_input_embeddings().weight, getattr(head, "weight", None), getattr(head, "bias", None)]
    for weight in dict.fromkeys(weight for weight in weights if weight is not None):
        with whole(weight, write=True) as values:
            for token, spelling in pieces.items():
                values[token] = values[spelling].float().mean(0)
