"""Take any task from the flags to tokenized splits, before a weight is loaded, and pad their features into batches."""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets import Dataset, concatenate_datasets
from torch.nn.utils.rnn import pad_sequence

from chunk_trl.data.arguments import DataArguments
from chunk_trl.data.inspection import rows
from chunk_trl.data.sources.selection import check_size, choose_held_out
from chunk_trl.data.tokenize.encoding import IGNORED
from chunk_trl.errors import InputError
from chunk_trl.tasks.readers.examples import ExampleReader, find_sources
from chunk_trl.tasks.task import Example, Purpose, Task, require_libraries

_BLOCK = 1000  # examples tokenized at a time; Python's lists take ten times the room of Arrow's


class Split:
    """Examples with their features. `dataset` is for a trainer, and `decode` reads what that trainer predicts."""

    def __init__(self, task: Task, examples: Sequence[Example], purpose: Purpose) -> None:
        self.task, self.examples = task, examples
        self._sources: list[tuple[int, Any]] = []
        blocks = []
        for start in range(0, len(examples), _BLOCK):
            features = list(task.encode(examples[start : start + _BLOCK], purpose))
            if purpose != "train":
                # Longest first: batches then need little padding, and one that cannot fit in memory fails at once.
                features.sort(key=lambda feature: -len(feature.inputs["input_ids"]))
                self._sources += [(start + feature.example, feature.guide) for feature in features]
            blocks.append(Dataset.from_list([feature.inputs for feature in features]))
        self.dataset = concatenate_datasets(blocks)

    def decode(self, outputs: Any) -> list[Any]:
        """One prediction for each example, in their order."""
        if isinstance(outputs, list):  # --eval_do_concat_batches false
            outputs = [output for batch in outputs for output in batch]
        found: list[list[tuple[Any, Any]]] = [[] for _ in self.examples]
        # Several processes may have filled up their last batches with rows from the start.
        for (example, guide), output in zip(self._sources, outputs[: len(self._sources)], strict=True):
            found[example].append((guide, output))
        return [self.task.decode(example, each) for example, each in zip(self.examples, found, strict=True)]


@dataclass(frozen=True)
class TaskData:
    """`variants` are further held-out sets, by name, that are scored once at the end."""

    train: Split | None
    held_out: Split | None
    variants: dict[str, Split]
    predict: Split | None
    summary: str


def prepare(
    task: Task, data: DataArguments, *, trains: bool, scores: bool, predicts: bool, share: float | None, seed: int
) -> TaskData:
    """`share` is how much of the training data to hold out, where no other data is."""
    require_libraries(task)
    check_size(share, data.eval_dataset_name)
    args, reader = task.args, ExampleReader(task, data)
    sources = find_sources(task, data, reader.reading, trains=trains)
    train = reader.answered(reader.read(sources.train, args.max_train_samples), sources.train) if trains else []

    held_out, unanswered = {}, []
    for variant, parts in sources.held_out.items() if not (share and trains) else ():
        examples = reader.read(parts, args.max_eval_samples if scores else args.max_predict_samples)
        if not scores or (sources.guessed and not any(example.target for example in examples)):
            unanswered += examples
        else:
            held_out[variant] = reader.answered(examples, parts)
    given = held_out.pop(next(iter(held_out)), []) if held_out else []
    trained = set(map(_question, train))
    main = _untrained(given, trained)
    held_out = {variant: left for variant, examples in held_out.items() if (left := _untrained(examples, trained))}
    if train and scores and not main:
        train, main = _set_aside(task, train, share, seed)
        main = main[: args.max_eval_samples]

    wanted = []
    if predicts:
        wanted = reader.read(sources.predict, args.max_predict_samples)
        wanted = wanted if sources.predict else (given or main or unanswered)[: args.max_predict_samples]
        if not wanted:
            raise InputError("--do_predict has no rows to predict. Give them with --predict_dataset_name.")
    reader.require_renames_seen()
    if reader.skipped:
        warnings.warn(f"Skipped {rows(len(reader.skipped))}. The first is {reader.skipped[0]}.", stacklevel=1)

    task.settle(train, [example for examples in (main, *held_out.values()) for example in examples])
    training = Split(task, train, "train") if train else None
    scored = Split(task, main, "score") if main else None
    variants = {variant: Split(task, examples, "score") for variant, examples in held_out.items()}
    predicted = scored if wanted and wanted == main else Split(task, wanted, "predict") if wanted else None

    counts = {"to train on": training, "held out": scored, **variants, "to predict": predicted}
    lines = ["Data: " + "; ".join(f"{_size(split)} {role}" for role, split in counts.items() if split) + "."]
    if task.labels and len(task.labels) > 1:
        lines.append(f"Labels: {', '.join(task.labels[:40])}{', ...' * (len(task.labels) > 40)}.")
    elif task.labels and "mse" in task.metrics:
        lines.append("Labels: numbers, for regression. If they are classes, add --problem_type classification.")
    lines += [f"Note: {note}" for note in reader.notes()]
    lines += [f"Note: in {rows(count)}, {remark}." for remark, count in task.remarks.items() if count]
    return TaskData(training, scored, variants, predicted, "\n".join(lines))


def _question(example: Example) -> tuple[str, ...]:
    """What the model is given, white space apart."""
    return tuple(" ".join(text.split()) for text in (*example.inputs, *example.choices))


def _untrained(examples: list[Example], trained: set[tuple[str, ...]]) -> list[Example]:
    left = [example for example in examples if _question(example) not in trained]
    if shared := len(examples) - len(left):
        warnings.warn(f"Held-out data: {rows(shared)} also in the training data, and so not scored.", stacklevel=1)
    return left


def _set_aside(task: Task, examples: list[Example], share: float | None, seed: int) -> tuple[list[Example], ...]:
    digests = b"".join(hashlib.blake2b(ascii(task.group(e)).encode(), digest_size=8).digest() for e in examples)
    aside = choose_held_out(np.frombuffer(digests, dtype="<i8"), share, seed)
    return tuple([e for e, chosen in zip(examples, aside, strict=True) if chosen == side] for side in (False, True))


def _size(split: Split) -> str:
    more = f" ({len(split.dataset):,} sequences)" if len(split.dataset) != len(split.examples) else ""
    return rows(len(split.examples)) + more


@dataclass(frozen=True)
class Collator:
    """Pads on the right, whatever the tokenizer prefers, so that a feature's positions stay what they were.

    With `trims_logits`, a causal model computes no logits for the prompt tokens that come before every answer.
    `decoder_inputs` makes them from the labels, which Trainer keeps from the model when it smooths them.
    """

    pad_token_id: int
    trims_logits: bool = False
    decoder_inputs: Callable[[torch.Tensor], torch.Tensor] | None = None

    def __call__(self, features: list[dict[str, Any]]) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for name, first in features[0].items():
            if isinstance(first, list):
                padding = {"input_ids": self.pad_token_id, "labels": IGNORED}.get(name, 0)
                rows = [torch.tensor(feature[name], dtype=torch.long) for feature in features]
                batch[name] = pad_sequence(rows, batch_first=True, padding_value=padding)
            else:
                batch[name] = torch.tensor([feature[name] for feature in features])
        if self.trims_logits and "labels" in batch:
            first_answer = int((batch["labels"] != IGNORED).any(0).int().argmax())
            batch["labels"] = batch["labels"][:, max(first_answer - 1, 0) :].contiguous()
            batch["logits_to_keep"] = batch["labels"].shape[1]
        if self.decoder_inputs and "labels" in batch:
            batch["decoder_input_ids"] = self.decoder_inputs(batch["labels"])
        return batch
