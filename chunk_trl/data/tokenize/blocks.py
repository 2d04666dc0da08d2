"""Tokenize documents of any length in bounded memory, and pack their tokens into blocks."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from chunk_trl.data.pipeline import Kept
from chunk_trl.data.readers.records import digest
from chunk_trl.data.tokenize.documents import Passage
from chunk_trl.data.tokenize.encoding import Encoded
from chunk_trl.data.tokenize.vocabulary import Vocabulary

PIECE_CHARS = 16_384
_BATCH_CHARS = 262_144  # a fast tokenizer spreads a batch over the cores
_LEAST_CHARS = 128  # that a piece counts for in a batch


@dataclass
class _Piece:
    """Part of a document. It is tokenized after `context`, the end of the part before, as it is within the whole."""

    text: str
    opens: bool = True
    closes: bool = False
    context: str = ""
    context_ids: list[int] = field(default_factory=list)


class DocumentEncoder:
    """Gives each document the tokens that it would get in one call, one BOS if the tokenizer adds one, and one EOS."""

    def __init__(self, tokenizer: Any) -> None:
        self.vocabulary = Vocabulary(tokenizer)
        self.eos = self.vocabulary.eos
        self.eos_id = self.vocabulary.id_of(self.eos)

    def __call__(self, passages: Iterable[Passage], ended: Callable[[int], None] | None = None) -> Iterator[list[int]]:
        """Yield runs of tokens. `ended` hears the length of each document."""
        opening, length = self.vocabulary.opening, 0
        for piece, ids in self._encode(self._pieces(passages)):
            if piece.opens and ids[: len(opening)] != opening:
                ids = opening + ids
            if piece.closes and ids[-1:] != [self.eos_id]:
                ids.append(self.eos_id)
            length = len(ids) + (0 if piece.opens else length)
            if piece.closes and ended:
                ended(length)
            yield ids

    def _pieces(self, passages: Iterable[Passage]) -> Iterator[_Piece]:
        piece = _Piece("")
        for passage in chain(passages, [Passage("")]):
            if not passage.continues:
                if piece.text.rstrip().endswith(self.eos):
                    piece.text = piece.text.rstrip()
                if piece.text.strip() or not piece.opens:
                    piece.closes = True
                    yield piece
                piece = _Piece("")
            text, start = piece.text + passage.text, 0
            while len(text) - start > 2 * PIECE_CHARS:
                cut, context, context_ids = self.vocabulary.cut(text, start + PIECE_CHARS, PIECE_CHARS // 2)
                piece.text, start = text[start:cut], cut
                yield piece
                piece = _Piece("", opens=False, context=context, context_ids=context_ids)
            piece.text = text[start:]

    def _encode(self, pieces: Iterable[_Piece]) -> Iterator[tuple[_Piece, list[int]]]:
        for batch in _batches(pieces):
            texts = [piece.context + piece.text for piece in batch]
            for piece, ids in zip(batch, self.vocabulary.encode_many(texts), strict=True):
                yield piece, self.vocabulary.beyond(piece.context_ids, ids, piece.text)


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += max(len(piece.text), _LEAST_CHARS)
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def pack(runs: Iterable[list[int]], size: int) -> Iterator[list[int]]:
    """Every token, in order, in blocks of `size`. Only the last block may be shorter."""
    waiting: list[int] = []
    for run in runs:
        waiting += run
        whole = len(waiting) - len(waiting) % size
        for start in range(0, whole, size):
            yield waiting[start : start + size]
        del waiting[:whole]
    if waiting:
        yield waiting


def as_rows(blocks: Iterable[list[int]]) -> Iterator[Kept]:
    """Blocks in the form that `store` takes."""
    for number, block in enumerate(blocks, 1):
        identity = digest(array("i", block))
        yield Kept(f"block {number}", identity, (identity,), Encoded([{"input_ids": block}], tokens=len(block)))
