"""What SFT, DPO and pretraining do alike: store or stream the training side, and find or set aside the held-out one."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset
from tqdm import tqdm

from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.inspection import Tally, counted
from chunk_trl.data.layouts.reader import SampleReader
from chunk_trl.data.pipeline import Kept
from chunk_trl.data.sources.holdout import check_size, choose_held_out
from chunk_trl.data.sources.locate import Part, listed, unread_note
from chunk_trl.data.sources.selection import find_sources
from chunk_trl.data.store import Stored, features, store
from chunk_trl.errors import InputError


@dataclass(frozen=True)
class Unit:
    """What is stored, counted and held out: a row, or a block of text."""

    noun: str
    columns: tuple[str, ...]
    read: Callable[[list[Part], Tally, int | None], Iterator[Kept]]  # the first so many, or all
    nothing_left: Callable[[str, Tally], str]
    fewest: int  # for any to be set aside unasked
    streamed: tuple[int, int]  # how many of a stream are inspected, and how many of a held-out stream are read


@dataclass(frozen=True)
class Sides:
    """`counts` are the keywords that every `Inspection` takes."""

    train: Dataset | IterableDataset
    held_out: Dataset | None
    held_tally: Tally
    counts: dict[str, Any]


def load_sides(args: DataArguments, mixture: Any, reader: SampleReader, unit: Unit, seed: int, tally: Tally) -> Sides:
    size, noun = mixture.test_split_size if mixture else None, unit.noun
    check_size(size, args.eval_dataset_name)
    sources = find_sources(args, mixture, reader.reading)
    reader.streams = sources.streaming

    def load(parts: list[Part], tally: Tally, most: int) -> Stored:
        kept = unit.read(parts, tally, most if sources.streaming else None)
        stored = store(tqdm(kept, desc="Reading", unit=f" {noun}s", delay=3, leave=False, disable=None), unit.columns)
        if not len(stored.identities):
            raise InputError(unit.nothing_left(listed([part.name for part in parts]), tally))
        return stored

    stored = load(sources.train, tally, unit.streamed[0])
    layout, held_tally, notes, overlap = " + ".join(reader.formats), Tally(), [], 0
    aside, held_out, held_count = np.zeros(len(stored.identities), bool), None, 0
    if sources.held_out:
        held = load(sources.held_out, held_tally, unit.streamed[1])
        held_out, held_count = held.dataset, len(held.identities)
        overlap = int(np.isin(held.identities, stored.identities).sum())
        notes.append(f"Held-out data: {listed([part.name for part in sources.held_out])}.")
    elif (aside := choose_held_out(stored.identities, size, seed, unit.fewest)).any():
        held_out, held_count = stored.select(aside), int(aside.sum())
        notes.append(
            f"No held-out data was given, so {counted(held_count, noun)} chosen with seed {seed} are set aside. "
            f"Give your own with --eval_dataset_name, or train on every {noun} with --test_split_size 0."
        )
    elif size is None:
        notes.append(
            f"With under {unit.fewest} different {noun}s none is held out, so overfitting cannot be seen. "
            "Give held-out data with --eval_dataset_name, or a share with --test_split_size 0.1."
        )

    train = stored.select(~aside) if aside.any() else stored.dataset
    if sources.streaming:
        stream = partial(_stream, unit, sources.train, frozenset(stored.identities[aside].tolist()))
        train = IterableDataset.from_generator(stream, features(unit.columns))
        notes.append(f"The data is streamed: these counts cover its first {counted(unit.streamed[0], noun)} at most.")

    warnings = tally.warnings() + held_tally.warnings("Held-out data: ")
    if overlap:
        warnings.append(
            f"{overlap:,} of the {counted(held_count, noun)} held out are also in the training data. With this overlap "
            "the held-out loss will look better than it is; remove them from one side."
        )
    unread = unread_note(reader.reading, sources.train + sources.held_out)
    counts = {
        "task": reader.task,
        "format": layout,
        "tally": tally,
        "train_rows": None if sources.streaming else int((~aside).sum()),
        "eval_rows": held_count,
        "overlap": overlap,
        "notes": list(dict.fromkeys(reader.notes() + unread + notes)),
        "warnings": warnings + reader.warnings(),
    }
    return Sides(train, held_out, held_tally, counts)


def _stream(unit: Unit, parts: list[Part], set_aside: frozenset[int]) -> Iterator[dict[str, list[int]]]:
    tally, told, inspected = Tally(), [""], unit.streamed[0]

    def seen() -> int:
        return tally.sequences if unit.noun == "block" else tally.read

    def report() -> int:
        if tally.warnings() != told and seen() > inspected:
            told[:] = tally.warnings()
            for warning in told:
                print(f"Warning: in the stream's first {counted(seen(), unit.noun)}, {warning}", file=sys.stderr)
        return 2 * seen()

    due = 2 * inspected
    for kept in unit.read(parts, tally, None):
        if kept.identity not in set_aside:
            yield from kept.encoded.sequences
        # A run usually ends before its stream does, so what is dropped cannot wait for the end to be told.
        due = report() if seen() >= due else due
    report()
