"""A causal model on one of the suite's tasks: it trains on the right answer, and is scored on candidates or text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from chunk_trl.data.arguments import flag
from chunk_trl.data.readers.records import Broken, Reading, Record
from chunk_trl.data.sources.locate import Part
from chunk_trl.data.tokenize.encoding import IGNORED
from chunk_trl.tasks.answers import answer_scores, compare_drop
from chunk_trl.tasks.readers.rows import Row
from chunk_trl.tasks.readers.squad import read_questions
from chunk_trl.tasks.sequences import SequenceArguments, SequenceTask
from chunk_trl.tasks.suite import COLUMNS, SUITE
from chunk_trl.tasks.task import Example, Feature, Frame, Purpose, known_task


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
