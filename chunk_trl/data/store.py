"""Tokenized rows on disk. Each run writes its own file and deletes it on exit, so there is no cache to go stale."""

import atexit
import os
import shutil
import tempfile
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features, List, Value

from chunk_trl.data.pipeline import Kept
from chunk_trl.errors import RunError

_TOKENS_PER_BATCH = 200_000


@dataclass(frozen=True)
class Stored:
    """A memory-mapped data set, with the identity of each row read and the number of sequences that it became."""

    dataset: Dataset
    identities: np.ndarray
    sequences_per_row: np.ndarray

    def select(self, rows: np.ndarray) -> Dataset:
        return self.dataset.select(np.flatnonzero(np.repeat(rows, self.sequences_per_row)))


def features(columns: tuple[str, ...]) -> Features:
    return Features({column: List(Value("int32")) for column in columns})


def store(rows: Iterable[Kept], columns: tuple[str, ...]) -> Stored:
    # TRL's own passes (truncation, packing) cache their results beside this file, and so go with it.
    folder = tempfile.mkdtemp(prefix="chunk-trl-data-")
    atexit.register(_remove, folder, os.getpid())
    path, schema = os.path.join(folder, "rows.arrow"), features(columns).arrow_schema
    identities, counts = array("Q"), array("I")
    batch: list[dict[str, list[int]]] = []
    tokens = 0
    with pa.OSFile(path, "wb") as file, pa.ipc.new_stream(file, schema) as writer:

        def flush() -> None:
            try:
                writer.write_batch(pa.RecordBatch.from_pylist(batch, schema))
            except OSError as error:
                raise RunError(
                    f"Cannot write the tokens to {folder} ({error}). Set TMPDIR to a roomier disk."
                ) from error
            batch.clear()

        for row in rows:
            identities.append(row.identity)
            counts.append(len(row.encoded.sequences))
            batch += row.encoded.sequences
            tokens += row.encoded.tokens
            if tokens >= _TOKENS_PER_BATCH:
                flush()
                tokens = 0
        if batch:
            flush()
    return Stored(Dataset.from_file(path), np.frombuffer(identities, np.uint64), np.frombuffer(counts, np.uint32))


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked worker inherits the exit handlers.
        shutil.rmtree(folder, ignore_errors=True)
