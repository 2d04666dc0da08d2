"""Short digests of what a run is made of, by content: plain values, rows of data, and weights."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import xxhash
from datasets import Dataset, IterableDataset

from chunk_trl.data.tokenize.images import FILES
from chunk_trl.models.split_weights import local_part

STREAM_ROWS = 64
_SAMPLED_ROWS = 1024
_BATCH_ROWS = 1024


def digest_value(value: Any) -> str:
    digest = xxhash.xxh3_64()
    _add(digest, value)
    return digest.hexdigest()


def digest_weights(weights: Iterable[torch.Tensor]) -> str:
    """Of the values that this process holds."""
    return digest_value([digest_value(local_part(weight)) for weight in weights])


def digest_rows(rows: Any, first: int | None = None) -> str | None:
    """Of every row of a table or a list, the start of a stream, and a sample of what is computed row by row.

    `first` cuts a table or a list short. None for what cannot be read without using it up.
    """
    if FILES in (getattr(rows, "column_names", None) or ()):  # another column has the digests of their content
        rows = rows.remove_columns(FILES)
    if isinstance(rows, Dataset):
        table = rows if first is None else rows.select(range(first))
        batches = table.with_format("arrow").iter(_BATCH_ROWS)
        return digest_value([digest_value(dict(zip(b.column_names, b.columns, strict=True))) for b in batches])
    if isinstance(rows, list | tuple):
        return digest_value(rows[:first])
    if isinstance(rows, Mapping):
        return digest_value({name: digest_rows(part) for name, part in rows.items()})
    with _same_draws():
        if isinstance(rows, IterableDataset):
            return digest_value(list(islice(rows, STREAM_ROWS)))
        if isinstance(rows, Sized) and not isinstance(rows, torch.utils.data.IterableDataset | str):
            sampled = range(0, len(rows), 1 + len(rows) // _SAMPLED_ROWS)
            return digest_value([len(rows), *(digest_value(rows[index]) for index in sampled)])  # type: ignore[index]
    return None


def _add(digest: Any, value: Any) -> None:
    if isinstance(value, pa.ChunkedArray):
        _add(digest, value.combine_chunks())
    elif isinstance(value, pa.ListArray | pa.LargeListArray):  # as numbers, since tokens are most of any data
        _add(digest, [value.value_lengths(), value.flatten()])
    elif isinstance(value, pa.Array):
        whole_numbers = pa.types.is_integer(value.type) and not value.null_count
        _add(digest, value.to_numpy().astype("<i8") if whole_numbers else value.to_pylist())
    elif isinstance(value, torch.Tensor):
        if type(value.data) is torch.Tensor and not value.is_meta:
            _add(digest, value.data.cpu().contiguous().view(-1).view(torch.uint8).numpy())
    elif isinstance(value, np.ndarray):
        _add(digest, value.shape)
        digest.update(repr(value.tolist()).encode() if value.dtype.hasobject else np.ascontiguousarray(value).data)
    elif isinstance(value, Mapping):
        _add(digest, sorted(((str(key), part) for key, part in value.items()), key=lambda entry: entry[0]))
    elif isinstance(value, list | tuple):
        digest.update(b"[")
        for part in value:
            _add(digest, part)
        digest.update(b"]")
    else:
        value = value.item() if isinstance(value, np.generic) else value
        plain = isinstance(value, str | bytes | int | float | None)  # another object's repr may hold its address
        digest.update(f"{value if plain else type(value).__name__!a},".encode())


@contextmanager
def _same_draws() -> Iterator[None]:
    """Rows may be masked or cropped at random as they are read. The run's own random numbers stay where they are."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
