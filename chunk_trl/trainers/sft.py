"""Supervised fine-tuning with chunk updates."""

from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainingArguments
from trl import SFTConfig, SFTTrainer

from chunk_trl.trainers.arguments import ChunkArguments, shared_settings
from chunk_trl.trainers.mixin import ChunkUpdateMixin
from chunk_trl.trainers.planning import is_adapter
from chunk_trl.trainers.rates import small_batch_factor
from chunk_trl.trainers.streams import EndlessStream

SAMPLED_ROWS = 64


@dataclass
class ChunkSFTConfig(ChunkArguments, SFTConfig):
    """TRL's `SFTConfig` with the fields of `ChunkArguments`."""


class ChunkSFTTrainer(ChunkUpdateMixin, EndlessStream, SFTTrainer):
    """TRL's `SFTTrainer`, training every weight one chunk at a time.

    ```python
    trainer = ChunkSFTTrainer("HuggingFaceTB/SmolLM2-135M", ChunkSFTConfig("out", chunk_num=8), train_dataset=rows)
    trainer.train()
    trainer.save_model()
    ```
    """

    def __init__(self, model: Any, args: TrainingArguments | None = None, *others: Any, **kwargs: Any) -> None:
        if args is None:
            name = model if isinstance(model, str) else model.config.name_or_path
            args = ChunkSFTConfig(f"{name.split('/')[-1]}-SFT")
        elif not (isinstance(args, ChunkArguments) and isinstance(args, SFTConfig)):
            args = ChunkSFTConfig(**shared_settings(args, ChunkSFTConfig))
        super().__init__(model, args, *others, **kwargs)

    @property
    def _rate_factor(self) -> float:  # type: ignore[override]
        rows, args = self.train_dataset, self.args
        if is_adapter(self.model) or not (isinstance(rows, Dataset) and len(rows) and "input_ids" in rows.column_names):
            return 1.0
        sample = [rows[index] for index in range(0, len(rows), -(-len(rows) // SAMPLED_ROWS))]
        with torch.random.fork_rng([]):  # a collator may draw masks
            labels = self.data_collator(sample).get("labels")
        if labels is None:
            return 1.0
        rows_per_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        return small_batch_factor(int((labels != -100).sum()) / len(sample) * rows_per_step)
