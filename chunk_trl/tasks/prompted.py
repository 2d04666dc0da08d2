"""The prompted tasks: a causal model trains on the right answer, and is scored on candidates or on its text.

Each task's rows, as the Hub and as its authors publish them, are made into a prompt and answers.

The prompts are model-written. An example's inputs are a `Prompt`, and its target is every accepted answer.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from chunk_trl.data.readers.records import BadRow, Broken, Reading, Record, quoted
from chunk_trl.data.sources.locate import Part
from chunk_trl.data.tokenize.encoding import IGNORED
from chunk_trl.flag import flag
from chunk_trl.tasks.answers import SPAN_SEPARATOR, answer_scores, compare_drop
from chunk_trl.tasks.labels import as_text, label_name
from chunk_trl.tasks.readers import squad
from chunk_trl.tasks.readers.rows import Row, member
from chunk_trl.tasks.readers.squad import read_questions
from chunk_trl.tasks.sequences import SequenceArguments, SequenceTask
from chunk_trl.tasks.task import Example, Feature, Frame, Purpose, known_task

COLUMNS = squad.COLUMNS.union(
    ("sentence", "sentence1", "sentence2", "premise", "hypothesis", "text", "span1_text", "span2_text", "target"),
    ("word", "paragraph", "choice1", "choice2", "query", "entities", "qas", "answers_spans", "label"),
)
_FALSE_TRUE, _NO_YES = ("false", "true"), ("No", "Yes")


def _choice(row: Row, prompt: Sequence[str], label: Any, names: Sequence[str], choices: Sequence[str]) -> Example:
    name = label_name(label, names)
    return Example(row.place, tuple(prompt), name and (choices[names.index(name)],), row.id, tuple(choices))


def _yes_or_no(row: Row, passage: str, question: str, label: Any) -> Example:
    return _choice(row, ("", passage, f"\nQuestion: {question} Yes or No?\nAnswer:"), label, _FALSE_TRUE, _NO_YES)


def _sst2(row: Row) -> Iterator[Example]:
    names = ("negative", "positive")
    yield _choice(
        row, ("Review: ", row.text("sentence", "text").strip(), "\nSentiment:"), row.get("label"), names, names
    )


def _inference(row: Row, names: Sequence[str], choices: Sequence[str], options: str) -> Example:
    question = f'\nQuestion: Does it follow that "{row.text("hypothesis", "sentence2")}"? {options}?\nAnswer:'
    return _choice(row, ("", row.text("premise", "sentence1"), question), row.get("label"), names, choices)


def _rte(row: Row) -> Iterator[Example]:
    yield _inference(row, ("entailment", "not_entailment"), ("Yes", "No"), "Yes or No")


def _cb(row: Row) -> Iterator[Example]:
    yield _inference(row, ("entailment", "contradiction", "neutral"), ("Yes", "No", "Maybe"), "Yes, No or Maybe")


def _boolq(row: Row) -> Iterator[Example]:
    yield _yes_or_no(row, row.text("passage"), row.text("question").rstrip("? ") + "?", row.get("label", "answer"))


def _wsc(row: Row) -> Iterator[Example]:
    spans = row.get("target")
    noun, pronoun = (
        as_text(member(spans, name), name) if isinstance(spans, dict) else row.text(name)
        for name in ("span1_text", "span2_text")
    )
    yield _yes_or_no(row, row.text("text"), f'Does "{pronoun}" refer to {noun}?', row.get("label"))


def _wic(row: Row) -> Iterator[Example]:
    question = f'Does "{row.text("word")}" mean the same in both sentences?'
    yield _yes_or_no(row, f"{row.text('sentence1')}\n{row.text('sentence2')}", question, row.get("label"))


def _multirc(row: Row) -> Iterator[Example]:
    passage = row.get("passage")
    if isinstance(passage, dict):
        text = as_text(member(passage, "text"), "the passage")
        triples = [
            (member(question, "question"), member(answer, "text"), answer.get("label"))
            for question in member(passage, "questions", list)
            for answer in member(question, "answers", list)
        ]
    else:
        text = row.text("paragraph", "passage")
        triples = [(row.text("question"), row.require("answer") or "", row.get("label"))]
    for question, answer, label in triples:
        # A few of the published answers are empty.
        asked = f'{as_text(question, "the question")}\nIs "{as_text(str(answer).strip() or "-", "an answer")}" right?'
        yield _yes_or_no(row, text, asked, label)


def _copa(row: Row) -> Iterator[Example]:
    link = {"cause": " because", "effect": " so"}.get(row.text("question").strip().lower())
    if link is None:
        raise BadRow(f'the question should be "cause" or "effect", not {quoted(row.get("question"))}')
    texts = [row.text(name).strip() for name in ("choice1", "choice2")]
    choices = [text if text.startswith(("I ", "I'")) else text[0].lower() + text[1:] for text in texts]
    yield _choice(row, ("", row.text("premise").rstrip(". "), link), row.get("label"), ("choice1", "choice2"), choices)


def _record(row: Row) -> Iterator[Example]:
    passage = row.get("passage")
    if isinstance(passage, dict):
        text = as_text(member(passage, "text"), "the passage")
        spans = member(passage, "entities", list)
        entities = [text[member(span, "start", int) : member(span, "end", int) + 1] for span in spans]
        queries = [
            (member(qa, "query"), [member(answer, "text") for answer in qa.get("answers") or ()], qa.get("idx"))
            for qa in member({"qas": row.get("qas")}, "qas", list)
        ]
    else:
        text, entities = row.text("passage"), _texts(row.structure("entities"), "entities")
        queries = [(row.text("query"), _texts(row.structure("answers"), "answers"), row.id)]
    choices = tuple(dict.fromkeys(_texts(entities, "entities")))
    if not choices:
        raise BadRow("the passage has no entities to choose from")
    for query, answers, number in queries:
        question = f"\nFill in the blank: {as_text(query, 'the query').replace('@placeholder', '____')}\nAnswer:"
        prompt = ("", text.replace("@highlight\n", "- "), question)
        yield Example(row.place, prompt, tuple(_texts(answers, "answers")) or None, number, choices)


def _reading(row: Row, answers: Sequence[str] | None) -> Example:
    prompt = ("", row.text("context", "passage").strip(), f"\nQuestion: {row.text('question').strip()}\nAnswer:")
    return Example(row.place, prompt, tuple(answer.strip() for answer in answers or ()) or None, row.id)


def _squad(row: Row) -> Iterator[Example]:
    yield _reading(row, [answer.text for answer in squad.answers_of(row) or ()])


def _drop(row: Row) -> Iterator[Example]:
    if spans := row.structure("answers_spans"):  # the Hub's copy has put all its annotators' spans in one list
        yield _reading(row, _texts(member(spans, "spans"), "spans"))
    else:
        given = [row.get("answer"), *(row.get("validated_answers") or ())]
        yield _reading(row, [text for answer in given if (text := _drop_answer(answer))])


def _drop_answer(answer: Any) -> str:
    if not isinstance(answer, dict):
        return as_text(answer, "the answer") if answer else ""
    date = member(answer, "date", dict) if answer.get("date") else {}
    dated = " ".join(str(date[part]) for part in ("day", "month", "year") if date.get(part))
    return str(answer.get("number", "")) or SPAN_SEPARATOR.join(_texts(answer.get("spans"), "spans")) or dated


def _texts(value: Any, what: str) -> list[str]:
    if not isinstance(value, list | None):
        raise BadRow(f"the {what} should be a list, but are {quoted(value)}")
    return [as_text(each, f"one of the {what}") for each in value or () if each != ""]


@dataclass(frozen=True)
class SuiteTask:
    parse: Callable[[Row], Iterator[Example]]
    hub: tuple[str, str | None]
    metrics: tuple[str, ...] = ("accuracy",)
    generates: bool = False


_SUPER_GLUE = "aps/super_glue"
_ANSWER_METRICS = ("exact_match", "f1")
SUITE = {
    "sst2": SuiteTask(_sst2, ("nyu-mll/glue", "sst2")),
    "rte": SuiteTask(_rte, (_SUPER_GLUE, "rte")),
    "cb": SuiteTask(_cb, (_SUPER_GLUE, "cb"), ("accuracy", "f1")),
    "boolq": SuiteTask(_boolq, (_SUPER_GLUE, "boolq")),
    "wsc": SuiteTask(_wsc, (_SUPER_GLUE, "wsc.fixed")),
    "wic": SuiteTask(_wic, (_SUPER_GLUE, "wic")),
    "multirc": SuiteTask(_multirc, (_SUPER_GLUE, "multirc"), ("accuracy", "f1", "exact_match")),
    "copa": SuiteTask(_copa, (_SUPER_GLUE, "copa")),
    "record": SuiteTask(_record, (_SUPER_GLUE, "record"), _ANSWER_METRICS),
    "squad": SuiteTask(_squad, ("rajpurkar/squad", None), _ANSWER_METRICS, generates=True),
    "drop": SuiteTask(_drop, ("ucinlp/drop", None), _ANSWER_METRICS, generates=True),
}


@dataclass(frozen=True)
class Chosen:
    """The likeliest candidate, and the summed loss and the tokens of the right one."""

    text: str
    loss: float
    tokens: float


@dataclass
class PromptedArguments(SequenceArguments):
    task_name: str | None = flag("sst2, rte, cb, boolq, wsc, wic, multirc, copa, record, squad or drop.")


class Prompted(SequenceTask):
    arguments = PromptedArguments
    columns = COLUMNS
    libraries = ("sklearn",)

    def __init__(self, args: PromptedArguments, frame: Frame) -> None:
        super().__init__(args, frame)
        self.name = known_task(args.task_name, SUITE)
        self._suite = SUITE[self.name]
        self.metrics, self.generates = self._suite.metrics, self._suite.generates
        self.roles = (*sorted(COLUMNS), "answers" if self.generates or self.name == "record" else "label")

    @staticmethod
    def published(args: Any) -> tuple[str, str | None] | None:
        return SUITE[known_task(args.task_name, SUITE)].hub

    def records(self, part: Part, reading: Reading) -> Iterator[Record | Broken]:
        return read_questions(part, reading) if self.generates else part.read(reading)

    def parse(self, row: Row) -> Iterator[Example]:
        return self._suite.parse(row)

    def group(self, example: Example) -> Any:
        return example.inputs[1]

    def encode(self, examples: Sequence[Example], purpose: Purpose) -> Iterator[Feature]:
        ranks = purpose != "train" and not self.generates
        pairs = [
            (number, answer)
            for number, example in enumerate(examples)
            for answer in (example.choices if ranks else (example.target or [""])[:1])
        ]
        answers = [f" {answer}" for _, answer in pairs] if ranks or purpose != "predict" else None
        encoded = self.sequences([examples[number].inputs for number, _ in pairs], answers, end=not ranks)
        for (number, answer), inputs in zip(pairs, encoded, strict=True):
            yield Feature(number, inputs, answer)

    def reduce(self, logits: Any, labels: Any) -> Any:
        """Each candidate's summed loss and its number of tokens."""
        if self.generates:
            return logits
        logits = super().reduce(logits, labels)[:, -labels.shape[1] : -1]  # virtual tokens come first
        answer = labels[:, 1:] != IGNORED
        losses = torch.zeros(answer.shape, device=logits.device)
        losses[answer] = cross_entropy(logits[answer].float(), labels[:, 1:][answer], reduction="none")
        return torch.stack([losses.sum(1), answer.sum(1)], dim=1)

    def decode(self, example: Example, outputs: list[tuple[Any, Any]]) -> Any:
        if self.generates:
            return self.generated_text(outputs[0][1]).partition("\n")[0].strip()
        losses = dict(outputs)
        # By the mean over its tokens, or the shortest candidate would nearly always win.
        best = min(example.choices, key=lambda choice: losses[choice][0] / max(losses[choice][1], 1))
        loss, tokens = next((losses[answer] for answer in example.target or () if answer in losses), (0, 0))
        return Chosen(best, float(loss), float(tokens))

    def shown(self, example: Example, prediction: Any) -> dict[str, Any]:
        if self.generates:
            return {"prediction": prediction}
        return {"prediction": prediction.text, "choice": example.choices.index(prediction.text)}

    def score(self, examples: Sequence[Example], predictions: Sequence[Any]) -> dict[str, float]:
        accepted = [example.target for example in examples]
        if self.generates:
            return answer_scores(predictions, accepted, compare_drop if self.name == "drop" else None)
        # This takes the place of Trainer's held-out loss, which would count the wrong candidates too.
        scores = {"loss": sum(each.loss for each in predictions) / max(sum(each.tokens for each in predictions), 1)}
        texts = [each.text for each in predictions]
        if self.name == "record":
            return scores | answer_scores(texts, accepted)
        truth = [answers[0] for answers in accepted]
        right = [text == answer for text, answer in zip(texts, truth, strict=True)]
        scores["accuracy"] = float(mean(right))
        if "f1" in self.metrics:
            from sklearn.metrics import f1_score

            judged = ["Yes"] if self.name == "multirc" else None
            scores["f1"] = float(f1_score(truth, texts, labels=judged, average="macro", zero_division=0))
        if self.name == "multirc":
            questions = [(example.inputs[1], example.inputs[2].partition('\nIs "')[0]) for example in examples]
            missed = {question for question, ok in zip(questions, right, strict=True) if not ok}
            scores["exact_match"] = 1 - len(missed) / len(set(questions))
        return scores
