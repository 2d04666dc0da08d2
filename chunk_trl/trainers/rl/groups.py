"""A step's answers as passes through the model, in which what several rows begin with is computed once.

The rows of a pass become one row, a tree: each token sees those before it in its own row, and has its position there.
So every log-probability stays what it was.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import pad

from chunk_trl.data.tokenize.encoding import IGNORED
from chunk_trl.data.tokenize.vocabulary import shared_length
from chunk_trl.trainers.token_batches import TOKENS_PER_WIDTH

_LEAST_SAVING = 0.1
_MASK_PER_WIDTH = 16  # in a row of this many times the model's width, the mask takes as much memory as all else
_OF_PROMPTS = ("prompt_ids", "prompt_mask")
_OF_ANSWERS = ("completion_ids", "completion_mask", "old_per_token_logps", "ref_per_token_logps", "tool_mask")
COLUMNS = {*_OF_PROMPTS, *_OF_ANSWERS, "advantages", "num_items_in_batch"}


@dataclass(frozen=True, order=True)
class Row:
    """Rows are kept sorted, so that each shares most with the one before it."""

    prompt: list[int]
    answer: list[int]
    place: int  # in its batch


def _shared(rows: Sequence[Row]) -> list[int]:
    """For each row, the tokens that the one before has too. A prompt's last token predicts the row's own answer."""
    return [0, *(shared_length(before.prompt[:-1], row.prompt[:-1]) for before, row in pairwise(rows))]


def _tree_size(rows: Sequence[Row], width: int) -> int | None:
    """Its tokens, or None if padded rows are about as cheap: attention costs more in one long row."""
    size, length = sum(len(row.prompt) + len(row.answer) - 1 for row in rows) - sum(_shared(rows)), _length(rows)
    cost = size * (TOKENS_PER_WIDTH * width + size)
    return size if cost < (1 - _LEAST_SAVING) * len(rows) * length * (TOKENS_PER_WIDTH * width + length) else None


def _length(rows: Sequence[Row]) -> int:
    return max(len(row.prompt) for row in rows) + max(len(row.answer) for row in rows)


def _rows(ids: Tensor, attended: Tensor, answer_width: int) -> list[Row]:
    rows = []
    for place, (tokens, kept) in enumerate(zip(ids.cpu(), attended.bool().cpu(), strict=True)):
        parts = (slice(-answer_width), slice(-answer_width, None))
        prompt, answer = (tokens[part][kept[part]].tolist() for part in parts)
        rows.append(Row(prompt, answer, place))
    return sorted(rows)


class SharedPrompts:
    """Stands in for `model` where TRL scores prompts, padded on the left, and answers of up to `answer_width`."""

    def __init__(self, model: Any, config: Any, answer_width: int, multiple: int) -> None:
        self.model, self.config, self.answer_width, self.multiple = model, config, answer_width, multiple

    def __call__(self, **inputs: Any) -> Any:
        if inputs.keys() != {"input_ids", "attention_mask", "labels", "fused_lm_head"}:
            return self.model(**inputs)
        ids, attended = inputs["input_ids"], inputs["attention_mask"]
        rows = _rows(ids, attended, self.answer_width)
        size = _tree_size(rows, self.config.hidden_size)
        if not size or _length(rows) > (getattr(self.config, "sliding_window", None) or ids.shape[1]):
            # As in generation. TRL counts the padding too, which misplaces the rows of a model such as GPT-2.
            return self.model(**inputs, position_ids=(attended.cumsum(1) - 1).clamp(min=0))

        size = -(-size // self.multiple) * self.multiple
        tokens, positions, targets = torch.zeros(3, size, dtype=torch.long)
        targets.fill_(IGNORED)
        ends = torch.arange(1, size + 1)  # of the tokens that see each
        where = torch.zeros(len(ids), ids.shape[1] - 1, dtype=torch.long) + size  # beyond the end, which is a zero
        path, end = torch.arange(0), 0
        for row, shared in zip(rows, _shared(rows), strict=True):
            fed = (row.prompt + row.answer)[shared:-1]
            own = torch.arange(end, end := end + len(fed))
            tokens[own], positions[own] = torch.tensor(fed, dtype=torch.long), torch.arange(shared, shared + len(fed))
            path = torch.cat([path[:shared], own])
            ends[path] = end
            scored = path[len(row.prompt) - 1 :]
            targets[scored] = torch.tensor(row.answer, dtype=torch.long)
            where[row.place, -self.answer_width :][: len(scored)] = scored
        tokens, positions, targets, ends, where = (x.to(ids.device) for x in (tokens, positions, targets, ends, where))
        place = torch.arange(size, device=ids.device)
        outputs = self.model(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=((place[:, None] >= place) & (place[:, None] < ends))[None, None],
            shift_labels=targets[None],
            use_cache=False,
            fused_lm_head=True,
        )
        for name in ("log_probs", "entropy"):
            if (values := getattr(outputs, name)) is not None:
                outputs[name] = torch.nn.functional.pad(values[0], (0, 1))[where]
        return outputs


def whole_rows(batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The tokens of the prompts and their answers, and their attention mask."""
    ids, mask = (torch.cat([batch[f"prompt_{kind}"], batch[f"completion_{kind}"]], 1) for kind in ("ids", "mask"))
    return ids, mask


def join(batches: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Micro-batches of one generation, each of which TRL has cut to its longest answer."""
    rows = {name: [row for batch in batches for row in batch[name]] for name in batches[0] if batches[0][name].ndim}
    return batches[0] | {name: pad(values) if values[0].ndim else torch.stack(values) for name, values in rows.items()}


def passes(
    batch: dict[str, Tensor], wanted: Tensor, most_tokens: int, width: int | None, multiple: int
) -> Iterator[dict[str, Tensor]]:
    """The `wanted` rows, in batches that take the memory of `most_tokens`. `width` is a model's that shares prompts."""

    def size(rows: Sequence[Row]) -> float:
        if width and (tree := _tree_size(rows, width)):
            return tree * (1 + tree / (_MASK_PER_WIDTH * width))
        return len(rows) * _length(rows)

    is_wanted, groups = wanted.tolist(), [list[Row]()]
    for row in _rows(*whole_rows(batch), batch["completion_ids"].shape[1]):
        if is_wanted[row.place]:
            if groups[-1] and size([*groups[-1], row]) > most_tokens:
                groups.append([])
            groups[-1].append(row)
    for rows in groups:
        prompts, answers = (max(1, *(len(getattr(row, part)) for row in rows)) for part in ("prompt", "answer"))
        cuts = dict.fromkeys(_OF_PROMPTS, slice(-prompts // multiple * multiple, None))
        cuts |= dict.fromkeys(_OF_ANSWERS, slice(-(-answers // multiple) * multiple))
        places = [row.place for row in rows]
        cut = {name: batch[name][places, cuts[name]] for name in batch.keys() & cuts}
        yield batch | cut | {"advantages": batch["advantages"][places]}
