"""The entry points that recipes and `chunk-trl inspect` share: flags and a tokenizer in, token data sets out."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset
from tqdm import tqdm

from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.inspection import Inspection, Tally, rows
from chunk_trl.data.layouts.reader import SampleReader
from chunk_trl.data.pipeline import Kept, Pipeline
from chunk_trl.data.sources.holdout import FEWEST_ROWS, check_size, choose_held_out
from chunk_trl.data.sources.locate import Part, listed
from chunk_trl.data.sources.selection import find_sources
from chunk_trl.data.store import Stored, features, store
from chunk_trl.data.tokenize.encoding import Encoder, SFTEncoder
from chunk_trl.data.tokenize.pairs import PairEncoder
from chunk_trl.errors import InputError

STREAM_ROWS_INSPECTED = 1000


@dataclass(frozen=True)
class PreparedData:
    train: Dataset | IterableDataset
    eval: Dataset | None
    stop_token_ids: list[int]
    inspection: Inspection

    def configure(self, model: Any, config: Any) -> None:
        """Make the model stop where its answers were taught to, and keep TRL from redoing our work."""
        known = model.generation_config.eos_token_id
        known = [] if known is None else [known] if isinstance(known, int) else known
        stops = list(dict.fromkeys([*self.stop_token_ids, *known]))
        model.generation_config.eos_token_id = stops[0] if len(stops) == 1 else stops or None
        for name, off in (("chat_template_path", None), ("assistant_only_loss", False)):
            if hasattr(config, name):
                setattr(config, name, off)


def sft_settings(config: Any) -> dict[str, Any]:
    """The keywords of `prepare_sft` that an `SFTConfig` decides."""
    if config.assistant_only_loss and config.completion_only_loss is False:
        raise InputError("--assistant_only_loss contradicts --completion_only_loss false, which trains on everything.")
    # These strategies carry a long row over into the next block, so nothing has to be cut.
    spills = config.packing and config.packing_strategy != "bfd"
    return dpo_settings(config) | {
        "max_length": None if spills else config.max_length,
        "completion_only_loss": config.completion_only_loss,
        "dataset_text_field": config.dataset_text_field,
        "truncation_mode": config.truncation_mode,
    }


def dpo_settings(config: Any) -> dict[str, Any]:
    """The keywords of `prepare_dpo` that a `DPOConfig` decides."""
    return {
        "max_length": config.max_length,
        "seed": config.seed if config.data_seed is None else config.data_seed,
        "truncation_mode": config.truncation_mode,
        "dataset_num_proc": config.dataset_num_proc,
    }


def prepare_sft(
    data_args: DataArguments,
    tokenizer: Any,
    *,
    max_length: int | None = 1024,
    seed: int = 42,
    mixture: Any = None,
    completion_only_loss: bool | None = None,
    dataset_text_field: str = "text",
    truncation_mode: str = "keep_start",
    dataset_num_proc: int | None = None,
    show: int = 0,
) -> PreparedData:
    """Read, check and tokenize data into `input_ids` and `labels`. A tokenizer that needs a chat template gets one.

    `mixture` is TRL's `DatasetMixtureConfig`; `show` is the number of rows that the inspection keeps as examples.

    Example:
        data = prepare_sft(DataArguments(dataset_name="train.jsonl"), tokenizer, **sft_settings(config))
        print(data.inspection.summary())
    """
    answers_only, keep_end = completion_only_loss is not False, truncation_mode == "keep_end"
    encoder = SFTEncoder(tokenizer, max_length, answers_only=answers_only, keep_end=keep_end)
    reader = SampleReader(data_args, task="sft", text_column=dataset_text_field)
    return _prepare(data_args, mixture, reader, encoder, seed, dataset_num_proc or 1, show)


def prepare_dpo(
    data_args: DataArguments,
    tokenizer: Any,
    *,
    max_length: int | None = 1024,
    seed: int = 42,
    mixture: Any = None,
    truncation_mode: str = "keep_start",
    dataset_num_proc: int | None = None,
    show: int = 0,
) -> PreparedData:
    """As `prepare_sft`, for preference pairs: the columns are `prompt_ids`, `chosen_ids` and `rejected_ids`."""
    if truncation_mode != "keep_start":
        raise InputError(f"--truncation_mode {truncation_mode} would give a pair's answers different prompts.")
    reader = SampleReader(data_args, task="dpo")
    return _prepare(data_args, mixture, reader, PairEncoder(tokenizer, max_length), seed, dataset_num_proc or 1, show)


def _prepare(
    args: DataArguments, mixture: Any, reader: SampleReader, encoder: Encoder, seed: int, processes: int, show: int
) -> PreparedData:
    size = mixture.test_split_size if mixture else None
    check_size(size, args.eval_dataset_name)
    sources = find_sources(args, mixture, reader.reading)
    pipeline = Pipeline(reader, encoder, args.skip_bad_rows)
    limit = STREAM_ROWS_INSPECTED if sources.streaming else None

    def load(parts: list[Part], tally: Tally) -> Stored:
        stored = store(_with_progress(pipeline.run(parts, tally, limit=limit, processes=processes)), encoder.columns)
        if not tally.kept:
            raise InputError(_nothing_left(parts, tally, encoder.max_length))
        return stored

    tally, held_tally, notes, overlap = Tally(show=show), Tally(), [], 0
    stored = load(sources.train, tally)
    layout = " + ".join(reader.formats)
    aside = np.zeros(tally.kept, bool)
    held_out: Dataset | None = None
    if sources.held_out:
        held = load(sources.held_out, held_tally)
        held_out, overlap = held.dataset, int(np.isin(held.identities, stored.identities).sum())
        notes.append(f"Held-out data: {listed([part.name for part in sources.held_out])}.")
    elif (aside := choose_held_out(stored.identities, size, seed)).any():
        held_out = stored.select(aside)
        notes.append(
            f"No held-out data was given, so {rows(int(aside.sum()))} chosen with seed {seed} are set aside. "
            "Give your own with --eval_dataset_name, or train on every row with --test_split_size 0."
        )
    elif size is None:
        notes.append(
            f"With under {FEWEST_ROWS} different rows none is held out, so overfitting cannot be seen. "
            "Give held-out data with --eval_dataset_name."
        )

    train: Dataset | IterableDataset = stored.select(~aside) if aside.any() else stored.dataset
    if sources.streaming:
        stream = {"stream": _Stream(pipeline, sources.train, frozenset(stored.identities[aside].tolist()))}
        train = IterableDataset.from_generator(_sequences, features(encoder.columns), stream)
        notes.append(
            f"The data is streamed: these counts and the held-out data cover the first {limit:,} rows at most."
        )

    warnings = tally.warnings() + held_tally.warnings("Held-out data: ")
    if overlap:
        warnings.append(
            f"{overlap:,} of the {rows(held_tally.kept)} held out are also in the training data. With this overlap "
            "the held-out loss will look better than it is; remove them from one side."
        )
    stop_tokens = {stop: encoder.vocabulary.id_of(stop) for stop, _ in (tally.stops + held_tally.stops).most_common()}
    inspection = Inspection(
        task=reader.task,
        format=layout,
        max_length=encoder.max_length,
        tally=tally,
        train_rows=None if sources.streaming else tally.kept - int(aside.sum()),
        eval_rows=held_tally.kept + int(aside.sum()),
        overlap=overlap,
        stop_tokens=stop_tokens,
        notes=list(dict.fromkeys([*_notes(reader, encoder), *notes])),
        warnings=warnings + _warnings(reader, encoder, tally),
    )
    return PreparedData(train, held_out, list(stop_tokens.values()), inspection)


def _with_progress(kept: Iterable[Kept]) -> Iterable[Kept]:
    return tqdm(kept, desc="Reading", unit=" rows", delay=3, leave=False, disable=None)


def _nothing_left(parts: list[Part], tally: Tally, max_length: int | None) -> str:
    names = listed([part.name for part in parts])
    if not tally.read:
        return f"{names} holds no rows."
    message = f"No row of {names} is left. " + " ".join(tally.warnings())
    if tally.shortest_lost_prompt is not None:
        message += (
            f"\nmax_length is {max_length}, and the shortest prompt alone has {tally.shortest_lost_prompt:,} tokens. "
            f"--max_length {max(tally.lengths)} keeps every row whole."
        )
    return message


def _notes(reader: SampleReader, encoder: Encoder) -> Iterator[str]:
    yield from reader.notes()
    if reader.task == "sft" and any(name.startswith("preference") for name in reader.formats):
        yield "These are preference pairs. SFT trains on the chosen answers; `inspect --task dpo` shows both."
    if encoder.gave_template:
        yield 'The model has no chat template, so it gets a plain one ("### User:", "### Assistant:"), saved with it.'


def _warnings(reader: SampleReader, encoder: Encoder, tally: Tally) -> list[str]:
    found = reader.warnings()
    longest, context = max(tally.lengths), encoder.vocabulary.tokenizer.model_max_length
    if encoder.max_length is not None and min(longest, encoder.max_length) > context:
        found.append(f"The model is made for {context:,} tokens and some rows are longer. Use --max_length {context}.")
    return found


@dataclass(frozen=True)
class _Stream:
    pipeline: Pipeline
    parts: list[Part]
    set_aside: frozenset[int]


def _sequences(stream: _Stream) -> Iterator[dict[str, list[int]]]:
    tally, reported = Tally(), 0

    def report() -> None:
        for warning in tally.warnings(f"Warning: in the stream's first {rows(tally.read)}, "):
            print(warning, file=sys.stderr)

    for kept in stream.pipeline.run(stream.parts, tally):
        if kept.identity not in stream.set_aside:
            yield from kept.encoded.sequences
        # A run usually ends before its stream does, so what is dropped cannot wait for the end to be told.
        if tally.read >= 2 * max(reported, STREAM_ROWS_INSPECTED):
            reported = tally.read
            report()
    if tally.read > max(reported, STREAM_ROWS_INSPECTED):
        report()
