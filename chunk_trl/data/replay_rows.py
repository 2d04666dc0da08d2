"""Reads `replay_dataset_name`: texts as they are, and of any other layout the first question."""

import random
from itertools import islice
from typing import NamedTuple

from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.layouts.reader import Row
from chunk_trl.data.layouts.samples import Chat, Raw, answers_of
from chunk_trl.data.prompts import PromptReader
from chunk_trl.data.readers.records import Broken
from chunk_trl.data.sources.locate import name_of, open_place
from chunk_trl.errors import InputError

ROWS_READ = 10_000


class Given(NamedTuple):
    text: str
    is_question: bool


def read_replay_rows(data: object, seed: int) -> list[Given]:
    """The first rows of the training split, shuffled."""
    reader, name = PromptReader(DataArguments(), "replay", continued=("text",)), name_of(data)
    found = []
    try:
        splits = open_place(name, reader.reading, wanted=("train",))
        parts = splits.get("train") or next(iter(splits.values()), [])
        for row in islice((row for part in parts for row in reader.read(part)), ROWS_READ):
            if isinstance(row, Broken):
                raise InputError(f"{row.place}: {row.problem}.")
            if isinstance(row, Row) and isinstance(sample := answers_of(row.sample)[0], Chat):
                found += [Given(turn["content"], True) for turn in sample.messages if turn["role"] == "user"][:1]
            elif isinstance(row, Row) and isinstance(sample, Raw):
                found.append(Given(sample.prompt, False))
    except InputError as error:
        raise InputError(f"replay_dataset_name: {error}") from error
    if not (found := [given for given in found if given.text.strip()]):
        raise InputError(f"replay_dataset_name: {name} holds no text and no question. Give other data, or drop it.")
    return random.Random(seed).sample(found, len(found))
