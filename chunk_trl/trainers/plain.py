"""transformers' `Trainer` with chunk updates, for classifiers, taggers and any other model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from transformers import Trainer, TrainingArguments

from chunk_trl.models.task_head import task_head
from chunk_trl.trainers.arguments import ChunkArguments, shared_settings
from chunk_trl.trainers.mixin import ChunkUpdateMixin


@dataclass
class ChunkTrainingArguments(ChunkArguments, TrainingArguments):
    """transformers' `TrainingArguments` with the fields of `ChunkArguments`."""


class TaskUpdateMixin(ChunkUpdateMixin):
    """What the trainers for tasks share: a task head trains at every step, and predictions keep the rows' order."""

    _arguments: type[TrainingArguments] = ChunkTrainingArguments
    _is_task = True

    def __init__(self, model: Any = None, args: TrainingArguments | None = None, *others: Any, **kwargs: Any) -> None:
        if args is None:
            args = self._arguments("tmp_trainer")
        elif not isinstance(args, ChunkArguments):
            args = self._arguments(**shared_settings(args, self._arguments))
        super().__init__(model, args, *others, **kwargs)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._every_row_in_order():
            return super().get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._every_row_in_order():
            return super().get_test_dataloader(*args, **kwargs)

    @contextmanager
    def _every_row_in_order(self) -> Iterator[None]:
        """Trainer applies these two training settings to evaluation too, which gives rows each other's answers."""
        args = self.args
        before = args.train_sampling_strategy, args.dataloader_drop_last
        args.train_sampling_strategy, args.dataloader_drop_last = "sequential", False
        try:
            yield
        finally:
            args.train_sampling_strategy, args.dataloader_drop_last = before

    def _steady_weights(self) -> list[str]:
        head = {id(weight) for module in task_head(self.model) for weight in module.parameters()}
        trainable = {name: id(weight) in head for name, weight in self.model.named_parameters() if weight.requires_grad}
        # A head that trains alone is what the chunks are cut from.
        return [] if all(trainable.values()) else [name for name, in_head in trainable.items() if in_head]


class ChunkTrainer(TaskUpdateMixin, Trainer):
    """transformers' `Trainer`, training the backbone one chunk at a time and the task head at every step.

    ```python
    model = AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased", num_labels=3)
    trainer = ChunkTrainer(model, ChunkTrainingArguments("out", chunk_num=4), train_dataset=rows, processing_class=tok)
    trainer.train()
    ```
    """
