"""Which files or Hub splits are for training, scoring and predicting, and the examples that their rows give.

Unlike the other recipes, these score on the validation split first: a published task's test split has no answers.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.layouts.members import Renaming, parse_map
from chunk_trl.data.pipeline import refusal
from chunk_trl.data.readers.records import BadRow, Broken, Reading, quoted
from chunk_trl.data.sources.locate import UNSPLIT, Part, listed, name_of, open_place, unread_note
from chunk_trl.data.sources.selection import choose_split, find_split
from chunk_trl.errors import InputError
from chunk_trl.tasks.readers.rows import ID_COLUMNS, Row
from chunk_trl.tasks.task import Example, Task

Splits = dict[str, list[Part]]


@dataclass(frozen=True)
class Sources:
    """`held_out` is by variant. `guessed` says that it is a test split nobody asked for, which may lack answers."""

    train: list[Part]
    held_out: Splits
    predict: list[Part]
    guessed: bool


def find_sources(task: Task, data: DataArguments, reading: Reading, *, trains: bool) -> Sources:
    open_named = partial(_open, task, data, reading)
    name, asked = name_of(data.dataset_name), data.dataset_test_split
    splits = open_named(name)
    train = choose_split(splits, name, data.dataset_train_split, "train", "--dataset_train_split") if trains else []
    others = {split: parts for split, parts in splits.items() if parts is not train}
    tests = _variants(task, others, "test")

    if data.eval_dataset_name:
        name, others = name_of(data.eval_dataset_name), open_named(name_of(data.eval_dataset_name))
    held_out = _variants(task, others, "validation") if asked == "test" else {}
    guessed = not (held_out or data.eval_dataset_name) and asked == "test"
    held_out = held_out or (_variants(task, others, "test") if asked == "test" else {})
    if not held_out and (data.eval_dataset_name or asked != "test" or not trains):
        held_out = {"": choose_split(others, name, asked, "test", "--dataset_test_split")}

    predict = [part for parts in tests.values() for part in parts]
    if name := task.args.predict_dataset_name:
        predict = choose_split(open_named(name_of(name)), name, "test", "test", "--predict_dataset_name FILE")
    return Sources(train, held_out, predict, guessed)


def _variants(task: Task, splits: Splits, split: str) -> Splits:
    """MNLI has validation_matched and validation_mismatched, which its own download calls dev_*."""
    spellings = (split, "dev") if split == "validation" else (split,)
    found = {
        variant: parts
        for variant in task.variants
        for spelling in spellings
        if (parts := splits.get(f"{spelling}_{variant}"))
    }
    return found or ({"": parts} if (parts := find_split(splits, split)) else {})


def _open(task: Task, data: DataArguments, reading: Reading, name: str) -> Splits:
    variants = [f"{split}_{variant}" for split in ("validation", "dev", "test") for variant in task.variants if variant]
    wanted = (data.dataset_train_split.partition("[")[0], data.dataset_test_split.partition("[")[0], *variants)
    folder, config = Path(name).expanduser(), data.dataset_config
    if not folder.is_dir():
        hub = task.published(task.args)
        if hub and (name == hub[0] or name.rpartition("/")[2] == hub[0].partition("/")[2]):
            name, config = name if "/" in name else hub[0], config or hub[1]
        return open_place(name, reading, wanted=wanted, config=config)
    if task.name and not config:
        # GLUE's download has a folder for each task, with names such as SST-2 and CoLA.
        own = (child for child in folder.iterdir() if re.sub(r"\W|_", "", child.name.lower()) == task.name)
        folder = next(filter(Path.is_dir, own), folder)
    splits = open_place(str(folder), reading, wanted=wanted, config=config)
    for parts in splits.values() if task.name and splits.keys() != {UNSPLIT} else ():
        # Beside its own files, a task's download keeps those that they were made from.
        parts[:] = [part for part in parts if Path(part.name).parent.name != "original"] or parts
    return splits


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
