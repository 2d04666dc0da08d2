"""The entry points that recipes and `chunk-trl inspect` share: flags and a tokenizer in, token data sets out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset

from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.image_batches import keep_with
from chunk_trl.data.inspection import Inspection, Tally
from chunk_trl.data.layouts.columns import PAIRS
from chunk_trl.data.layouts.reader import SampleReader
from chunk_trl.data.layouts.samples import EMPTY_PROMPT
from chunk_trl.data.pipeline import Kept, Pipeline
from chunk_trl.data.row_limit import BEYOND_THE_LIMIT, BEYOND_THE_MODEL, TOO_LONG, RowLimit
from chunk_trl.data.sides import load_sides
from chunk_trl.data.sources.locate import Part
from chunk_trl.data.sources.selection import FEWEST_ROWS
from chunk_trl.data.store import Stored
from chunk_trl.data.tokenize.encoding import PairEncoder, SFTEncoder
from chunk_trl.data.tokenize.images import IMAGE_FEATURES, with_vision_if_needed
from chunk_trl.data.tokenize.options import unread_options, with_defaults
from chunk_trl.data.tokenize.templates import FEATURES
from chunk_trl.data.trained_rows import TrainedRows, among
from chunk_trl.errors import InputError
from chunk_trl.models.vision import Vision

STREAM_ROWS_INSPECTED = 1000


@dataclass(frozen=True)
class PreparedData:
    train: Dataset | IterableDataset
    eval: Dataset | None
    stop_token_ids: list[int]
    inspection: Inspection
    trained_rows: TrainedRows
    # The tokenizer, and the --chat_template_kwargs that become its template's defaults.
    template_defaults: tuple[Any, dict[str, Any]] | None = None
    # Which of "tools", "reasoning", "system" and "images" the rows have. The fingerprint records it for the checks.
    chat_features: frozenset[str] = frozenset()

    def configure(self, model: Any, config: Any) -> None:
        """Make the model stop, and its template render, as in training, and keep TRL from redoing our work.

        A chunk trainer then saves the digests of the training rows with the model, for `chunk-trl eval`.
        """
        model.trained_rows, model.chat_features = self.trained_rows, self.chat_features
        if self.template_defaults:
            tokenizer, options = self.template_defaults
            tokenizer.chat_template = with_defaults(tokenizer.chat_template, options)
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
    return shared_settings(config) | {name: getattr(config, name) for name in ("truncation_mode", "dataset_num_proc")}


def shared_settings(config: Any) -> dict[str, Any]:
    return {"max_length": config.max_length, "seed": config.seed if config.data_seed is None else config.data_seed}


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
    row_limit: RowLimit | None = None,
    load_vision: Callable[[], Vision] | None = None,
) -> PreparedData:
    """Read, check and tokenize data into `input_ids` and `labels`. A tokenizer that needs a chat template gets one.

    `mixture` is TRL's `DatasetMixtureConfig`; `show` is the number of rows that the inspection keeps as examples.
    With a `row_limit`, no row is cut: it takes the place of `max_length`, and `inspection.max_length` is what it chose.
    `load_vision` is for a model that takes images, and is called if a row has one.

    Example:
        data = prepare_sft(DataArguments(dataset_name="train.jsonl"), tokenizer, **sft_settings(config))
        print(data.inspection.summary())
    """
    answers_only, keep_end = completion_only_loss is not False, truncation_mode == "keep_end"

    def prepare(vision: Vision | None) -> PreparedData:
        encoder = SFTEncoder(tokenizer, max_length, vision, answers_only=answers_only, keep_end=keep_end)
        reader = SampleReader(data_args, text_column=dataset_text_field, images=bool(load_vision))
        pipeline = Pipeline(reader, encoder, data_args.skip_bad_rows, dataset_num_proc or 1)
        return prepare_rows(data_args, mixture, pipeline, row_limit, seed, show)

    return with_vision_if_needed(prepare, load_vision)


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
    row_limit: RowLimit | None = None,
    load_vision: Callable[[], Vision] | None = None,
) -> PreparedData:
    """As `prepare_sft`, for preference pairs: the columns are `prompt_ids`, `chosen_ids` and `rejected_ids`."""
    if truncation_mode != "keep_start":
        raise InputError(f"--truncation_mode {truncation_mode} would give a pair's answers different prompts.")

    def prepare(vision: Vision | None) -> PreparedData:
        reader, encoder = (
            SampleReader(data_args, PAIRS, images=bool(load_vision)),
            PairEncoder(tokenizer, max_length, vision),
        )
        pipeline = Pipeline(reader, encoder, data_args.skip_bad_rows, dataset_num_proc or 1)
        return prepare_rows(data_args, mixture, pipeline, row_limit, seed, show)

    return with_vision_if_needed(prepare, load_vision)


def prepare_rows(
    args: DataArguments, mixture: Any, pipeline: Pipeline, row_limit: RowLimit | None, seed: int, show: int
) -> PreparedData:
    reader, encoder, unit = pipeline.reader, pipeline.encoder, _Rows(pipeline, row_limit)
    sides = load_sides(args, mixture, reader, unit, seed, tally := Tally(show=show))
    limit = encoder.max_length
    stops = {stop: encoder.vocabulary.id_of(stop) for stop, _ in (tally.stops + sides.held_tally.stops).most_common()}
    inspection = Inspection(max_length=limit, stop_tokens=stops, **sides.counts)
    if any(counts.dropped[reason] for counts in (tally, sides.held_tally) for reason in TOO_LONG):
        inspection.notes.append(f"Rows are kept whole, up to {limit:,} tokens. To cut longer ones, give --max_length.")
    tokenizer, templated = encoder.vocabulary.tokenizer, encoder.has_read_chats
    features = frozenset(encoder.templates.seen if templated else ())
    if templated:
        # Any row of a stream may be the first to need an extension, and the template is saved before that is known.
        inspection.notes.extend(encoder.templates.install(FEATURES if reader.streams else features))
    for name in unread_options(tokenizer.chat_template if templated else None, reader.option_names):
        why = "the chat template does not read it" if templated else "no row goes through the chat template"
        inspection.warnings.append(f'"{name}" of chat_template_kwargs is not used: {why}.')
    if (
        row_limit is None
        and limit is not None
        and min(max(tally.lengths), limit) > (most := tokenizer.model_max_length)
    ):
        inspection.warnings.append(
            f"The model is made for {most:,} tokens and some rows are longer. Use --max_length {most}."
        )
    if encoder.vision:
        features |= {"images"}
        keep_with(encoder.vision, sides.train, sides.held_out)
    defaults = (tokenizer, reader.options) if templated and reader.options else None
    return PreparedData(sides.train, sides.held_out, list(stops.values()), inspection, unit.trained, defaults, features)


class _Rows:
    """Rows, as the `Unit` of `load_sides`."""

    noun, fewest = "row", FEWEST_ROWS

    def __init__(self, pipeline: Pipeline, row_limit: RowLimit | None) -> None:
        self.read, self._encoder, self._row_limit = pipeline.run, pipeline.encoder, row_limit
        self.columns = (*self._encoder.columns, *(IMAGE_FEATURES if self._encoder.vision else ()))
        self.trained = TrainedRows()
        self.streamed = (STREAM_ROWS_INSPECTED, STREAM_ROWS_INSPECTED)
        if row_limit:
            self._encoder.max_length, self._encoder.too_long = row_limit.positions, BEYOND_THE_MODEL

    def read_held_out(self, parts: list[Part], tally: Tally, most: int | None, trained: np.ndarray) -> Iterator[Kept]:
        for row in self.read(parts, tally, most):
            if among(row.digests, trained).all():
                tally.count_overlap()
            else:
                yield row

    def within_limit(self, stored: Stored, source_of: np.ndarray, tally: Tally) -> np.ndarray:
        lengths = stored.sizes["length"]
        if self._row_limit is None:
            return np.ones(len(lengths), bool)
        if tally.dropped[BEYOND_THE_MODEL] > tally.kept:
            raise InputError(f"Most rows are {BEYOND_THE_MODEL}. {self._how_to_cut()}")
        if self._encoder.vision:
            keep_with(self._encoder.vision, stored.dataset)
        limit, beyond = self._row_limit.choose(lengths, source_of, lambda length: stored.select(lengths <= length))
        self._row_limit = None  # A stream pickles this object, and `fits` may hold a whole run.
        for reason, rows in beyond.items():
            if rows.any():
                tally.drop_by_length(reason, stored.sizes[rows])
        # For the held-out rows, and the rest of a stream.
        self._encoder.max_length, self._encoder.too_long = limit, BEYOND_THE_LIMIT
        if not tally.kept:
            raise InputError(f"Every row is {BEYOND_THE_LIMIT}. {self._how_to_cut()}")
        return lengths <= limit

    def given_away(self, stored: Stored, aside: np.ndarray, rest: np.ndarray) -> np.ndarray:
        return stored.contained_in(stored.digests_of(rest))

    def nothing_left(self, names: str, tally: Tally) -> str:
        if not tally.read:
            return f"{names} holds no rows."
        message = f"No row of {names} is left. " + " ".join(tally.warnings())
        if tally.dropped[EMPTY_PROMPT] == tally.read:
            message += "\nTo train on the answers as plain text, map their column: --column_map completion=text."
        if any(tally.dropped[reason] for reason in TOO_LONG):
            message += f"\n{self._how_to_cut()}"
        if tally.shortest_lost_prompt is not None:
            message += (
                f"\nmax_length is {self._encoder.max_length}, and the shortest prompt alone has "
                f"{tally.shortest_lost_prompt:,} tokens. --max_length {max(tally.lengths)} keeps every row whole."
            )
        return message

    def _how_to_cut(self) -> str:
        if self._encoder.vision:
            return f"A row may have {self._encoder.max_length:,} tokens. Give images fewer with --max_pixels."
        return (
            f"A row may have {self._encoder.max_length:,} tokens. Give --max_length to cut rows at a length, or, for "
            "long plain text, use `chunk-trl pretrain`."
        )
