"""The largest and the average batch that tokenized data gives a trainer."""

import math
from collections.abc import Collection, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from datasets import Dataset

from chunk_trl.planner.job import Batch
from chunk_trl.planner.objective import ObjectiveShape

_USUAL_LENGTH = 1024  # of a stream's rows, when no max_length bounds them
_ROWS_SAMPLED = 256
_CUDNN_MULTIPLE = 128


@dataclass(frozen=True)
class Lengths:
    count: int | None
    tokens: np.ndarray  # in the longest sequence of every row, or of a sample
    targets: np.ndarray | None = None  # likewise, in the labels
    scored: float | None = None  # tokens of a sequence that the loss is taken on, on average
    joined: np.ndarray | None = None  # in a pair that has its prompt once


def read_lengths(args: Any, objective: ObjectiveShape, data: Any) -> Lengths:
    limit = getattr(args, "max_length", None)
    count = len(data) if isinstance(data, Sized) else None
    found = [[_column(data, name) for name in names] for names in objective.columns]
    if any(part is None for parts in found for part in parts):
        return Lengths(count, np.array([limit or _USUAL_LENGTH]))
    sequences = np.array(found)  # sequence, column, row
    tokens = sequences.sum(1).max(0)
    if sequences.shape[1] > 1:  # a prompt and its answers
        joined = (sequences[0, 0] + sequences[:, 1].sum(0)).clip(0, limit and len(sequences) * limit)
        return Lengths(count, tokens.clip(0, limit), None, float(sequences[:, 1].mean()), joined)
    share = _scored_share(data)
    if limit and count and getattr(args, "packing", False):
        count, tokens = math.ceil(count * tokens.mean() / limit), np.array([min(limit, tokens.sum())])
        return Lengths(count, tokens, scored=share * tokens.mean())
    return Lengths(count, tokens := tokens.clip(0, limit), _column(data, "labels"), share * tokens.mean())


def largest_batch(args: Any, lengths: Lengths, rows: int, attention: str | None) -> Batch:
    packs_whole_rows = getattr(args, "packing", False) and args.packing_strategy.startswith("bfd")
    flattened = bool(getattr(args, "padding_free", False) or packs_whole_rows)
    longest = np.sort(lengths.tokens)[-rows:]
    length = longest.mean() if flattened else longest.max()  # padding makes every row as long as the longest
    length = max(2, int(_padded(args, length, attention)))
    target_length = length if lengths.targets is None else int(lengths.targets.max())
    return Batch(min(rows, lengths.count or rows), length, target_length, flattened)


def usual_batch(args: Any, lengths: Lengths, largest: Batch, attention: str | None, shares_prompts: bool) -> Batch:
    """A pair that shares its prompt is taken as two sequences of half its length."""
    drawn = 1 if largest.flattened or args.train_sampling_strategy == "group_by_length" else largest.rows
    length = _mean_longest(_padded(args, lengths.tokens, attention), drawn)
    if shares_prompts and lengths.joined is not None:
        length = min(length, _mean_longest(_padded(args, lengths.joined, attention), drawn) // 2)
    length = max(2, length)
    target_length = length if lengths.targets is None else _mean_longest(lengths.targets, drawn)
    scored = min(1.0, (lengths.scored or length) / length)
    return replace(largest, length=length, target_length=target_length, scored=scored)


def column_names(data: Any) -> Collection[str]:
    if isinstance(data, Sequence) and data and isinstance(data[0], Mapping):
        return data[0].keys()
    return getattr(data, "column_names", None) or ()


def _padded(args: Any, length: Any, attention: str | None) -> Any:
    multiple = getattr(args, "pad_to_multiple_of", None) or 1
    if multiple == "auto":  # on an H100 or a B200, TRL's configs leave it to the trainer, which comes after the plan
        multiple = _CUDNN_MULTIPLE if attention in (None, "sdpa") else 1
    return np.ceil(length / multiple) * multiple


def _mean_longest(lengths: np.ndarray, drawn: int) -> int:
    """What the longest of so many random rows is, on average."""
    return round(float(np.sort(lengths) @ np.diff(np.linspace(0, 1, len(lengths) + 1) ** drawn)))


def _scored_share(data: Any) -> float:
    with suppress(LookupError, TypeError, ValueError, ZeroDivisionError):
        labels = [np.asarray(data[place]["labels"]) for place in _sample(data, _ROWS_SAMPLED // 4)]
        return sum(int((row != -100).sum()) for row in labels) / sum(map(len, labels))
    return 1.0


def _column(data: Any, name: str) -> np.ndarray | None:
    """The lengths of one column's lists, or None if that cannot be told without reading a stream."""
    with suppress(LookupError, TypeError, ValueError, NotImplementedError):
        if isinstance(data, Dataset) and name in data.column_names:
            batches = data.select_columns(name).with_format("arrow").iter(batch_size=10_000)
            return np.concatenate([pc.list_value_length(batch[name]).to_numpy() for batch in batches])
        if isinstance(data, Sized) and len(data) and not isinstance(data, torch.utils.data.IterableDataset):
            return np.array([len(data[place][name]) for place in _sample(data, _ROWS_SAMPLED)])  # type: ignore[index]
    return None


def _sample(data: Sized, rows: int) -> range:
    return range(0, len(data), max(1, len(data) // rows))
