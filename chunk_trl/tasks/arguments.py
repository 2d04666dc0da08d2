"""The flags of the task recipes, beside those that every recipe takes."""

from dataclasses import dataclass, field
from typing import Any


def _flag(text: str, default: Any = None, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": text, **metadata})


_LABELS = "The labels' names, in the order of their numbers. Unset: the data's own."


@dataclass
class TaskArguments:
    max_length: int | None = _flag("Most tokens in one sequence. Never more than the model has positions for.")
    predict_dataset_name: str | None = _flag("Rows for --do_predict. Unset: the test split, or else the held-out rows.")
    max_train_samples: int | None = _flag("Train on the first N rows only.")
    max_eval_samples: int | None = _flag("Score the first N held-out rows only.")
    max_predict_samples: int | None = _flag("Predict the first N rows only.")
    trust_remote_code: bool = _flag("Run the Python code that comes with the model.", False)


@dataclass
class ClassificationArguments(TaskArguments):
    task_name: str | None = _flag("A GLUE task: cola, mnli, mrpc, qnli, qqp, rte, sst2, stsb or wnli.")
    problem_type: str = _flag(
        "auto is regression if a label has a fraction.", "auto", choices=["auto", "classification", "regression"]
    )
    labels: list[str] | None = field(default=None, metadata={"help": _LABELS})


@dataclass
class TaggingArguments(TaskArguments):
    labels: list[str] | None = field(default=None, metadata={"help": _LABELS})


@dataclass
class ExtractionArguments(TaskArguments):
    doc_stride: int | None = _flag("Tokens that two windows share. Unset: 128, or a third of a short window.")
    max_answer_length: int = _flag("Most tokens in a predicted answer.", 30)
    version_2_with_negative: bool | None = _flag("Whether 'no answer' is an answer. Unset: if the data has any.")
    null_score_diff_threshold: float = _flag("How far 'no answer' must outscore the best span to be chosen.", 0.0)


@dataclass
class SequenceArguments(TaskArguments):
    max_source_length: int = _flag("Most tokens of a source or prompt.", 1024)
    max_target_length: int = _flag("Most tokens of a target, in training and in generating.", 64)


@dataclass
class GenerationArguments(SequenceArguments):
    source_prefix: str = _flag("Text to put before each source, such as T5's 'summarize: '.", "")


@dataclass
class PromptedArguments(SequenceArguments):
    task_name: str | None = _flag("sst2, rte, cb, boolq, wsc, wic, multirc, copa, record, squad or drop.")
