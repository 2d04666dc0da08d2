"""Turn a name (a file, a folder, a glob, a Hub id, or that of data in memory) into splits of readable parts."""

import difflib
import glob
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import xxhash
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from chunk_trl.data.readers.columnar import read_dataset
from chunk_trl.data.readers.files import CORPUS_KINDS, KINDS, kind_by_name, read_file
from chunk_trl.data.readers.pictures import FORMATS
from chunk_trl.data.readers.records import Broken, Reading, Record
from chunk_trl.errors import InputError

# The key of data that does not say which split it is.
UNSPLIT = ""
_SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"
)
_CONLL_SPLITS = {".train": "train", ".testa": "validation", ".testb": "test"}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|notice|copying|changelog|requirements)(\..*)?", re.IGNORECASE)
_MACHINERY = re.compile(r"dataset_infos?\.json|[.~].*|__.*", re.IGNORECASE)


@dataclass(frozen=True)
class Part:
    """One file or data set, whose rows share a layout. `read` can be called again and again."""

    name: str
    read: Callable[[Reading], Iterator[Record | Broken]]
    dataset: Any = field(default=None, compare=False)  # the `datasets` object, if the rows come from one
    cut_from: tuple["Part", ...] = ()

    @property
    def origins(self) -> set[str]:
        return {self.name}.union(*(part.origins for part in self.cut_from))


class InMemory(str):
    """The name of a `datasets` object, which it carries as `rows`. It goes wherever a path or a Hub id does."""

    rows: Dataset | DatasetDict | IterableDataset | IterableDatasetDict

    @property
    def is_stream(self) -> bool:
        return isinstance(self.rows, IterableDataset | IterableDatasetDict)


def name_of(data: object) -> str:
    """A path as text, or a name for data in memory. A `Dataset`'s is made from its rows, so a resume knows it again."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data)
    if isinstance(data, IterableDataset | IterableDatasetDict):
        name = InMemory(f"the {type(data).__name__}")
    elif isinstance(data, Dataset | DatasetDict):
        digest = xxhash.xxh3_64()
        for split, rows in data.items() if isinstance(data, DatasetDict) else [(UNSPLIT, data)]:
            for batch in rows.with_format("arrow").iter(256):
                digest.update(ascii([split, batch.to_pydict()]).encode())
        name = InMemory(f"{type(data).__name__} {digest.hexdigest()}")
    else:
        raise InputError(
            f"Data cannot be a {type(data).__name__}. Give a path, a Hub id or a datasets.Dataset, such as "
            "Dataset.from_list(rows) or Dataset.from_pandas(table)."
        )
    name.rows = data
    return name


def file_part(path: Path) -> Part:
    return Part(str(path), partial(read_file, path))


def unread_note(reading: Reading, chosen: list[Part]) -> list[str]:
    read = set().union(*(part.origins for part in chosen))
    unread = [name for name in dict.fromkeys(reading.found) if name not in read]
    return [f"In no split that is used, so not read: {listed(unread)}."] if unread else []


def usual_name(split: str) -> str:
    return _SPLIT_WORDS.get(split.casefold(), split)


def open_place(
    name: str, reading: Reading, *, wanted: tuple[str, ...], config: str | None = None, **hub_options: Any
) -> dict[str, list[Part]]:
    """The splits of `name`. In a folder, a file is in a split if its path has a usual or a `wanted` split name."""
    splits = _open(name, reading, wanted, config, hub_options)
    reading.found.extend(part.name for parts in splits.values() for part in parts)
    return splits


def _open(
    name: str, reading: Reading, wanted: tuple[str, ...], config: str | None, hub_options: dict[str, Any]
) -> dict[str, list[Part]]:
    if isinstance(name, InMemory):
        return _parts(name.rows, name)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        if (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow"))):
            return _parts(_load_saved(path), name)
        if config is None or (path / config).is_dir():
            return _folder_splits(path / (config or ""), wanted, reading)
        # The configurations are in its README. A stream is read from the files, never from a cache.
        return _parts(_load_hub(str(path), config, **hub_options | {"streaming": True}), name)
    if os.path.exists(path):
        if not path.is_file():
            raise InputError(f"{name} is a pipe or a device; write the data to a file first.")
        return {UNSPLIT: [file_part(path)]}
    if re.search(r"[*?\[]", name) and "://" not in name:
        return {UNSPLIT: [file_part(match) for match in matching_files(name, reading)]}
    if kind_by_name(path, CORPUS_KINDS) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise InputError(f"{name} does not exist{_nearest(path)}.")
    return _parts(_load_hub(name, config, **hub_options), name)


def matching_files(pattern: str, reading: Reading | None = None) -> list[Path]:
    pattern = os.path.expanduser(pattern)
    if os.path.isfile(pattern):
        return [Path(pattern)]
    # A folder that exists is meant literally, even with brackets in its name.
    root = next((parent for parent in Path(pattern).parents if os.path.isdir(parent)), Path())
    matches = glob.glob(str(Path(pattern).relative_to(root)), root_dir=root, recursive=True)
    found = [root / match for match in sorted(matches) if not (root / match).is_dir()]
    if not (files := list(filter(_may_be_data, found))):
        raise InputError(f"No file matches {pattern}.")
    if reading:
        _note_left_out(found, files, reading)
    return files


def _may_be_data(file: Path) -> bool:
    """licence.txt is about the data, and licence.jsonl is data about licences."""
    about = _ABOUT_THE_DATA.fullmatch(file.name) and kind_by_name(file) in (None, "text")
    return file.is_file() and not about and not _MACHINERY.fullmatch(file.name)


def _note_left_out(found: list[Path], read: list[Path], reading: Reading) -> None:
    found = [file for file in found if not (reading.images and file.suffix.lower() in FORMATS)]
    # What looks most like data comes first, since a long list is cut.
    if left := sorted(set(found) - set(read), key=lambda file: (kind_by_name(file) in (None, "text"), file)):
        reading.notes.append(f"Not read: {listed([str(file) for file in left], 10)}.")


def _walk(folder: Path) -> Iterator[Path]:
    """Its files, and the folders that are not entered: hidden ones, and links, which may lead in a circle."""
    for path in sorted(folder.iterdir()):
        enters = path.is_dir() and not path.is_symlink() and not _MACHINERY.fullmatch(path.name)
        yield from _walk(path) if enters and os.access(path, os.R_OK) else [path]


def _nearest(path: Path) -> str:
    siblings = os.listdir(path.parent) if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK) else []
    close = difflib.get_close_matches(path.name, siblings, n=1)
    return f" (did you mean {path.parent / close[0]}?)" if close else ""


def _folder_splits(folder: Path, wanted: tuple[str, ...], reading: Reading) -> dict[str, list[Part]]:
    files = list(_walk(folder))
    kinds = (CORPUS_KINDS if reading.corpus else KINDS) | dict.fromkeys(reading.endings, "own")
    found = {file: kind for file in files if _may_be_data(file) and (kind := kind_by_name(file, kinds))}
    readable = [file for file, kind in found.items() if kind == "own"]
    # Beside tables of rows, a text file is somebody's notes.
    readable = readable or [file for file, kind in found.items() if kind != "text" or reading.corpus] or list(found)
    if not readable:
        raise InputError(f"{folder} holds no data file. Endings that are read, also with .gz: {', '.join(kinds)}.")
    named = {file: _split_of(file.relative_to(folder), wanted) for file in readable}
    if reading.corpus and UNSPLIT in named.values():
        named = {file: _split_among_documents(file.relative_to(folder), wanted) for file in readable}
    splits: dict[str, list[Part]] = {}
    for file, split in named.items():
        splits.setdefault(split, []).append(file_part(file))
    _note_left_out(files, readable, reading)
    return splits


def _split_of(path: Path, wanted: tuple[str, ...]) -> str:
    for split in sorted(set(wanted) - _SPLIT_WORDS.keys(), key=len, reverse=True):
        if re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", str(path), re.IGNORECASE):
            return split
    if by_ending := _CONLL_SPLITS.get(Path(path.name.lower().removesuffix(".gz")).suffix):
        return by_ending
    found = {_SPLIT_WORDS[word] for word in re.findall(r"[a-z]+", str(path).lower()) if word in _SPLIT_WORDS}
    # training_data/test.jsonl and training_set_val.jsonl are held out.
    return next((split for split in ("test", "validation", "train") if split in found), UNSPLIT)


def _split_among_documents(path: Path, wanted: tuple[str, ...]) -> str:
    """Among documents with titles, the_night_train.txt and test_plan.md are not splits, as test.txt and val/ are."""
    names = [usual_name(name) for part in path.parts for name in part.split(".")]
    return next((name for name in names if name in (*wanted, "test", "validation")), "train")


def listed(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _load_saved(folder: Path) -> Any:
    try:
        return datasets.load_from_disk(str(folder.resolve()))
    except (OSError, ValueError, KeyError, IndexError) as error:
        raise InputError(f"{folder} is not a whole save_to_disk folder ({error}); save it again.") from error


def _load_hub(name: str, config: str | None, **options: Any) -> Any:
    try:
        return datasets.load_dataset(name, config, **options)
    except Exception as error:  # What it raises depends on the builder, the network library and the file system.
        what = "is a folder that" if os.path.isdir(name) else f"is no file or folder{_nearest(Path(name))}, and it"
        raise InputError(
            f"{name} {what} could not be loaded as a Hub data set: {error.__cause__ or error}\n"
            "Check the name and --dataset_config; for a private or gated data set, run `hf auth login`."
        ) from error


def _parts(loaded: Any, name: str) -> dict[str, list[Part]]:
    splits = loaded if isinstance(loaded, dict) else {UNSPLIT: loaded}
    labels = {split: f"{name} ({split})" if split else name for split in splits}
    return {
        str(key): [Part(labels[key], partial(read_dataset, rows, labels[key]), rows)] for key, rows in splits.items()
    }
