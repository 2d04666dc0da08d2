"""Short digests of what a model was trained on, so that none of it is taken for held-out data.

A conversation has a digest for each answer together with all that comes before it, and plain text has one for each
line. A row counts as trained on if all its digests were. White space, the layout and the tokenizer play no part.
"""

import io
import json
import os
import zipfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from hashlib import blake2b
from pathlib import Path

import numpy as np

from chunk_trl.data.layouts.reader import Row, SampleReader
from chunk_trl.data.layouts.samples import Chat, Sample, Tokens, answers_of
from chunk_trl.data.readers.records import digest
from chunk_trl.data.sources.locate import Part
from chunk_trl.data.tokenize.documents import Passage
from chunk_trl.errors import InputError
from chunk_trl.model_folder.atomic import scratch_folder
from chunk_trl.model_folder.files import TRAINED_ROWS

FORMAT_VERSION = 1
_LONGEST_LINE = 100_000  # characters; a longer one is digested in pieces
_DISTINCTIVE_LINE = 50  # characters; a shorter one, such as a heading, recurs by chance


def row_digests(sample: Sample) -> tuple[int, ...]:
    """The row's digests. Those of a pair are its chosen answer's."""
    sample = answers_of(sample)[0]
    if isinstance(sample, Tokens):
        return (digest(json.dumps(sample.input_ids).encode()),)
    if isinstance(sample, Chat):
        return _answer_digests(sample)
    if sample.prompt:
        return (digest(_words(sample.prompt) + _words(sample.answer)),)
    return line_digests(sample.answer)


def _answer_digests(chat: Chat) -> tuple[int, ...]:
    so_far, answers, digests = blake2b(digest_size=8), set(chat.answers), []
    for at, message in enumerate(chat.messages):
        calls = [json.dumps(call["function"], sort_keys=True) for call in message.get("tool_calls", ())]
        images = [picture.digest for picture in message.get("images", ())]
        so_far.update(_words(" ".join([message["content"], *calls, *images])))
        if at in answers:
            digests.append(int.from_bytes(so_far.digest()))
    return tuple(digests)


def line_digests(text: str) -> tuple[int, ...]:
    """Of each line that is not blank."""
    return tuple(digest(_words(line)) for line in text.splitlines() if line.strip())


def _words(text: str) -> bytes:
    return " ".join([*text.split(), ""]).encode(errors="surrogatepass")


def among(digests: Sequence[int] | np.ndarray, trained: np.ndarray) -> np.ndarray:
    """For each digest, whether it is in `trained`, which must be sorted."""
    digests = np.asarray(digests, np.uint64)
    return np.searchsorted(trained, digests, "right") > np.searchsorted(trained, digests)


def whole_lines(passages: Iterable[Passage]) -> Iterator[Passage]:
    """The same text, in passages that end where a line does."""
    waiting = None
    for passage in passages:
        if waiting and passage.continues and not waiting.text.endswith("\n") and len(waiting.text) < _LONGEST_LINE:
            waiting = Passage(waiting.text + passage.text, waiting.continues)
            continue
        if waiting:
            yield waiting
        waiting = passage
    if waiting:
        yield waiting


def untrained_text(passages: Iterable[Passage], trained: np.ndarray, left_out: Callable[[], None]) -> Iterator[Passage]:
    """The text without what was trained on: whole passages, and long lines in others. Each line calls `left_out`."""
    for passage in whole_lines(passages):
        known = among(line_digests(passage.text), trained)
        all_known, is_known, kept = known.all(), iter(known), []
        for line in passage.text.splitlines(keepends=True):
            if line.strip() and next(is_known) and (all_known or len(line.strip()) >= _DISTINCTIVE_LINE):
                left_out()
            else:
                kept.append(line)
        yield Passage("".join(kept), passage.continues)


class TrainedRows:
    """The digests that a run gathers, in a file, since loader workers read a stream in other processes."""

    def __init__(self) -> None:
        self._path = os.path.join(scratch_folder(), "digests")
        self.add(())

    def add(self, digests: Iterable[int] | np.ndarray) -> None:
        with open(self._path, "ab") as file:
            file.write((digests if isinstance(digests, np.ndarray) else array("Q", digests)).tobytes())

    def add_part(self, reader: SampleReader, part: Part) -> bool:
        """Add the rows of a file or a data set, and say whether it had any."""
        rows = (row for row in reader.read(part) if isinstance(row, Row))
        self.add(digests := array("Q", (each for row in rows for each in row_digests(row.sample))))
        return bool(digests)

    def add_saved(self, folder: Path) -> None:
        """Add those of a saved model or a checkpoint, if it has any."""
        if (saved := read_trained_rows(folder)) is not None:
            self.add(saved)

    def digests(self) -> np.ndarray:
        """Sorted, and each once."""
        return np.unique(np.fromfile(self._path, np.uint64))

    def save(self, folder: Path) -> None:
        np.savez(folder / TRAINED_ROWS, format_version=FORMAT_VERSION, digests=self.digests())


def read_trained_rows(folder: Path) -> np.ndarray | None:
    """The sorted digests that were saved with a model, or None if it has no such record."""
    if not (path := folder / TRAINED_ROWS).is_file():
        return None
    try:
        record = np.load(io.BytesIO(path.read_bytes()))
        version, digests = int(record["format_version"]), record["digests"]
    except (OSError, EOFError, ValueError, LookupError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged; restore it from the run's output, or delete it.") from error
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}, which this release cannot read; upgrade chunk-trl.")
    return np.unique(digests.astype(np.uint64))
