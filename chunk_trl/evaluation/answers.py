"""A loaded model's two uses: how likely it finds given tokens, and what it answers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from chunk_trl.chunking.streaming.stream import stream_of
from chunk_trl.data.image_batches import Shown
from chunk_trl.data.readers.pictures import Picture
from chunk_trl.data.tokenize.encoding import IGNORED
from chunk_trl.errors import RunError
from chunk_trl.models.adapted import unwrapped
from chunk_trl.models.precision import fp32_products
from chunk_trl.models.vision import Vision

_POSITIONS_IN_FP32 = 256
_BATCH_TOKENS = 8192  # of prompts, padding included
_FREE_PADDING = 512  # tokens of padding that any batch may have; a large one may have a fifth of its tokens
_USUAL_ROWS = 16
# Weights that stream travel once for each pass, so their batches are as large as the memory allows: by the tokens that
# have logits in scoring, and by those in the cache at the end of generating.
_STREAMED_ROWS, _SCORED_TOKENS, _CACHED_TOKENS = 256, 4096, 16384
# Beyond these, dividing by the temperature overflows. A colder one is greedy, and a hotter one uniform, in any case.
_COLDEST, _HOTTEST = 1e-5, 1e5
Labelled = tuple[list[int], list[int]]
"""Tokens, and their labels."""


class WithImages(list[int]):
    """Tokens, with the images that some of them stand for. It goes wherever tokens do."""

    def __init__(self, ids: list[int], vision: Vision, pictures: list[Picture]) -> None:
        super().__init__(ids)
        self.vision, self.pictures = vision, pictures


def _images(rows: Sequence[list[int]], padded: torch.Tensor) -> dict[str, torch.Tensor]:
    vision = next((row.vision for row in rows if isinstance(row, WithImages)), None)
    return Shown(vision, [getattr(row, "pictures", ()) for row in rows]).inputs(padded) if vision else {}


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    """Without the stop token."""
    stopped: bool


def surprises(model: Any, sequences: Sequence[Labelled]) -> Iterator[tuple[float, int]]:
    """For each in turn: the summed loss of the labelled tokens, in nats, and their number."""
    together = _STREAMED_ROWS if stream_of(model) else 1
    for start in range(0, len(sequences), together):
        some, found = sequences[start : start + together], dict[int, tuple[float, int]]()
        waiting = sorted(range(len(some)), key=lambda at: -len(some[at][0]))
        while waiting:
            batch = waiting[: max(1, _SCORED_TOKENS // len(some[waiting[0]][0]))]
            try:
                found |= zip(batch, _score(model, [some[at] for at in batch]), strict=True)
            except torch.OutOfMemoryError:
                raise RunError("One row does not fit in the GPU's memory; lower --max_length.") from None
            del waiting[: len(batch)]
        yield from (found[at] for at in range(len(some)))


@torch.no_grad()
def _score(model: Any, batch: list[Labelled]) -> list[tuple[float, int]]:
    def padded(rows: Iterable[list[int]], filler: int) -> torch.Tensor:
        return pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=filler)

    first = min(next(at for at in range(1, len(ids)) if labels[at] != IGNORED) for ids, labels in batch)
    targets = padded((labels for _, labels in batch), IGNORED)[:, first:]
    inputs = padded((ids for ids, _ in batch), 0).to(model.device)
    mask, kept = padded(([1] * len(ids) for ids, _ in batch), 0).to(model.device), targets.shape[1] + 1
    options = {"use_cache": False, "logits_to_keep": kept, **_images([ids for ids, _ in batch], inputs)}
    with fp32_products(model):
        logits = model(input_ids=inputs, attention_mask=mask, **options).logits[:, -kept:-1]
    scores = []
    for row, wanted in zip(logits, targets, strict=True):
        pieces = zip(row.split(_POSITIONS_IN_FP32), wanted.to(row.device).split(_POSITIONS_IN_FP32), strict=True)
        total = sum(cross_entropy(some.float(), labels, reduction="sum") for some, labels in pieces)
        scores.append((float(total), int((wanted != IGNORED).sum())))
    return scores


def generate(
    model: Any, prompts: Sequence[list[int]], stops: list[int], limit: int, temperature: float = 0, streamer: Any = None
) -> list[Answer]:
    """One batch. The folder's own sampling settings and penalties are set aside: only the weights decide."""
    width, pad = max(map(len, prompts)), (stops or [0])[0]
    ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    sampling: dict[str, Any] = {"do_sample": False}
    if temperature >= _COLDEST:
        sampling = {"do_sample": True, "temperature": min(temperature, _HOTTEST)}
    model.generation_config = unwrapped(model).generation_config = GenerationConfig(
        eos_token_id=stops or None, pad_token_id=pad, max_new_tokens=limit, use_cache=True, **sampling
    )
    with fp32_products(model):
        output = model.generate(input_ids=ids, attention_mask=mask, streamer=streamer, **_images(prompts, ids))
    answers = []
    for tokens in output[:, width:].tolist():
        end = next((at for at, token in enumerate(tokens) if token in stops), None)
        answers.append(Answer(tokens[:end], end is not None))
    return answers


def generate_all(
    model: Any, prompts: dict[int, list[int]], limits: dict[int, int], stops: list[int], batch_size: int | None
) -> Iterator[tuple[int, Answer]]:
    """Each prompt's key and answer, of at most that key's limit. Long prompts come first, to fail early if at all."""
    waiting = sorted(prompts, key=lambda key: (-limits[key], -len(prompts[key])))
    streams = stream_of(model) is not None
    batch_size = batch_size or (_STREAMED_ROWS if streams else _USUAL_ROWS)
    while waiting:
        limit = limits[waiting[0]]
        lengths = [len(prompts[key]) for key in waiting[:batch_size] if limits[key] == limit]
        rows = min(len(lengths), _BATCH_TOKENS // lengths[0], _CACHED_TOKENS // (lengths[0] + limit))
        batch = waiting[: max(1, rows) if streams else _rows_in_batch(lengths)]
        try:
            answers = generate(model, [prompts[key] for key in batch], stops, limit)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise RunError("One row does not fit in the GPU's memory; lower --max_length.") from None
            batch_size = len(batch) // 2
            continue
        yield from zip(batch, answers, strict=True)
        del waiting[: len(batch)]


def _rows_in_batch(lengths: list[int]) -> int:
    """How many of these prompts, the longest first, go together: each is padded to the first one's length."""
    for rows in range(2, len(lengths) + 1):
        padded = rows * lengths[0]
        if padded > _BATCH_TOKENS or padded - sum(lengths[:rows]) > max(_FREE_PADDING, padded // 5):
            return rows - 1
    return len(lengths)
