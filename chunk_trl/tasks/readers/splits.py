"""Which files or Hub splits are for training, for scoring and for predicting.

Unlike the other recipes, these score on the validation split first: a published task's test split has no answers.
"""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.readers.records import Reading
from chunk_trl.data.sources.locate import UNSPLIT, Part, name_of, open_place
from chunk_trl.data.sources.selection import choose_split, find_split
from chunk_trl.tasks.task import Task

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
