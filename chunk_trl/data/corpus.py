"""The entry point that the pretraining recipe and `chunk-trl inspect` share: raw text in, blocks of tokens out."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.inspection import CorpusInspection, Tally
from chunk_trl.data.layouts.columns import DOCUMENTS
from chunk_trl.data.layouts.reader import Row, SampleReader
from chunk_trl.data.layouts.samples import Raw
from chunk_trl.data.pipeline import Kept, count_lost
from chunk_trl.data.prepare import PreparedData, shared_settings
from chunk_trl.data.sides import load_sides
from chunk_trl.data.sources.locate import Part
from chunk_trl.data.sources.selection import MOST_ROWS
from chunk_trl.data.store import Stored
from chunk_trl.data.tokenize.blocks import DocumentEncoder, as_rows, pack
from chunk_trl.data.tokenize.documents import Passage, split_documents
from chunk_trl.data.trained_rows import TrainedRows, among, line_digests, untrained_text, whole_lines
from chunk_trl.errors import InputError

STREAM_BLOCKS_INSPECTED = 1000
SHUFFLE_BLOCKS = 1000
FEWEST_BLOCKS = 20
COLUMNS: tuple[str, ...] = ("input_ids",)
_WINDOW = 32  # tokens; a power of two
_HASH_BASE = 0x9E3779B97F4A7C15
_SCANNED_TOKENS = 500_000


def pretrain_settings(config: Any) -> dict[str, Any]:
    """The keywords of `prepare_pretrain` that a `ChunkPretrainConfig` decides."""
    return shared_settings(config) | {
        "document_unit": config.document_unit,
        "dataset_text_field": config.dataset_text_field,
        "shuffle_stream": config.train_sampling_strategy != "sequential",
    }


class _Blocks:
    """Blocks of text, as the `Unit` of `load_sides`."""

    noun, columns, fewest = "block", COLUMNS, FEWEST_BLOCKS

    def __init__(
        self, reader: SampleReader, encoder: DocumentEncoder, max_length: int, document_unit: str, skip_bad_rows: bool
    ) -> None:
        self.reader, self.encoder, self.max_length = reader, encoder, max_length
        self.document_unit, self.skip_bad_rows = document_unit, skip_bad_rows
        self.streamed, self.trained = (STREAM_BLOCKS_INSPECTED, MOST_ROWS), TrainedRows()

    def read(self, parts: list[Part], tally: Tally, most: int | None) -> Iterator[Kept]:
        def recorded() -> Iterator[Passage]:
            for passage in whole_lines(self._passages(parts, tally)):
                self.trained.add(line_digests(passage.text))
                yield passage

        return self._pack(recorded(), tally, most)

    def read_held_out(self, parts: list[Part], tally: Tally, most: int | None, trained: np.ndarray) -> Iterator[Kept]:
        return self._pack(untrained_text(self._passages(parts, tally), trained, tally.count_overlap), tally, most)

    def within_limit(self, stored: Stored, source_of: np.ndarray, tally: Tally) -> np.ndarray:
        return np.ones(len(stored.identities), bool)

    def given_away(self, stored: Stored, aside: np.ndarray, rest: np.ndarray) -> np.ndarray:
        """A second copy of a document is cut into other blocks than the first, so blocks are compared by windows."""
        windows = [_windows(np.array(ids))[::_WINDOW] for ids in stored.select(aside)["input_ids"]]
        wanted, before = np.unique(np.concatenate(windows)), np.empty(0, np.int32)
        found = set()
        for batch in stored.select(rest).with_format("arrow").iter(1 + _SCANNED_TOKENS // self.max_length):
            tokens = np.concatenate([before, batch["input_ids"].combine_chunks().flatten().to_numpy()])
            hashes, before = _windows(tokens), tokens[-_WINDOW:]
            found.update(hashes[among(hashes, wanted)].tolist())
        known = aside.copy()
        known[aside] = [2 * sum(each in found for each in own.tolist()) > len(own) for own in windows]
        return known

    def nothing_left(self, names: str, tally: Tally) -> str:
        return " ".join([f"{names} holds no text.", *tally.warnings()])

    def _pack(self, passages: Iterator[Passage], tally: Tally, most: int | None) -> Iterator[Kept]:
        documents = self.encoder(split_documents(passages, self.document_unit), tally.keep_document)
        for block in islice(as_rows(pack(documents, self.max_length)), most):
            tally.keep_block(block.place, block.encoded.sequences[0]["input_ids"])
            yield block

    def _passages(self, parts: list[Part], tally: Tally) -> Iterator[Passage]:
        for part in parts:
            begun = False
            for row in self.reader.read(part):
                if isinstance(row, Row):
                    assert isinstance(row.sample, Raw)
                    yield Passage(row.sample.answer, row.continues and begun)
                    begun = True
                else:
                    count_lost(row, tally, self.skip_bad_rows)


def prepare_pretrain(
    data_args: DataArguments,
    tokenizer: Any,
    *,
    max_length: int = 1024,
    seed: int = 42,
    mixture: Any = None,
    document_unit: str = "file",
    dataset_text_field: str = "text",
    shuffle_stream: bool = True,
    show: int = 0,
) -> PreparedData:
    """Read raw text and pack it into `input_ids` blocks of `max_length`. `show` blocks are kept as examples.

    Example:
        data = prepare_pretrain(DataArguments(dataset_name="books/"), tokenizer, **pretrain_settings(config))
    """
    if data_args.dataset_format not in ("auto", "text"):
        raise InputError(f"--dataset_format {data_args.dataset_format}: pretraining reads raw text. Use chunk-trl sft.")
    if data_args.chat_template_kwargs:
        raise InputError("--chat_template_kwargs: pretraining uses no chat template. Remove it, or use chunk-trl sft.")
    reader = SampleReader(data_args, DOCUMENTS, text_column=dataset_text_field)
    unit = _Blocks(reader, DocumentEncoder(tokenizer), max_length, document_unit, data_args.skip_bad_rows)
    sides = load_sides(data_args, mixture, reader, unit, seed, Tally(show=show))
    train, stops = sides.train, {unit.encoder.eos: unit.encoder.eos_id}
    if shuffle_stream and sides.counts["train_rows"] is None:
        train = train.shuffle(seed, buffer_size=SHUFFLE_BLOCKS)
    inspection = CorpusInspection(max_length=max_length, stop_tokens=stops, document_unit=document_unit, **sides.counts)
    return PreparedData(train, sides.held_out, list(stops.values()), inspection, unit.trained)


def _windows(tokens: np.ndarray) -> np.ndarray:
    """A hash of each run of `_WINDOW` tokens, built from those of runs half as long."""
    hashes, width = tokens.astype(np.uint64), 1
    while width < _WINDOW:
        hashes = hashes[:-width] * np.uint64(pow(_HASH_BASE, width, 2**64)) + hashes[width:]
        width *= 2
    return hashes
