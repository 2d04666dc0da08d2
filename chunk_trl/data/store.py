"""Tokenized rows on disk. Each run writes its own file and deletes it on exit, so there is no cache to go stale."""

import os
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features, List, Value

from chunk_trl.data.pipeline import Kept
from chunk_trl.data.tokenize.images import FILES, IMAGE_FEATURES, pictures_of
from chunk_trl.data.trained_rows import among
from chunk_trl.errors import RunError
from chunk_trl.model_folder.atomic import scratch_folder

JSON_COLUMN = "row_json"
_TOKENS_PER_BATCH = 200_000
_SIZES = np.dtype([(name, np.uint32) for name in ("sequences", "length", "tokens", "supervised_tokens", "digests")])


@dataclass(frozen=True)
class Stored:
    """A memory-mapped data set of sequences, and what is known of the rows that they came from."""

    dataset: Dataset
    identities: np.ndarray
    sizes: np.ndarray  # for each row, the fields of `_SIZES`
    digests: np.ndarray  # of one row after another

    def select(self, times: np.ndarray) -> Dataset:
        """Each row so many times, or those of a mask. A row's repeats come in later passes."""
        if (times == 1).all():
            return self.dataset
        times = np.repeat(times, self.sizes["sequences"])
        return self.dataset.select(np.concatenate([np.flatnonzero(times > done) for done in range(int(times.max()))]))

    def digests_of(self, rows: np.ndarray) -> np.ndarray:
        """Sorted, and each once."""
        return np.unique(self.digests[np.repeat(rows, self.sizes["digests"])])

    def contents(self) -> np.ndarray:
        """Each row's `Kept.content`."""
        return np.add.reduceat(self.digests, self._first_digests())

    def contained_in(self, trained: np.ndarray) -> np.ndarray:
        """A mask of the rows whose digests are all among those sorted ones."""
        return np.logical_and.reduceat(among(self.digests, trained), self._first_digests())

    def _first_digests(self) -> np.ndarray:
        return np.cumsum(self.sizes["digests"], dtype=np.int64) - self.sizes["digests"]


def features(columns: tuple[str, ...]) -> Features:
    others = IMAGE_FEATURES | {"label": Value("bool"), JSON_COLUMN: Value("large_string")}
    return Features({column: others.get(column, List(Value("int32"))) for column in columns})


def store(rows: Iterable[Kept], columns: tuple[str, ...]) -> Stored:
    # TRL's own passes (truncation, packing) cache their results beside this file, and so go with it.
    folder = scratch_folder()
    path, schema = os.path.join(folder, "rows.arrow"), features(columns).arrow_schema
    identities, sizes, digests = array("Q"), array("I"), array("Q")
    batch: list[dict[str, list[Any]]] = []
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
            encoded = row.encoded
            identities.append(row.identity)
            digests.extend(row.digests)
            sizes.extend(
                (len(encoded.sequences), encoded.length, encoded.tokens, encoded.supervised_tokens, len(row.digests))
            )
            for sequence in encoded.sequences if FILES in columns else ():
                sequence[FILES] = [picture.on_disk(folder).file for picture in pictures_of(sequence)]
            batch += encoded.sequences
            tokens += encoded.tokens
            if tokens >= _TOKENS_PER_BATCH:
                flush()
                tokens = 0
        if batch:
            flush()
    return Stored(
        Dataset.from_file(path),
        np.frombuffer(identities, np.uint64),
        np.frombuffer(sizes, _SIZES),
        np.frombuffer(digests, np.uint64),
    )
