"""Regroups the rows of an optimizer step into passes through the model, by their tokens.

Every pass costs the full-rank assist a visit to each weight, so a step is best taken in few. The rows of a step, and
their weights in the loss, stay as the user set them.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Protocol

import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from trl.trainer.utils import pad

from chunk_trl.data.tokenize.encoding import IGNORED
from chunk_trl.planner.replay import PASS_COST

TOKENS_PER_WIDTH = 6  # in a row of this many times the model's width, attention costs as much as the layers' products
PACKINGS_TRIED = 4

Batch = Mapping[str, Any]


@dataclass(frozen=True)
class Pass:
    inputs: Batch
    share: float  # of the step's loss, where that is a mean over the pass


@dataclass(frozen=True)
class Row:
    """One row of a padded batch: a sequence, several packed ones, or a pair."""

    length: int
    parts: tuple[dict[str, Tensor], ...]
    weight: float


class Layout(Protocol):
    """How one objective's batches are taken apart and put together."""

    sequences: int  # in a row

    @property
    def multiple(self) -> int:
        """That lengths are padded to."""

    def pools(self, batches: Sequence[Batch]) -> list[list[Row]]:
        """The rows of one pool may share a pass."""

    def collate(self, rows: Sequence[Row]) -> Batch: ...


def regroup(batches: Sequence[Batch], layout: Layout, most_tokens: int) -> list[Pass]:
    """The cheapest passes of at most `most_tokens`, padding included. A longer row gets a pass of its own.

    With several processes, all call this, and all get the same number of passes, of the same number of rows.
    """
    device, pools = batches[0]["input_ids"].device, layout.pools(send_to_device(batches, "cpu"))
    total, passes = sum(row.weight for pool in pools for row in pool), []
    for pool in pools:
        rows = sorted(pool, key=lambda row: -row.length)
        lengths = zip_longest(*gather_object([[row.length for row in rows]]), fillvalue=0)
        sizes = [layout.sequences * _padded(max(each), layout.multiple) for each in lengths]
        for group in cheapest_groups(sizes, most_tokens):
            members = rows[group] or [_without_loss(rows[-1])]
            share = sum(row.weight for row in members) / total
            passes.append(Pass(send_to_device(layout.collate(members), device), share))
    return passes


def cheapest_groups(sizes: Sequence[int], most_tokens: int) -> list[slice]:
    """Cut falling `sizes` into runs, each of which is padded to its first. Of equal costs, even runs win."""
    best: list[tuple[int, int, int]] = [(0, 0, 0)]  # for each end: the cost, the unevenness, and the last run's start
    for end in range(1, len(sizes) + 1):
        runs = ((start, (end - start) * sizes[start]) for start in range(end))
        fitting = ((start, tokens) for start, tokens in runs if tokens <= most_tokens or start == end - 1)
        best.append(min((best[at][0] + PASS_COST + tokens, best[at][1] + tokens**2, at) for at, tokens in fitting))
    groups, end = [], len(sizes)
    while end:
        groups.append(slice(start := best[end][2], end))
        end = start
    return groups[::-1]


@dataclass(frozen=True)
class Sequences:
    """Rows of TRL's collator for SFT. Up to `packed_length`, short ones share a row, each with its own positions."""

    collator: DataCollatorForLanguageModeling
    packed_length: int  # 0 for a model that would let them see each other
    width: int  # the model's
    sequences = 1

    @property
    def multiple(self) -> int:
        return self.collator.pad_to_multiple_of or 1

    def pools(self, batches: Sequence[Batch]) -> list[list[Row]]:
        alone = sorted((part for batch in batches for part in _sequences(batch)), key=lambda part: -_length(part))
        least = math.ceil(sum(map(_length, alone)) / self.packed_length) if self.packed_length else len(alone)
        packings = (_spread(alone, count) for count in range(least, min(len(alone), least + PACKINGS_TRIED)))
        allowed = [rows for rows in packings if max(row.length for row in rows) <= self.packed_length]
        return [min([_spread(alone, len(alone)), *allowed], key=self._cost)]

    def collate(self, rows: Sequence[Row]) -> Batch:
        examples = [{name: torch.cat([part[name] for part in row.parts]).tolist() for name in _TOKENS} for row in rows]
        if self.collator.padding_free or any(len(row.parts) > 1 for row in rows):
            for example, row in zip(examples, rows, strict=True):
                example["seq_lengths"] = list(map(_length, row.parts))
        return self.collator(examples)

    def _cost(self, rows: list[Row]) -> float:
        length = _padded(max(row.length for row in rows), self.multiple)
        return len(rows) * length * (1 + length / (TOKENS_PER_WIDTH * self.width))


_TOKENS = ("input_ids", "labels")


def _sequences(batch: Batch) -> list[dict[str, Tensor]]:
    """Without the padding. A sequence with nothing to learn from is kept only if the batch has no other."""
    if "attention_mask" in batch:
        attended = batch["attention_mask"].bool()
        tokens, lengths = {name: batch[name][attended] for name in _TOKENS}, attended.sum(1)
    else:
        tokens = {name: batch[name].flatten() for name in _TOKENS}
        starts = (batch["position_ids"].flatten() == 0).nonzero().flatten()
        lengths = starts.diff(append=torch.tensor([len(tokens["labels"])]))
    pieces = zip(*(tokens[name].split(lengths.tolist()) for name in _TOKENS), strict=True)
    found = [dict(zip(_TOKENS, piece, strict=True)) for piece in pieces]
    return [part for part in found if (part["labels"][1:] != IGNORED).any()] or found[:1]


def _spread(falling: Sequence[dict[str, Tensor]], count: int) -> list[Row]:
    """Each sequence goes into the row that is shortest so far."""
    rows = [Row(0, (), 0)] * count
    for part in falling:
        place = min(range(count), key=lambda place: rows[place].length)
        length = rows[place].length + _length(part)
        rows[place] = Row(length, (*rows[place].parts, part), length)
    return rows


@dataclass(frozen=True)
class Pairs:
    """Rows of TRL's collator for DPO, whose batch holds the chosen sequences and then the rejected ones."""

    collator: DataCollatorForPreference
    sequences = 2

    @property
    def multiple(self) -> int:
        return self.collator.pad_to_multiple_of or 1

    def pools(self, batches: Sequence[Batch]) -> list[list[Row]]:
        """The loss is a mean over each micro-batch, so a short one's pairs weigh more, and stay among themselves."""
        pools: dict[int, list[Row]] = defaultdict(list)
        for batch in batches:
            lengths = batch["attention_mask"].sum(1).tolist()
            sides = [{name: batch[name][at, :length] for name in _SIDE} for at, length in enumerate(lengths)]
            count = len(sides) // 2
            pairs = zip(sides[:count], sides[count:], strict=True)
            pools[count] += [Row(max(map(_length, pair)), pair, 1 / count) for pair in pairs]
        return list(pools.values())

    def collate(self, rows: Sequence[Row]) -> Batch:
        sides = [row.parts[side] for side in range(2) for row in rows]
        fill = {name: self.collator.pad_token_id * (name == "input_ids") for name in _SIDE}
        return {name: pad([side[name] for side in sides], fill[name], "right", self.multiple) for name in _SIDE}


_SIDE = ("input_ids", "attention_mask", "completion_mask")


def _without_loss(row: Row) -> Row:
    """For a process that has run out of rows, and must still make the pass with the others."""
    parts = tuple({**part, "labels": torch.full_like(part["input_ids"], IGNORED)} for part in row.parts)
    return replace(row, parts=parts, weight=0)


def _length(part: dict[str, Tensor]) -> int:
    return len(part["input_ids"])


def _padded(length: int, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple
