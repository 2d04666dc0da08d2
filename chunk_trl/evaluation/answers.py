"""A loaded model's two uses: how likely it finds given tokens, and what it answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from chunk_trl.data.tokenize.encoding import IGNORED
from chunk_trl.errors import RunError
from chunk_trl.models.adapted import unwrapped
from chunk_trl.models.precision import fp32_products

_POSITIONS_IN_FP32 = 256
_BATCH_TOKENS = 8192  # of prompts, padding included
_FREE_PADDING = 512  # tokens of padding that any batch may have; a large one may have a fifth of its tokens
# Beyond these, dividing by the temperature overflows. A colder one is greedy, and a hotter one uniform, in any case.
_COLDEST, _HOTTEST = 1e-5, 1e5


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    """Without the stop token."""
    stopped: bool


@torch.no_grad()
def surprise(model: Any, ids: list[int], labels: list[int]) -> tuple[float, int]:
    """The summed loss of the labelled tokens, in nats, and their number."""
    first = next(at for at in range(1, len(ids)) if labels[at] != IGNORED)
    targets = torch.tensor(labels[first:])
    inputs = torch.tensor([ids], device=model.device)
    with fp32_products(model):
        output = model(
            input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False, logits_to_keep=len(targets) + 1
        )
    logits = output.logits[0, -len(targets) - 1 : -1]
    pieces = zip(logits.split(_POSITIONS_IN_FP32), targets.to(logits.device).split(_POSITIONS_IN_FP32), strict=True)
    total = sum(torch.nn.functional.cross_entropy(some.float(), wanted, reduction="sum") for some, wanted in pieces)
    return float(total), int((targets != IGNORED).sum())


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
        output = model.generate(input_ids=ids, attention_mask=mask, streamer=streamer)
    answers = []
    for tokens in output[:, width:].tolist():
        end = next((at for at, token in enumerate(tokens) if token in stops), None)
        answers.append(Answer(tokens[:end], end is not None))
    return answers


def generate_all(
    model: Any, prompts: dict[int, list[int]], limits: dict[int, int], stops: list[int], batch_size: int
) -> Iterator[tuple[int, Answer]]:
    """Each prompt's key and answer, of at most that key's limit. Long prompts come first, to fail early if at all."""
    waiting = sorted(prompts, key=lambda key: (-limits[key], -len(prompts[key])))
    while waiting:
        limit = limits[waiting[0]]
        batch = waiting[: _rows_in_batch([len(prompts[key]) for key in waiting[:batch_size] if limits[key] == limit])]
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
