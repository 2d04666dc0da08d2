"""One or two texts and a label: a class, or a number to regress on. GLUE's nine tasks are known by name."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunk_trl.data.readers.records import BadRow, Broken, Reading, Record, quoted
from chunk_trl.data.sources.locate import Part, listed
from chunk_trl.errors import InputError
from chunk_trl.flag import flag
from chunk_trl.tasks import labels
from chunk_trl.tasks.readers.rows import ID_COLUMNS, Row, with_any_header
from chunk_trl.tasks.task import Example, Feature, Frame, Purpose, Task, TaskArguments, known_task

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
_MAPPED = (("text", "text2"), ("text",))
_TEXTS = (
    *(("text", "text2"), ("text", "text_pair"), ("text1", "text2"), ("text_a", "text_b"), ("question", "passage")),
    *(pair for task in GLUE.values() for pair in task.texts if len(pair) == 2),
    *((name,) for name in ("text", "sentence", "sentence1", "verse_text", "review", "tweet", "comment", "content")),
)
_LABELS = (
    *("label", "labels", "gold_label", "is_duplicate", "class", "category", "sentiment", "target", "quality"),
    *("score", "rating"),
)


@dataclass
class ClassificationArguments(TaskArguments):
    task_name: str | None = flag("A GLUE task: cola, mnli, mrpc, qnli, qqp, rte, sst2, stsb or wnli.")
    problem_type: str = flag(
        "auto is regression if a label has a fraction.", "auto", choices=["auto", "classification", "regression"]
    )
    labels: list[str] | None = flag("The labels' names, in the order of their numbers. Unset: the data's own.")


class Classification(Task):
    arguments = ClassificationArguments
    roles = ("text", "text2", "label")
    columns = frozenset((*_LABELS, *(name for names in _TEXTS for name in names)))
    libraries = ("sklearn",)

    def __init__(self, args: ClassificationArguments, frame: Frame) -> None:
        super().__init__(args, frame)
        self._glue = None
        if args.task_name:
            self.name = known_task(args.task_name, GLUE)
            self._glue = GLUE[self.name]
            self.variants = ("matched", "mismatched") if self.name == "mnli" else ("",)
        self._names = list(args.labels or (self._glue.labels if self._glue else ()))
        self._text_count = 0
        self._typed: dict[str, str] = {}  # where each measure first stands
        self.regression = args.problem_type == "regression" or self.name == "stsb"

    @staticmethod
    def published(args: Any) -> tuple[str, str | None] | None:
        return (HUB_ID, known_task(args.task_name, GLUE)) if args.task_name else None

    def records(self, part: Part, reading: Reading) -> Iterator[Record | Broken]:
        return with_any_header(part, reading)

    def parse(self, row: Row) -> Iterator[Example]:
        column = self._label_column(row)
        texts = tuple(row.text(name) for name in self._text_columns(row, column))
        self._text_count = self._text_count or len(texts)
        if len(texts) != self._text_count:
            raise BadRow(f"the row has {len(texts)} text, and the first row had {self._text_count}")
        self._names = self._names or row.class_names.get(column or "", [])
        value = row.get(*_LABELS)
        if type(value) is int and self._names == row.class_names.get(column or "") and 0 <= value < len(self._names):
            value = value if self.regression else self._names[value]  # The names may be numbers too.
        label = labels.label_name(value, None if self.regression else self._names)
        if label and self.regression:
            self._typed.setdefault(str(value).strip(), row.place)
            label = labels.label_name(labels.measure(label), None)
        yield Example(row.place, texts, None if self.name == "stsb" and label == "-1" else label, row.id)

    def _label_column(self, row: Row) -> str | None:
        column, rivals = row.find(*_LABELS), [name for name in _LABELS if name in row.fields]
        if len(rivals) > 1 and column not in (*_LABELS[:3], *row.mapped):
            raise InputError(
                f"{row.place}: the label could be in {' or '.join(map(quoted, rivals))}. "
                f"Choose one, such as --column_map {rivals[-1]}=label."
            )
        return column

    def _text_columns(self, row: Row, label: str | None) -> Sequence[str]:
        usual = (*self._glue.texts, *_MAPPED) if self._glue else _TEXTS
        for names in _MAPPED if "text" in row.mapped else usual:
            if all(name in row.fields for name in names):
                return names
        others = [name for name in row.fields if name and name != label and name not in ID_COLUMNS]
        if self._glue:
            wanted = " and ".join(map(quoted, self._glue.texts[0]))
            raise BadRow(f"{self.name} has its text in {wanted}; for data that is not GLUE's, drop --task_name")
        if len(others) == 1 and others[0] not in self.columns and labels.as_number(str(row.get(*others))) is None:
            return others
        raise row.lacks("text")

    def settle(self, train: Sequence[Example], held_out: Sequence[Example]) -> None:
        places = {example.target: example.place for example in reversed([*train, *held_out])}
        head = self.frame.labels
        if self.args.problem_type == "auto" and not (self._names or self.regression):
            self.regression = labels.are_measures(places) or (len(head) == 1 and _are_numbers(places))
        own = ("pearson", "spearman", "mse") if self.regression else ("accuracy", "f1", "matthews_correlation")
        self.metrics = self._glue.metrics if self._glue and self.regression == (self.name == "stsb") else own
        if self.regression:
            labels.refuse_thousands(self._typed)
            self.labels = list(head) if len(head) == 1 else ["score"]
            return
        names = self._names or labels.in_order(places)
        ids = labels.match_head(names, head)
        if ids is None and self._numbers_its_labels(names, trains=bool(train)):
            ids = {name: number if self._names else int(name) for number, name in enumerate(names)}
            if labels.has_names(head):
                warnings.warn(f"The labels 0, 1, ... are read as the model's {listed(list(head))}.", stacklevel=1)
            elif len(names) == len(head):
                head = tuple(names)
        self.labels = names if ids is None else list(head)
        self._ids = ids or {name: number for number, name in enumerate(names)}
        if train:
            self._check(train, places)

    def _numbers_its_labels(self, names: Sequence[str], trains: bool) -> bool:
        """Whether the data and the head can only be matched by number, since one of them has no names."""
        head = self.frame.labels
        if self._names:
            return not labels.has_names(head) and len(names) == len(head)
        numbers = {str(number) for number in range(len(head))}
        fits = set(names) == numbers if trains else set(names) <= numbers
        return fits and not _are_numbers(head)

    def _check(self, train: Sequence[Example], places: dict[str, str]) -> None:
        trained = {example.target for example in train}
        if len(trained) < 2:
            raise InputError(
                f"Every training row has the label {quoted(train[0].target)}, so there is nothing to tell apart. "
                "Check the label column (--column_map YOURS=label), and that the file is not cut short."
            )
        if len(trained) > max(len(train) / 2, 20):
            warnings.warn(
                f"{len(train):,} training rows have {len(trained):,} different labels. Check the label column; "
                "for numbers on a scale, add --problem_type regression.",
                stacklevel=1,
            )
        labels.require_one_spelling({} if self._names else places, "label")
        labels.warn_of_unseen(trained, places, "label")

    def encode(self, examples: Sequence[Example], purpose: Purpose) -> Iterator[Feature]:
        limit = self.frame.limit(self.args.max_length or 512)
        columns = zip(*(example.inputs for example in examples), strict=True)
        texts = [self.frame.clipped(column, limit) for column in columns]
        encoded = self.tokenizer(*texts, truncation=True, max_length=limit)
        cut = sum(len(ids) == limit for ids in encoded["input_ids"])
        self.remarks[f"the text fills all {limit} tokens (--max_length), and any more is cut off"] += cut
        for number, example in enumerate(examples):
            inputs = {name: column[number] for name, column in encoded.items()}
            if purpose != "predict":
                inputs["labels"] = labels.as_number(example.target) if self.regression else self._ids[example.target]
            yield Feature(number, inputs)

    def decode(self, example: Example, outputs: list[tuple[Any, Any]]) -> Any:
        logits = np.ravel(outputs[0][1])
        return float(logits[0]) if self.regression else int(logits.argmax())

    def shown(self, example: Example, prediction: Any) -> dict[str, Any]:
        return {"prediction": prediction if self.regression else (self.labels or [])[prediction]}

    def score(self, examples: Sequence[Example], predictions: Sequence[Any]) -> dict[str, float]:
        if self.regression:
            scores = _regression_scores([labels.as_number(example.target) for example in examples], predictions)
        else:
            # With two labels, F1 is of the data's second, wherever the head has it.
            positive = [*self._ids.values(), 1][1] if len(self.labels or ()) == 2 else None
            scores = _class_scores([self._ids[example.target] for example in examples], predictions, positive)
        return {name: float(scores[name]) for name in self.metrics}


def _are_numbers(names: Any) -> bool:
    return all(labels.as_number(name) is not None for name in names)


def _class_scores(truth: Sequence[int], predictions: Sequence[int], positive: int | None) -> dict[str, float]:
    from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef

    judged = None if positive is None else [positive]
    return {
        "accuracy": accuracy_score(truth, predictions),
        "f1": f1_score(truth, predictions, labels=judged, average="macro", zero_division=0),
        "matthews_correlation": matthews_corrcoef(truth, predictions) if len(set(truth)) > 1 else 0.0,
    }


def _regression_scores(truth: Sequence[Any], predictions: Sequence[float]) -> dict[str, float]:
    from scipy.stats import pearsonr, spearmanr

    varied = len(set(truth)) > 1 and len(set(predictions)) > 1
    return {
        "pearson": pearsonr(truth, predictions).statistic if varied else 0.0,
        "spearman": spearmanr(truth, predictions).statistic if varied else 0.0,
        "mse": float(np.mean(np.square(np.subtract(truth, predictions)))),
    }
