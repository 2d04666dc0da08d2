"""Supervised fine-tuning with chunk updates."""

from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments
from trl import SFTConfig, SFTTrainer

from chunk_trl.trainers.arguments import ChunkArguments, shared_settings
from chunk_trl.trainers.mixin import ChunkUpdateMixin
from chunk_trl.trainers.streams import EndlessStream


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
