"""Supervised fine-tuning with chunk updates."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments
from trl import SFTConfig, SFTTrainer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from chunk_trl.data import prepare_sft, sft_settings
from chunk_trl.errors import InputError
from chunk_trl.flag import flag
from chunk_trl.models.packed_rows import keeps_rows_apart
from chunk_trl.planner.objective import SFT
from chunk_trl.planner.replay import MOST_SHARE
from chunk_trl.trainers.arguments import AUTO, ChunkArguments, as_config
from chunk_trl.trainers.distributed.parallel import from_first_process
from chunk_trl.trainers.images import ImageArguments
from chunk_trl.trainers.mixin import ChunkUpdateMixin
from chunk_trl.trainers.replay.trainer import Replay
from chunk_trl.trainers.streams import EndlessStream
from chunk_trl.trainers.token_batches import Batch, Layout, Sequences
from chunk_trl.trainers.workload import read_lengths

_TRL_COLUMNS = ("input_ids", "messages", "conversations")
_PLAIN_INPUTS = {
    *("input_ids", "labels", "attention_mask", "position_ids"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),  # of packed rows
}


@dataclass
class ChunkSFTConfig(ChunkArguments, ImageArguments, SFTConfig):
    """TRL's `SFTConfig` with the fields of `ChunkArguments`, and those of replay."""

    replay_share: float | str | None = flag(
        "The share of a step's tokens that hold the model to its base, up to 0.5. `auto` suits the run; 0 is none."
    )
    replay_dataset_name: str | None = flag("Text or prompts to hold the model on, in place of the base's own samples.")

    def __post_init__(self) -> None:
        self.replay_share = _share(self.replay_share)
        if self.replay_dataset_name is not None:
            if self.replay_share == 0:
                raise InputError("replay_dataset_name is given, but replay_share is 0. Drop one of the two.")
            self.replay_share = self.replay_share or AUTO
        super().__post_init__()

    @property
    def replays_by_request(self) -> bool:
        return self.replay_share not in (None, AUTO, 0) or self.replay_dataset_name is not None


def _share(value: Any) -> float | str | None:
    with suppress(TypeError, ValueError):
        if value in (None, AUTO) or 0 <= (value := float(value)) <= MOST_SHARE:
            return value
    raise InputError(f"replay_share is {value!r}; use a number from 0 to {MOST_SHARE}, or {AUTO}.")


class ChunkSFTTrainer(Replay, ChunkUpdateMixin, EndlessStream, SFTTrainer):
    """TRL's `SFTTrainer`, training every weight one chunk at a time.

    Its arguments are TRL's. Rows in a layout that TRL does not know, such as Alpaca's, are read as the recipe does.

    ```python
    trainer = ChunkSFTTrainer("HuggingFaceTB/SmolLM2-135M", ChunkSFTConfig("out", chunk_num=8), train_dataset=rows)
    trainer.train()
    trainer.save_model()
    ```
    """

    _holds_text = False  # whether a chat model replays plain text too

    def __init__(self, model: Any, args: TrainingArguments | None = None, *others: Any, **kwargs: Any) -> None:
        if not (isinstance(args, ChunkArguments) and isinstance(args, SFTConfig)):
            args = as_config(args, ChunkSFTConfig, model, "SFT")
        super().__init__(model, args, *others, **kwargs)

    def _prepare_dataset(
        self,
        dataset: Any,
        processing_class: Any,
        args: TrainingArguments,
        packing: bool,
        formatting_func: Any,
        dataset_name: str,
    ) -> Any:
        columns = set(next(iter(dataset), ()))
        known = columns & {*_TRL_COLUMNS, args.dataset_text_field} or columns >= {"prompt", "completion"}
        if columns and not (known or formatting_func):
            dataset = self._read_layout(prepare_sft, dataset, self._tokenizer, **sft_settings(args))
        return super()._prepare_dataset(dataset, processing_class, args, packing, formatting_func, dataset_name)

    def _token_layout(self) -> Layout | None:
        return self._sequence_layout(mixed=False)

    def _sequence_layout(self, *, mixed: bool) -> Sequences | None:
        """With `mixed`, rows of other lengths than the data's will join them."""
        collator = self.data_collator
        if type(collator) is not DataCollatorForLanguageModeling or not self._keeps_methods_of(SFTTrainer):
            return None
        lengths = read_lengths(self.args, SFT, self.train_dataset).tokens
        uneven = mixed or lengths.min() < lengths.max()
        packs = from_first_process(self, lambda: uneven and keeps_rows_apart(self.model, collator))
        width = self.model.config.get_text_config().hidden_size
        return Sequences(collator, packed_length=int(lengths.max()) * (packs or collator.padding_free), width=width)

    def _may_regroup(self, batches: list[Batch], items: Any) -> bool:
        """Without the step's count of `items`, the loss is a mean of the micro-batches' means."""
        return items is not None and all(batch.keys() <= _PLAIN_INPUTS for batch in batches)
