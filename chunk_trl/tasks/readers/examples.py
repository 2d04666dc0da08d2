"""Read the parts of one split into examples, and say what is wrong with a row that gives none."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.layouts.renaming import Renaming, parse_map
from chunk_trl.data.pipeline import refusal
from chunk_trl.data.readers.records import BadRow, Broken, Reading, quoted
from chunk_trl.data.sources.locate import Part, listed, unread_note
from chunk_trl.errors import InputError
from chunk_trl.tasks.readers.rows import ID_COLUMNS, Row
from chunk_trl.tasks.task import Example, Task


class ExampleReader:
    def __init__(self, task: Task, data: DataArguments) -> None:
        self._task, self._skip = task, data.skip_bad_rows
        renames = parse_map(data.column_map, "--column_map", {*task.roles, "id", "unused"})
        self._columns = Renaming(renames, task.columns.union(task.roles))
        wanted = self._columns.known.union(renames, ID_COLUMNS)
        self.reading = Reading(wanted, data.dataset_encoding, endings=task.folder_endings, renames=renames)
        self.skipped: list[str] = []
        self._chosen: list[Part] = []

    def read(self, parts: list[Part], most: int | None) -> list[Example]:
        self._chosen += parts
        return list(islice((example for part in parts for example in self._examples(part)), most))

    def answered(self, examples: list[Example], parts: list[Part]) -> list[Example]:
        """The examples, which must all have a target."""
        names = listed([part.name for part in parts])
        if not examples:
            first = f" The first of those skipped is {self.skipped[0]}." if self.skipped else ""
            raise InputError(f"{names} holds no row that can be used.{first}")
        role = self._task.roles[-1]
        if all(example.target is None for example in examples):
            raise InputError(
                f"{names}: no row has its {quoted(role)}, so it can only be predicted (--predict_dataset_name). "
                f"If the column has another name, add --column_map YOURS={role}."
            )
        for example in examples:
            if example.target is None:
                self._refuse(example.place, f"the row has no {quoted(role)}")
        return [example for example in examples if example.target is not None]

    def notes(self) -> list[str]:
        return [*dict.fromkeys(self.reading.notes), *self._columns.notes(), *unread_note(self.reading, self._chosen)]

    def require_renames_seen(self) -> None:
        # The ids of a table of words are spent on joining its rows.
        if unseen := {name for name in self._columns.unseen if self._columns.name(name) != "sentence_id"}:
            raise InputError(f"--column_map names {quoted(min(unseen))}, but the data has no such column.")

    def _examples(self, part: Part) -> Iterator[Example]:
        names = {self._columns.name(column): found for column, found in _class_names(part).items()}
        for record in self._task.records(part, self.reading):
            try:
                if isinstance(record, Broken):
                    raise BadRow(record.problem)
                examples = list(self._task.parse(row := Row(record, self._columns, names)))
                self._columns.leave(row.fields, row.used)
                yield from examples
            except BadRow as problem:
                self._refuse(record.place, str(problem))

    def _refuse(self, place: str, problem: str) -> None:
        if not self._skip:
            raise refusal(place, problem)
        self.skipped.append(f"{place}: {problem}")


def _class_names(part: Part) -> dict[str, list[str]]:
    """The names behind a `ClassLabel` column's numbers, which a Parquet file from the Hub carries too."""
    features: Any = getattr(part.dataset, "features", None)
    if features is None and part.name.lower().endswith(".parquet") and Path(part.name).is_file():
        import pyarrow.parquet
        from datasets import Features

        try:
            features = Features.from_arrow_schema(pyarrow.parquet.read_schema(part.name))
        except (pyarrow.ArrowException, OSError, ValueError):
            return {}  # its reader says what is wrong with the file
    inner = {column: getattr(feature, "feature", feature) for column, feature in (features or {}).items()}
    return {column: feature.names for column, feature in inner.items() if hasattr(feature, "names")}
