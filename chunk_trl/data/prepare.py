"""The entry points that recipes and `chunk-trl inspect` share: flags and a tokenizer in, token data sets out."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from datasets import Dataset, IterableDataset

from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.inspection import Inspection, Tally
from chunk_trl.data.layouts.reader import SampleReader
from chunk_trl.data.layouts.samples import EMPTY_PROMPT
from chunk_trl.data.pipeline import Pipeline
from chunk_trl.data.sides import Unit, load_sides
from chunk_trl.data.sources.holdout import FEWEST_ROWS
from chunk_trl.data.tokenize.encoding import Encoder, SFTEncoder
from chunk_trl.data.tokenize.options import unread_options, with_defaults
from chunk_trl.data.tokenize.pairs import PairEncoder
from chunk_trl.errors import InputError

STREAM_ROWS_INSPECTED = 1000


@dataclass(frozen=True)
class PreparedData:
    train: Dataset | IterableDataset
    eval: Dataset | None
    stop_token_ids: list[int]
    inspection: Inspection
    # The tokenizer, and the --chat_template_kwargs that become its template's defaults.
    template_defaults: tuple[Any, dict[str, Any]] | None = None

    def configure(self, model: Any, config: Any) -> None:
        """Make the model stop, and its template render, as in training, and keep TRL from redoing our work."""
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
    run, limit = Pipeline(reader, encoder, args.skip_bad_rows, processes).run, encoder.max_length
    unit = Unit("row", encoder.columns, run, partial(_nothing_left, limit), FEWEST_ROWS, (STREAM_ROWS_INSPECTED,) * 2)
    sides = load_sides(args, mixture, reader, unit, seed, tally := Tally(show=show))
    stops = {stop: encoder.vocabulary.id_of(stop) for stop, _ in (tally.stops + sides.held_tally.stops).most_common()}
    inspection = Inspection(max_length=limit, stop_tokens=stops, **sides.counts)
    if encoder.gave_template:
        inspection.notes.append(
            'The model has no chat template, so it gets a plain one ("### User:", "### Assistant:"), saved with it.'
        )
    tokenizer, templated = encoder.vocabulary.tokenizer, "template" in vars(encoder)
    for name in unread_options(tokenizer.chat_template if templated else None, reader.option_names):
        why = "the chat template does not read it" if templated else "no row goes through the chat template"
        inspection.warnings.append(f'"{name}" of chat_template_kwargs is not used: {why}.')
    if limit is not None and min(max(tally.lengths), limit) > (most := tokenizer.model_max_length):
        inspection.warnings.append(
            f"The model is made for {most:,} tokens and some rows are longer. Use --max_length {most}."
        )
    defaults = (tokenizer, reader.options) if templated and reader.options else None
    return PreparedData(sides.train, sides.held_out, list(stops.values()), inspection, defaults)


def _nothing_left(max_length: int | None, names: str, tally: Tally) -> str:
    if not tally.read:
        return f"{names} holds no rows."
    message = f"No row of {names} is left. " + " ".join(tally.warnings())
    if tally.dropped[EMPTY_PROMPT] == tally.read:
        message += "\nTo train on the answers as plain text, map their column: --column_map completion=text."
    if tally.shortest_lost_prompt is not None:
        message += (
            f"\nmax_length is {max_length}, and the shortest prompt alone has {tally.shortest_lost_prompt:,} tokens. "
            f"--max_length {max(tally.lengths)} keeps every row whole."
        )
    return message
