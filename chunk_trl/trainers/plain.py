"""transformers' `Trainer` with chunk updates, for classifiers, taggers, span finders and any other model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from chunk_trl.models.heads import task_head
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


class ChunkQuestionAnsweringTrainer(TaskUpdateMixin, Trainer):
    """`ChunkTrainer` with a step between the logits and `compute_metrics`, as in transformers' QA example.

    `post_process_function(examples, features, logits)` gets the questions, the data set of their windows, and the
    start and end logits of each window; `predict` adds "predict" as a fourth argument. What it returns goes to
    `compute_metrics`, and its `predictions` and `label_ids` are what `predict` returns.

    ```python
    trainer = ChunkQuestionAnsweringTrainer(
        model, args, train_dataset=windows, eval_dataset=held_out_windows, eval_examples=held_out_questions,
        post_process_function=best_spans, compute_metrics=squad_scores,
    )
    ```
    """

    compute_metrics: Any

    def __init__(
        self,
        *args: Any,
        eval_examples: Any = None,
        post_process_function: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.eval_examples, self.post_process_function = eval_examples, post_process_function

    def evaluate(
        self,
        eval_dataset: Any = None,
        eval_examples: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        features = self.eval_dataset if eval_dataset is None else eval_dataset
        examples = self.eval_examples if eval_examples is None else eval_examples
        if isinstance(features, dict):
            each = (
                self.evaluate(part, examples and examples[name], ignore_keys, f"{metric_key_prefix}_{name}")
                for name, part in features.items()
            )
            return {key: value for metrics in each for key, value in metrics.items()}
        self._scored: tuple[Any, ...] = (examples, features)
        return super().evaluate(features, ignore_keys, metric_key_prefix)

    def predict(
        self,
        predict_dataset: Any,
        predict_examples: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
    ) -> Any:
        """Without `predict_examples`, the predictions are the windows' logits."""
        self._scored = (predict_examples, predict_dataset, "predict")
        return super().predict(predict_dataset, ignore_keys, metric_key_prefix)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> EvalLoopOutput:
        if self.post_process_function is None:
            return super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        compute_metrics, self.compute_metrics = self.compute_metrics, None
        try:
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        finally:
            self.compute_metrics = compute_metrics
        examples, features, *stage = self._scored
        if examples is None or output.predictions is None:
            return output
        answers = self.post_process_function(examples, features, output.predictions, *stage)
        metrics, prefix = dict(output.metrics or {}), f"{metric_key_prefix}_"
        for key, value in denumpify_detensorize(compute_metrics(answers) if compute_metrics else {}).items():
            metrics[prefix + key.removeprefix(prefix)] = value
        return EvalLoopOutput(
            getattr(answers, "predictions", answers), getattr(answers, "label_ids", None), metrics, output.num_samples
        )
