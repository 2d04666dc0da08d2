"""Choose the training and the held-out data: splits, a second source, rows set aside, or a mixture's fractions."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from chunk_trl.data.readers.records import Broken, Reading, Record
from chunk_trl.data.sources.locate import (
    UNSPLIT,
    Part,
    file_part,
    listed,
    matching_files,
    name_of,
    open_place,
    usual_name,
)
from chunk_trl.errors import InputError

if TYPE_CHECKING:
    from chunk_trl.data.arguments import DataArguments

_BUILDERS = ("json", "csv", "parquet", "text")
FEWEST_ROWS = 100
SHARE = 0.05
MOST_ROWS = 200
MOST_REPEATS = 10


@dataclass(frozen=True)
class Source:
    """`--dataset_name`, or one entry of a mixture. Either all of a mixture's entries have a fraction, or none."""

    name: str
    parts: list[Part]
    fraction: float | None = None


@dataclass(frozen=True)
class Sources:
    train: list[Source]
    held_out: list[Part]
    streaming: bool


def find_sources(args: "DataArguments", mixture: Any, reading: Reading) -> Sources:
    streaming = bool(args.dataset_streaming or (mixture and mixture.streaming))
    train_split, test_split = args.dataset_train_split, args.dataset_test_split
    wanted = (train_split.partition("[")[0], test_split.partition("[")[0])
    open_named = partial(open_place, reading=reading, wanted=wanted, streaming=streaming)
    held_out: list[Part] = []
    if mixture and mixture.datasets:
        if args.dataset_name:
            raise InputError("Both --dataset_name and a `datasets` mixture are given; remove one.")
        train = _mix(mixture.datasets, streaming, reading)
    elif args.dataset_name:
        name = name_of(args.dataset_name)
        splits = open_named(name, config=args.dataset_config)
        train = [Source(name, choose_split(splits, name, train_split, "train", "--dataset_train_split"))]
        trained = choose_split(splits, name, wanted[0], "train", "--dataset_train_split")
        others = {split: parts for split, parts in splits.items() if parts is not trained}
        if not args.eval_dataset_name and not (mixture and mixture.test_split_size is not None):
            if test_split != wanted[1]:  # A slice may also be of the training split.
                held_out = choose_split(splits, name, test_split, "train", "--dataset_test_split")
            else:
                held_out = find_split(others, test_split) or find_split(others, "validation") * (test_split == "test")
            if not held_out and test_split != "test":
                raise _no_such_split(others, name, test_split, "--dataset_test_split")
    else:
        raise InputError("No data: give --dataset_name a file, a folder, a glob or a Hub id.")

    if args.eval_dataset_name:
        name = name_of(args.eval_dataset_name)
        splits = open_named(name, config=args.dataset_config if name == args.dataset_name else None)
        held_out = held_out_split(splits, name, test_split)
    return Sources(train, held_out, streaming)


def held_out_split(splits: dict[str, list[Part]], name: str, split: str) -> list[Part]:
    """Of data that is given only to be scored on."""
    usual = split == "test" and (find_split(splits, "test") or find_split(splits, "validation"))
    return usual or choose_split(splits, name, split, "test", "--dataset_test_split")


def find_split(splits: dict[str, list[Part]], split: str) -> list[Part]:
    alike = (parts for name, parts in splits.items() if usual_name(name) == usual_name(split))
    return splits.get(split) or next(alike, [])


def choose_split(splits: dict[str, list[Part]], name: str, split: str, default: str, flag: str) -> list[Part]:
    if sliced := re.fullmatch(r"(\w+)\[(\d*%?):(\d*%?)\]", split):
        whole = choose_split(splits, name, sliced[1], default, flag)
        return [Part(f"{name} ({split})", partial(_read_slice, whole, sliced[2], sliced[3]), cut_from=tuple(whole))]
    if parts := find_split(splits, split):
        return parts
    if split == default and (UNSPLIT in splits or len(splits) == 1):
        return splits.get(UNSPLIT) or next(iter(splits.values()))
    raise _no_such_split(splits, name, split, flag)


def _no_such_split(splits: dict[str, list[Part]], name: str, split: str, flag: str) -> InputError:
    if named := [other for other in splits if other != UNSPLIT]:
        return InputError(f'{name} has no split "{split}". It has {", ".join(named)}: choose one with {flag}.')
    return InputError(f'{name} has no split "{split}", nor any other to choose from; leave out {flag}.')


def _count(parts: list[Part], reading: Reading) -> int:
    return sum(1 for part in parts for _ in part.read(reading))


def _read_slice(parts: list[Part], start: str, stop: str, reading: Reading) -> Iterator[Record | Broken]:
    rows = _count(parts, reading) if "%" in start + stop else 0
    bounds = [round(rows * int(at[:-1] or 0) / 100) if "%" in at else int(at) if at else None for at in (start, stop)]
    return islice((record for part in parts for record in part.read(reading)), *bounds)


def _mix(entries: list[Any], streaming: bool, reading: Reading) -> list[Source]:
    """TRL's mixture, except that each data set keeps its own layout, and local files go through our readers."""
    groups = [_entry_parts(entry, streaming, reading) for entry in entries]
    fractions = [entry.fraction for entry in entries]
    names = [listed([part.name for part in group]) for group in groups]
    if all(fraction is None for fraction in fractions):
        return list(map(Source, names, groups))
    if streaming:
        raise InputError("A `fraction` needs the size of each data set, which a stream lacks; remove one of the two.")
    if not all(isinstance(each, int | float) and 0 <= each < math.inf for each in fractions) or not any(fractions):
        raise InputError(f"`fraction` must be a share for every entry of `datasets` or for none, not {fractions}.")
    return [
        Source(name, group if share else [], share) for name, group, share in zip(names, groups, fractions, strict=True)
    ]


def _entry_parts(entry: Any, streaming: bool, reading: Reading) -> list[Part]:
    name, files = str(entry.path), entry.data_files
    local = name in _BUILDERS or os.path.isdir(name)
    if local:
        name = os.path.join("" if name in _BUILDERS else name, entry.data_dir or "")
    if local and files and "://" not in str(files):
        splits = {
            split: [
                file_part(file)
                for pattern in ([patterns] if isinstance(patterns, str) else patterns)
                for file in matching_files(os.path.join(name, pattern), reading)
            ]
            for split, patterns in (files if isinstance(files, dict) else {UNSPLIT: files}).items()
        }
        reading.found.extend(part.name for parts in splits.values() for part in parts)
    else:
        hub = {"streaming": streaming, "data_files": files, "data_dir": None if local else entry.data_dir}
        wanted = (entry.split.partition("[")[0],)
        splits = open_place(name or entry.path, reading, wanted=wanted, config=entry.name, **hub)
    parts = choose_split(splits, str(entry.path), entry.split, "train", "`split`")
    if entry.columns is None:
        return parts
    return [Part(part.name, partial(_read_columns, part, frozenset(entry.columns)), cut_from=(part,)) for part in parts]


def _read_columns(part: Part, columns: frozenset[str], reading: Reading) -> Iterator[Record | Broken]:
    for record in part.read(reading):
        if isinstance(record, Record):
            record = replace(record, fields={key: value for key, value in record.fields.items() if key in columns})
        yield record


def check_size(size: float | None, eval_dataset_name: str | None) -> None:
    if size and eval_dataset_name:
        raise InputError("Both --eval_dataset_name and --test_split_size name held-out data; remove one.")
    if size is not None and not (0 <= size < 1 or (size >= 1 and float(size).is_integer())):
        raise InputError(f"--test_split_size {size:g}: give a share below 1, a whole number of rows, or 0 for none.")


def choose_held_out(identities: np.ndarray, size: float | None, seed: int, fewest: int = FEWEST_ROWS) -> np.ndarray:
    """A mask over rows. Copies of a row stay together, and neither the order nor the format of a file matters."""
    distinct = np.unique(identities)
    if size is None:
        count = min(round(SHARE * len(distinct)), MOST_ROWS) if len(distinct) >= fewest else 0
    else:
        count = int(size) if size >= 1 else math.ceil(round(size * len(distinct), 9))
        if count >= len(distinct):
            raise InputError(
                f"--test_split_size {size:g} leaves nothing to train on: there are {len(distinct):,} different rows."
            )
    return np.isin(identities, np.random.default_rng(seed).choice(distinct, count, replace=False))


def times_trained(source_of: np.ndarray, usable: np.ndarray, fractions: Sequence[float], seed: int) -> np.ndarray:
    """How often each row occurs in one epoch. Every source with a fraction must have a usable row.

    The mixture is the smallest that holds every usable row. Where that would repeat a source more than `MOST_REPEATS`
    times, it is only as large as that allows, and the larger sources are sampled.
    """
    members = [np.flatnonzero(usable & (source_of == source)) for source in range(len(fractions))]
    sizes = [len(rows) / fraction for rows, fraction in zip(members, fractions, strict=True) if fraction]
    total = min(max(sizes), MOST_REPEATS * min(sizes))
    times, draw = np.zeros(len(usable), np.int64), np.random.default_rng(seed)
    for rows, fraction in zip(members, fractions, strict=True):
        if fraction:
            times[rows], more = divmod(max(1, round(fraction * total)), len(rows))
            times[draw.choice(rows, more, replace=False)] += 1
    return times
