"""The entry point that the pretraining recipe and `chunk-trl inspect` share: raw text in, blocks of tokens out."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset
from tqdm import tqdm

from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.inspection import CorpusInspection, Tally, counted
from chunk_trl.data.layouts.reader import Row, SampleReader
from chunk_trl.data.layouts.samples import Raw
from chunk_trl.data.pipeline import Kept, count_lost
from chunk_trl.data.prepare import PreparedData
from chunk_trl.data.sources.holdout import MOST_ROWS, SHARE, check_size, choose_held_out
from chunk_trl.data.sources.locate import Part, listed
from chunk_trl.data.sources.selection import find_sources
from chunk_trl.data.store import Stored, features, store
from chunk_trl.data.tokenize.blocks import DocumentEncoder, as_rows, pack
from chunk_trl.data.tokenize.documents import Passage, split_documents
from chunk_trl.errors import InputError

STREAM_BLOCKS_INSPECTED = 1000
SHUFFLE_BLOCKS = 1000
FEWEST_BLOCKS = 20
COLUMNS = ("input_ids",)


def pretrain_settings(config: Any) -> dict[str, Any]:
    """The keywords of `prepare_pretrain` that a `ChunkPretrainConfig` decides."""
    return {
        "max_length": config.max_length,
        "seed": config.seed if config.data_seed is None else config.data_seed,
        "document_unit": config.document_unit,
        "dataset_text_field": config.dataset_text_field,
        "shuffle_stream": config.train_sampling_strategy != "sequential",
    }


@dataclass(frozen=True)
class _Packer:
    reader: SampleReader
    encoder: DocumentEncoder
    max_length: int
    unit: str
    skip_bad_rows: bool

    def blocks(self, parts: list[Part], tally: Tally) -> Iterator[Kept]:
        passages = split_documents(self._passages(parts, tally), self.unit)
        for block in as_rows(pack(self.encoder(passages, tally.keep_document), self.max_length)):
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
    size = mixture.test_split_size if mixture else None
    check_size(size, data_args.eval_dataset_name)
    reader = SampleReader(replace(data_args, dataset_format="text"), task="pretrain", text_column=dataset_text_field)
    packer = _Packer(reader, DocumentEncoder(tokenizer), max_length, document_unit, data_args.skip_bad_rows)
    sources = find_sources(data_args, mixture, reader.reading)
    limit = STREAM_BLOCKS_INSPECTED if sources.streaming else None

    def load(parts: list[Part], tally: Tally, most: int | None) -> Stored:
        blocks = islice(packer.blocks(parts, tally), most)
        stored = store(tqdm(blocks, desc="Packing", unit=" blocks", delay=3, leave=False, disable=None), COLUMNS)
        if not tally.tokens:
            raise InputError(" ".join([f"{listed([part.name for part in parts])} holds no text.", *tally.warnings()]))
        return stored

    tally, held_tally, notes, overlap = Tally(show=show), Tally(), [], 0
    stored = load(sources.train, tally, limit)
    aside = np.zeros(tally.sequences, bool)
    held_out: Dataset | None = None
    if sources.held_out:
        held = load(sources.held_out, held_tally, MOST_ROWS if sources.streaming else None)
        held_out, overlap = held.dataset, int(np.isin(held.identities, stored.identities).sum())
        notes.append(f"Held-out data: {listed([part.name for part in sources.held_out])}.")
    elif (aside := choose_held_out(stored.identities, size, seed, FEWEST_BLOCKS)).any():
        held_out = stored.select(aside)
        notes.append(
            f"No held-out text was given, so {counted(int(aside.sum()), 'block')} chosen with seed {seed} are set "
            "aside. Give your own with --eval_dataset_name, or train on every block with --test_split_size 0."
        )
    elif size is None:
        notes.append(
            f"With under {FEWEST_BLOCKS} different blocks none is held out, so there is no perplexity. "
            f"Give held-out text with --eval_dataset_name, or a share with --test_split_size {2 * SHARE:g}."
        )

    train: Dataset | IterableDataset = stored.select(~aside) if aside.any() else stored.dataset
    if sources.streaming:
        stream = _Stream(packer, sources.train, frozenset(stored.identities[aside].tolist()))
        train = IterableDataset.from_generator(_streamed, features(COLUMNS), {"stream": stream})
        train = train.shuffle(seed, buffer_size=SHUFFLE_BLOCKS) if shuffle_stream else train
        notes.append(f"The text is streamed: these counts cover about its first {limit:,} blocks at most.")

    warnings = tally.warnings() + held_tally.warnings("Held-out data: ")
    if overlap:
        warnings.append(
            f"{overlap:,} of the {counted(held_tally.sequences, 'block')} held out are also in the training text. With "
            "this overlap the perplexity will look better than it is; remove that text from one side."
        )
    inspection = CorpusInspection(
        task="pretrain",
        format="text",
        max_length=max_length,
        tally=tally,
        train_rows=None if sources.streaming else tally.sequences - int(aside.sum()),
        eval_rows=held_tally.sequences + int(aside.sum()),
        overlap=overlap,
        stop_tokens={packer.encoder.eos: packer.encoder.eos_id},
        notes=list(dict.fromkeys([*reader.notes(), *notes])),
        warnings=[*warnings, *reader.warnings()],
        document_unit=document_unit,
    )
    return PreparedData(train, held_out, [packer.encoder.eos_id], inspection)


@dataclass(frozen=True)
class _Stream:
    packer: _Packer
    parts: list[Part]
    set_aside: frozenset[int]


def _streamed(stream: _Stream) -> Iterator[dict[str, list[int]]]:
    tally, told, due = Tally(), 0, 2 * STREAM_BLOCKS_INSPECTED

    def tell() -> int:
        if tally.dropped.total() > told and tally.sequences > STREAM_BLOCKS_INSPECTED:
            for warning in tally.warnings(f"Warning: in the stream's first {counted(tally.sequences, 'block')}, "):
                print(warning, file=sys.stderr)
        return tally.dropped.total()

    for block in stream.packer.blocks(stream.parts, tally):
        if block.identity not in stream.set_aside:
            yield from block.encoded.sequences
        if tally.sequences == due:
            told, due = tell(), 2 * due
    tell()
