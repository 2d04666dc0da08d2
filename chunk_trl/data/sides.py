"""What SFT, DPO and pretraining do alike: store or stream the training side, and find or set aside the held-out one."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from typing import Any, Protocol

import numpy as np
from datasets import Dataset, IterableDataset
from tqdm import tqdm

from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.inspection import SourceCount, Tally, counted
from chunk_trl.data.layouts.reader import SampleReader
from chunk_trl.data.pipeline import Kept
from chunk_trl.data.sources.locate import Part, listed, unread_note
from chunk_trl.data.sources.selection import (
    MOST_REPEATS,
    Source,
    check_size,
    choose_held_out,
    find_sources,
    times_trained,
)
from chunk_trl.data.store import Stored, features, store
from chunk_trl.data.trained_rows import TrainedRows
from chunk_trl.errors import InputError

NOT_SAMPLED = "beyond its source's fraction"


class Unit(Protocol):
    """What is stored, counted and held out: a row, or a block of text."""

    noun: str
    columns: tuple[str, ...]
    fewest: int  # for any to be set aside unasked
    streamed: tuple[int, int]  # how many of a stream are inspected, and how many of a held-out stream are read
    trained: TrainedRows

    def read(self, parts: list[Part], tally: Tally, most: int | None) -> Iterator[Kept]:
        """The first `most`, or all."""

    def read_held_out(self, parts: list[Part], tally: Tally, most: int | None, trained: np.ndarray) -> Iterator[Kept]:
        """Likewise, without what has its digests in `trained`. That is counted in `tally.overlap`."""

    def within_limit(self, stored: Stored, source_of: np.ndarray, tally: Tally) -> np.ndarray:
        """A mask of those that are not too long to train on. The others are dropped from the tally."""

    def given_away(self, stored: Stored, aside: np.ndarray, rest: np.ndarray) -> np.ndarray:
        """A mask of those in `aside` that a model would know from `rest`."""

    def nothing_left(self, names: str, tally: Tally) -> str: ...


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
    train_parts = [part for source in sources.train for part in source.parts]

    most = max(1, unit.streamed[0] // len(sources.train)) if sources.streaming else None
    counts = [SourceCount(source.name) for source in sources.train]
    stored = _store(_read_sources(unit, sources.train, counts, tally, most), unit)
    if not len(stored.identities):
        raise InputError(unit.nothing_left(_names(train_parts), tally))
    source_of = np.repeat(np.arange(len(counts)), [count.stored for count in counts])
    usable = unit.within_limit(stored, source_of, tally)
    layout, held_tally, notes, warnings = " + ".join(reader.formats), Tally(), [], []

    aside, held_out, held_count = np.zeros(len(usable), bool), None, 0
    if sources.held_out:
        most = unit.streamed[1] if sources.streaming else None
        trained = np.union1d(stored.digests_of(usable), unit.trained.digests())
        held = _store(unit.read_held_out(sources.held_out, held_tally, most, trained), unit)
        if held_count := len(held.identities):
            held_out = held.dataset
            notes.append(f"Held-out data: {_names(sources.held_out)}.")
        elif not held_tally.overlap:
            raise InputError(unit.nothing_left(_names(sources.held_out), held_tally))
        if held_tally.overlap:
            what = counted(held_tally.overlap, "line" if noun == "block" else noun)
            left = "" if held_count else " That leaves none of it."
            warnings.append(f"Held-out data: {what} also in the training data, and so not scored.{left}")
    if held_out is None:
        held, aside = stored, _set_aside(unit, stored, usable, size, seed)
        if held_count := int(aside.sum()):
            held_out = stored.select(aside)
            notes.append(
                f"There is no held-out data, so {counted(held_count, noun)} chosen with seed {seed} are set aside. "
                f"Give your own with --eval_dataset_name, or train on every {noun} with --test_split_size 0."
            )
        elif size != 0:
            few = size is None and len(np.unique(stored.identities[usable])) < unit.fewest
            why = (
                f"With under {unit.fewest} different {noun}s" if few else f"As each {noun} tried occurs in others too,"
            )
            notes.append(
                f"{why} none is held out, so overfitting cannot be seen. "
                "Give held-out data with --eval_dataset_name, or a share with --test_split_size 0.1."
            )

    reader.require_mapped_columns()

    times = (usable & ~aside).astype(np.int64)
    if sources.train[0].fraction is not None:
        times = _mix(unit, sources.train, source_of, usable & ~aside, seed)
    unsampled = usable & ~aside & (times == 0)
    for at, count in enumerate(counts):
        own = source_of == at
        count.held_out, count.not_sampled = int(aside[own].sum()), int(unsampled[own].sum())
        count.train_rows = None if sources.streaming else int(times[own].sum())
        count.left_out += int((~usable[own]).sum()) + (count.not_sampled if noun == "row" else 0)
    if unsampled.any():
        if noun == "row":
            tally.take_back(NOT_SAMPLED, stored.sizes[unsampled])
        warnings.append(
            f"The mixture repeats a source at most {MOST_REPEATS} times, so {counted(int(unsampled.sum()), noun)} of "
            f"the larger ones, chosen with seed {seed}, are not trained on. Bring the fractions nearer to the sizes."
        )
    unit.trained.add(stored.digests_of(times > 0))

    if sources.streaming:
        scored = held.contents()[aside] if held is stored else held.contents()
        stream = partial(_stream, unit, sources.train, frozenset(scored.tolist()))
        train = IterableDataset.from_generator(stream, features(unit.columns))
        notes.append(f"The data is streamed: these counts cover its first {counted(unit.streamed[0], noun)} at most.")
    else:
        train = stored.select(times)

    unread = unread_note(reader.reading, train_parts + sources.held_out)
    return Sides(
        train,
        held_out,
        held_tally,
        {
            "task": reader.kind.name,
            "format": layout,
            "tally": tally,
            "sources": counts,
            "train_rows": None if sources.streaming else int(times.sum()),
            "eval_rows": held_count,
            "overlap": held_tally.overlap,
            "notes": list(dict.fromkeys(reader.notes() + unread + notes)),
            "warnings": tally.warnings() + held_tally.warnings("Held-out data: ") + warnings + reader.warnings(),
        },
    )


def _names(parts: list[Part]) -> str:
    return listed([part.name for part in parts])


def _store(kept: Iterable[Kept], unit: Unit) -> Stored:
    return store(tqdm(kept, desc="Reading", unit=f" {unit.noun}s", delay=3, leave=False, disable=None), unit.columns)


def _read_sources(
    unit: Unit, sources: list[Source], counts: list[SourceCount], tally: Tally, most: int | None
) -> Iterator[Kept]:
    for source, count in zip(sources, counts, strict=True):
        read, dropped = tally.read, tally.dropped.total()
        for kept in unit.read(source.parts, tally, most):
            count.stored += 1
            yield kept
        count.read, count.left_out = tally.read - read, tally.dropped.total() - dropped


def _set_aside(unit: Unit, stored: Stored, usable: np.ndarray, size: float | None, seed: int) -> np.ndarray:
    """Rows that say the same go together, and one that the training rows would give away stays among them."""
    aside, contents = usable.copy(), stored.contents()
    aside[usable] = choose_held_out(stored.identities[usable], size, seed, unit.fewest)
    aside = usable & np.isin(contents, contents[aside])
    if not aside.any() or not (rest := usable & ~aside).any():
        return np.zeros_like(aside)
    return aside & ~unit.given_away(stored, aside, rest)


def _mix(unit: Unit, sources: list[Source], source_of: np.ndarray, usable: np.ndarray, seed: int) -> np.ndarray:
    for at, source in enumerate(sources):
        if source.fraction and not usable[source_of == at].any():
            raise InputError(
                f"{source.name} has no {unit.noun} left to train on, and so cannot have its `fraction`. Remove it from "
                "`datasets`, or run `chunk-trl inspect` on it alone to see why."
            )
    return times_trained(source_of, usable, [source.fraction or 0 for source in sources], seed)


def _stream(unit: Unit, sources: list[Source], held_out: frozenset[int]) -> Iterator[dict[str, list[int]]]:
    """The sources take turns, or a run that ends before the stream does would see only the first."""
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
    turns = zip_longest(*(unit.read(source.parts, tally, None) for source in sources))
    for kept in filter(None, chain.from_iterable(turns)):
        if kept.content not in held_out:
            unit.trained.add(kept.digests)
            yield from kept.encoded.sequences
        # A run usually ends before its stream does, so what is dropped cannot wait for the end to be told.
        due = report() if seen() >= due else due
    report()
