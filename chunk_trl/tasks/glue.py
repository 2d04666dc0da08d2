"""The nine GLUE tasks: their columns on the Hub and in GLUE's own download, their labels and official metrics."""

from dataclasses import dataclass

HUB_ID = "nyu-mll/glue"


@dataclass(frozen=True)
class GlueTask:
    """`texts` are the spellings of its one or two text columns. No `labels` means regression."""

    texts: tuple[tuple[str, ...], ...]
    labels: tuple[str, ...]
    metrics: tuple[str, ...] = ("accuracy",)


_SENTENCES = ("sentence1", "sentence2")
_ENTAILMENT = ("entailment", "not_entailment")
GLUE = {
    "cola": GlueTask((("sentence",),), ("unacceptable", "acceptable"), ("matthews_correlation",)),
    "mnli": GlueTask((("premise", "hypothesis"), _SENTENCES), ("entailment", "neutral", "contradiction")),
    "mrpc": GlueTask((_SENTENCES, ("#1_string", "#2_string")), ("not_equivalent", "equivalent"), ("accuracy", "f1")),
    "qnli": GlueTask((("question", "sentence"),), _ENTAILMENT),
    "qqp": GlueTask((("question1", "question2"),), ("not_duplicate", "duplicate"), ("accuracy", "f1")),
    "rte": GlueTask((_SENTENCES, ("premise", "hypothesis")), _ENTAILMENT),
    "sst2": GlueTask((("sentence",),), ("negative", "positive")),
    "stsb": GlueTask((_SENTENCES,), (), ("pearson", "spearman")),
    "wnli": GlueTask((_SENTENCES,), _ENTAILMENT[::-1]),
}
