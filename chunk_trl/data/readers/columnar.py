"""Rows of Parquet files and of `datasets` objects."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

from datasets import Dataset

from chunk_trl.data.readers.pictures import IMAGE_COLUMN
from chunk_trl.data.readers.records import MAX_RECORD_CHARS, TOO_DEEP, TOO_LONG, Broken, Reading, Record, fold, too_deep
from chunk_trl.errors import InputError

_DATASET_BATCH, _PARQUET_BATCH, _BATCH_WITH_IMAGES = 64, 256, 8


def read_parquet(stream: IO[bytes], name: str, reading: Reading) -> Iterator[Record | Broken]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        columns = file.schema_arrow.names
        size = _BATCH_WITH_IMAGES if reading.images else _PARQUET_BATCH
        batches = file.iter_batches(size, columns=_wanted(columns, reading), use_threads=False)
        yield from _records((row for batch in batches for row in batch.to_pylist()), columns, name)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"{name} is not a readable Parquet file ({error}); it may have been cut short.") from error


def read_dataset(dataset: Any, name: str, reading: Reading) -> Iterator[Record | Broken]:
    columns = dataset.column_names or []  # A stream may not know its columns.
    if columns:
        dataset = dataset.select_columns(_wanted(columns, reading))
    rows = every_row(dataset, _BATCH_WITH_IMAGES if reading.images else _DATASET_BATCH)
    if reading.images and isinstance(dataset, Dataset) and "Image(" in repr(dataset.features):
        # Undecoded, so that a broken file is a broken row. A stream's files may lie where only `datasets` can reach.
        rows = (row for batch in dataset.with_format("arrow").iter(_BATCH_WITH_IMAGES) for row in batch.to_pylist())
    yield from _records(rows, columns, name)


def every_row(dataset: Any, batch_size: int = _DATASET_BATCH) -> Iterator[dict[str, Any]]:
    """Plain iteration over a stream, inside a DataLoader's worker, would give only that worker's shards."""
    for batch in dataset.with_format(None).iter(batch_size):
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


def _wanted(columns: list[str], reading: Reading) -> list[str]:
    """Unused columns are not decoded: they may hold images, or values that Python cannot represent."""
    names = reading.columns | reading.marks
    if reading.images:
        names |= set(filter(IMAGE_COLUMN.fullmatch, map(fold, columns)))
    return [column for column in columns if reading.every_column or fold(column) in names] or columns[:1]


def _records(rows: Iterable[dict[str, Any]], columns: list[str], name: str) -> Iterator[Record | Broken]:
    blank = dict.fromkeys(columns)
    for number, row in enumerate(rows, 1):
        place = f"{name}, row {number}"
        if too_deep(row):
            yield Broken(place, TOO_DEEP)
        elif _size(row) > MAX_RECORD_CHARS:
            yield Broken(place, TOO_LONG)
        else:
            yield Record(place, blank | without_nulls(row))


def _size(value: Any) -> int:
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # an image, whose limit is in pixels
        return 1
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 1


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, as nulls that nobody wrote."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value
