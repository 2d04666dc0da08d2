"""Find the span of a context that answers a question, through windows that slide over a long context."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from chunk_trl.data.readers.records import BadRow, Broken, Reading, Record, quoted
from chunk_trl.data.sources.locate import Part
from chunk_trl.errors import InputError
from chunk_trl.flag import flag
from chunk_trl.tasks.answers import answer_scores
from chunk_trl.tasks.readers import squad
from chunk_trl.tasks.readers.rows import Row
from chunk_trl.tasks.task import Example, Feature, Frame, Purpose, Task, TaskArguments, require_few_windows

_LONGEST_QUESTION = 64


@dataclass
class ExtractionArguments(TaskArguments):
    doc_stride: int | None = flag("Tokens that two windows share. Unset: 128, or a third of a short window.")
    max_answer_length: int = flag("Most tokens in a predicted answer.", 30)
    version_2_with_negative: bool | None = flag("Whether 'no answer' is an answer. Unset: if the data has any.")
    null_score_diff_threshold: float = flag("How far 'no answer' must outscore the best span to be chosen.", 0.0)


class Extraction(Task):
    arguments = ExtractionArguments
    metrics = ("exact_match", "f1")
    roles = ("context", "question", "answers")
    columns = squad.COLUMNS

    def __init__(self, args: ExtractionArguments, frame: Frame) -> None:
        super().__init__(args, frame)
        self._limit = frame.limit(args.max_length or 384)
        self._room = self._limit - self.tokenizer.num_special_tokens_to_add(pair=True)
        self._stride = min(128, self._room // 3) if args.doc_stride is None else args.doc_stride
        self._question_limit = min(_LONGEST_QUESTION, self._room // 2, self._room - self._stride - 4)
        if self._question_limit < 4:
            raise InputError(
                f"Windows of {self._limit} tokens that share {self._stride} have no room for a question and new text. "
                "Raise --max_length, or lower --doc_stride."
            )

    def records(self, part: Part, reading: Reading) -> Iterator[Record | Broken]:
        return squad.read_questions(part, reading)

    def parse(self, row: Row) -> Iterator[Example]:
        question, context, answers = row.text("question"), row.text("context", "passage"), squad.answers_of(row)
        require_few_windows((question, context))
        if answers:
            answers = (self._located(answers[0], context), *answers[1:])
        yield Example(row.place, (question.strip(), context), answers, row.id)

    def _located(self, answer: squad.Answer, context: str) -> squad.Answer:
        text, given = answer.text.strip(), answer.start or 0
        if answer.start is not None and context.startswith(answer.text, given):
            return squad.Answer(text, context.index(text, given))
        pattern = r"\s+".join(map(re.escape, text.split()))  # The context may have other kinds of space.
        starts = {match.start(): match[0] for match in re.finditer(pattern, context)}
        if not starts:
            raise BadRow(f"the answer {quoted(text)} is not in its context; an answer must be a span of it")
        self.remarks["answer_start is missing or wrong, so the answer's nearest place is taken"] += 1
        nearest = min(starts, key=lambda start: abs(start - given))
        return squad.Answer(starts[nearest], nearest)

    def group(self, example: Example) -> Any:
        return example.inputs[1]

    def settle(self, train: Sequence[Example], held_out: Sequence[Example]) -> None:
        if train and not any(example.target for example in train):
            raise InputError("No training question has an answer, so there is nothing to learn. Check the answers.")
        self._abstains = self.args.version_2_with_negative
        if self._abstains is None:
            self._abstains = any(not example.target for example in (*train, *held_out))

    def encode(self, examples: Sequence[Example], purpose: Purpose) -> Iterator[Feature]:
        encoded = self.tokenizer(
            self._questions(examples),
            [example.inputs[1] for example in examples],
            truncation="only_second",
            max_length=self._limit,
            stride=self._stride,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        owners, offsets = encoded.pop("overflow_to_sample_mapping"), encoded.pop("offset_mapping")
        unseen = {number for number, example in enumerate(examples) if example.target and purpose != "predict"}
        for window, owner in enumerate(owners):
            inside = [position for position, part in enumerate(encoded.sequence_ids(window)) if part == 1]
            first = self.frame.shift + (inside[0] if inside else 0)
            spans = np.array([offsets[window][position] for position in inside], dtype=np.int32).reshape(-1, 2)
            inputs = {name: column[window] for name, column in encoded.items()}
            if purpose != "predict":
                target = examples[owner].target
                tokens = _tokens_of(target[0], spans) if target else None
                unseen -= {owner} if tokens else set()
                ends = [first + token for token in tokens] if tokens else [self.frame.shift] * 2
                inputs["start_positions"], inputs["end_positions"] = ends
            yield Feature(owner, inputs, (first, spans))
        self.remarks["no window holds the whole answer; raise --doc_stride or --max_length"] += len(unseen)

    def _questions(self, examples: Sequence[Example]) -> list[str]:
        questions, limit = [example.inputs[0] for example in examples], self._question_limit
        offsets = self.tokenizer(questions, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        self.remarks[f"the question is cut to {limit} tokens"] += sum(len(spans) > limit for spans in offsets)
        return [q[: spans[limit][0]] if len(spans) > limit else q for q, spans in zip(questions, offsets, strict=True)]

    def reduce(self, logits: Any, labels: Any) -> Any:
        return torch.stack(logits[:2], dim=-1).float()

    def decode(self, example: Example, outputs: list[tuple[Any, Any]]) -> str:
        best, text = -np.inf, ""
        for (first, spans), logits in outputs:
            starts, ends = logits[first : first + len(spans)].T
            for extra in range(min(self.args.max_answer_length, len(spans))):
                scores = starts[: len(spans) - extra] + ends[extra:]
                if scores[start := scores.argmax()] > best:
                    best, text = scores[start], example.inputs[1][spans[start, 0] : spans[start + extra, 1]]
        # Every window without the answer is taught to say "none", so only the least sure one has a say.
        none = min(logits[self.frame.shift].sum() for _, logits in outputs)
        return "" if self._abstains and none - best > self.args.null_score_diff_threshold else text.strip()

    def score(self, examples: Sequence[Example], predictions: Sequence[Any]) -> dict[str, float]:
        accepted = [[answer.text for answer in example.target] for example in examples]
        scores = answer_scores(predictions, accepted)
        unanswerable = [prediction for prediction, answers in zip(predictions, accepted, strict=True) if not answers]
        if 0 < len(unanswerable) < len(examples):
            answerable = [prediction for prediction, answers in zip(predictions, accepted, strict=True) if answers]
            scores["has_answer_f1"] = answer_scores(answerable, filter(None, accepted))["f1"]
            scores["no_answer_accuracy"] = unanswerable.count("") / len(unanswerable)
        return scores


def _tokens_of(answer: Any, spans: np.ndarray) -> tuple[int, int] | None:
    """The first and last of a window's context tokens that make up the answer, if it has all of them."""
    start, end = answer.start, answer.start + len(answer.text)
    touched = np.flatnonzero((spans[:, 1] > start) & (spans[:, 0] < end))
    if not len(touched) or spans[0, 0] > start or spans[-1, 1] < end:
        return None
    return int(touched[0]), int(touched[-1])
