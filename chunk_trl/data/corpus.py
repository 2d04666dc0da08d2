"""The entry point that the pretraining recipe and `chunk-trl inspect` share: raw text in, blocks of tokens out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.inspection import CorpusInspection, Tally
from chunk_trl.data.layouts.reader import Row, SampleReader
from chunk_trl.data.layouts.samples import Raw
from chunk_trl.data.pipeline import Kept, count_lost
from chunk_trl.data.prepare import PreparedData, shared_settings
from chunk_trl.data.sides import Unit, load_sides
from chunk_trl.data.sources.holdout import MOST_ROWS
from chunk_trl.data.sources.locate import Part
from chunk_trl.data.tokenize.blocks import DocumentEncoder, as_rows, pack
from chunk_trl.data.tokenize.documents import Passage, split_documents
from chunk_trl.errors import InputError

STREAM_BLOCKS_INSPECTED = 1000
SHUFFLE_BLOCKS = 1000
FEWEST_BLOCKS = 20
COLUMNS = ("input_ids",)


def pretrain_settings(config: Any) -> dict[str, Any]:
    """The keywords of `prepare_pretrain` that a `ChunkPretrainConfig` decides."""
    return shared_settings(config) | {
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

    def blocks(self, parts: list[Part], tally: Tally, limit: int | None) -> Iterator[Kept]:
        passages = split_documents(self._passages(parts, tally), self.unit)
        for block in islice(as_rows(pack(self.encoder(passages, tally.keep_document), self.max_length)), limit):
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
    reader = SampleReader(replace(data_args, dataset_format="text"), task="pretrain", text_column=dataset_text_field)
    packer = _Packer(reader, DocumentEncoder(tokenizer), max_length, document_unit, data_args.skip_bad_rows)
    unit = Unit("block", COLUMNS, packer.blocks, _nothing_left, FEWEST_BLOCKS, (STREAM_BLOCKS_INSPECTED, MOST_ROWS))
    sides = load_sides(data_args, mixture, reader, unit, seed, Tally(show=show))
    train, stops = sides.train, {packer.encoder.eos: packer.encoder.eos_id}
    if shuffle_stream and sides.counts["train_rows"] is None:
        train = train.shuffle(seed, buffer_size=SHUFFLE_BLOCKS)
    inspection = CorpusInspection(max_length=max_length, stop_tokens=stops, document_unit=document_unit, **sides.counts)
    return PreparedData(train, sides.held_out, list(stops.values()), inspection)


def _nothing_left(names: str, tally: Tally) -> str:
    return " ".join([f"{names} holds no text.", *tally.warnings()])
