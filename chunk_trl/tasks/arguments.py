"""The flags of the task recipes, beside those that every recipe takes."""

from dataclasses import dataclass

from chunk_trl.data.arguments import flag

_LABELS = "The labels' names, in the order of their numbers. Unset: the data's own."


@dataclass
class TaskArguments:
    max_length: int | None = flag("Most tokens in one sequence. Never more than the model has positions for.")
    predict_dataset_name: str | None = flag("Rows for --do_predict. Unset: the test split, or else the held-out rows.")
    max_train_samples: int | None = flag("Train on the first N rows only.")
    max_eval_samples: int | None = flag("Score the first N held-out rows only.")
    max_predict_samples: int | None = flag("Predict the first N rows only.")
    trust_remote_code: bool = flag("Run the Python code that comes with the model.", False)


@dataclass
class ClassificationArguments(TaskArguments):
    task_name: str | None = flag("A GLUE task: cola, mnli, mrpc, qnli, qqp, rte, sst2, stsb or wnli.")
    problem_type: str = flag(
        "auto is regression if a label has a fraction.", "auto", choices=["auto", "classification", "regression"]
    )
    labels: list[str] | None = flag(_LABELS)


@dataclass
class TaggingArguments(TaskArguments):
    labels: list[str] | None = flag(_LABELS)


@dataclass
class ExtractionArguments(TaskArguments):
    doc_stride: int | None = flag("Tokens that two windows share. Unset: 128, or a third of a short window.")
    max_answer_length: int = flag("Most tokens in a predicted answer.", 30)
    version_2_with_negative: bool | None = flag("Whether 'no answer' is an answer. Unset: if the data has any.")
    null_score_diff_threshold: float = flag("How far 'no answer' must outscore the best span to be chosen.", 0.0)


@dataclass
class SequenceArguments(TaskArguments):
    max_source_length: int = flag("Most tokens of a source or prompt.", 1024)
    max_target_length: int | None = flag("Most tokens of a target, trained or generated. Unset: the longest's.")


@dataclass
class GenerationArguments(SequenceArguments):
    source_prefix: str = flag("Text to put before each source, such as T5's 'summarize: '.", "")


@dataclass
class PromptedArguments(SequenceArguments):
    task_name: str | None = flag("sst2, rte, cb, boolq, wsc, wic, multirc, copa, record, squad or drop.")
