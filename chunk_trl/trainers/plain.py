"""transformers' `Trainer` with chunk updates, for classifiers, taggers and any other model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainingArguments

from chunk_trl.trainers.arguments import ChunkArguments, shared_settings
from chunk_trl.trainers.mixin import ChunkUpdateMixin
from chunk_trl.trainers.planning import is_adapter

_RATE_FACTOR_TIMES_LAYERS, _MOST_RATE_FACTOR = 15, 2.5


@dataclass
class ChunkTrainingArguments(ChunkArguments, TrainingArguments):
    """transformers' `TrainingArguments` with the fields of `ChunkArguments`."""


class TaskUpdateMixin(ChunkUpdateMixin):
    """What the trainers for tasks share: a task head trains at every step, and predictions keep the rows' order."""

    _arguments: type[TrainingArguments] = ChunkTrainingArguments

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

    @property
    def _rate_factor(self) -> float:  # type: ignore[override]
        """A backbone must move far to serve a new head. docs/tasks.md has the evidence."""
        if is_adapter(self.model) or not task_head(self.model):
            return 1.0
        # Only a shallow one gets more than a language model, since deep encoders are known to collapse.
        layers = getattr(self.model.config, "num_hidden_layers", None) or _RATE_FACTOR_TIMES_LAYERS
        return min(max(_RATE_FACTOR_TIMES_LAYERS / layers, 1.0), _MOST_RATE_FACTOR)

    def _steady_weights(self) -> list[str]:
        head = {id(weight) for module in task_head(self.model) for weight in module.parameters()}
        trainable = {name: id(weight) in head for name, weight in self.model.named_parameters() if weight.requires_grad}
        # A head that trains alone is what the chunks are cut from.
        return [] if all(trainable.values()) else [name for name, in_head in trainable.items() if in_head]


def task_head(model: nn.Module) -> list[nn.Module]:
    """What a classifier, tagger or span finder has on top of its backbone. A language model has no task head."""
    model = model.get_base_model() if isinstance(model, PeftModel) else model
    backbones = [child for child in model.children() if isinstance(child, PreTrainedModel)]
    if not backbones or getattr(model, "get_output_embeddings", lambda: None)() is not None:
        return []
    head = [child for child in model.children() if not isinstance(child, PreTrainedModel | nn.Embedding)]
    # BERT keeps the first layer of its classifier in the backbone, and many checkpoints come without it.
    poolers = (getattr(backbone, "pooler", None) for backbone in backbones)
    return head + [pooler for pooler in poolers if isinstance(pooler, nn.Module)]


class ChunkTrainer(TaskUpdateMixin, Trainer):
    """transformers' `Trainer`, training the backbone one chunk at a time and the task head at every step.

    ```python
    model = AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased", num_labels=3)
    trainer = ChunkTrainer(model, ChunkTrainingArguments("out", chunk_num=4), train_dataset=rows, processing_class=tok)
    trainer.train()
    ```
    """
