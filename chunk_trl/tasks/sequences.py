"""Tokens for a prompt and its answer, for an encoder-decoder or a causal model, and text from generated tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from chunk_trl.data.row_limit import outlier_bound
from chunk_trl.data.tokenize.encoding import IGNORED
from chunk_trl.errors import InputError
from chunk_trl.flag import flag
from chunk_trl.tasks.task import Example, Frame, Task, TaskArguments

# What comes before the passage, the passage, and what follows it. Only the passage is cut to fit.
Prompt = Sequence[str]
_USUAL_TARGET = 64  # tokens
_BLOCK = 1000  # targets measured at a time


@dataclass
class SequenceArguments(TaskArguments):
    max_source_length: int = flag("Most tokens of a source or prompt.", 1024)
    max_target_length: int | None = flag("Most tokens of a target, trained or generated. Unset: the longest's.")


class SequenceTask(Task):
    def __init__(self, args: SequenceArguments, frame: Frame) -> None:
        super().__init__(args, frame)
        self._set_limits(args.max_target_length or _USUAL_TARGET)
        self._eos = self.tokenizer.eos_token_id
        if self._eos is None:
            raise InputError("The model's tokenizer has no end-of-text token, so generation could never stop.")
        if min(self.target_limit, self._source_limit) < 2:
            raise InputError("--max_length, --max_source_length or --max_target_length leaves no room for text.")

    def settle(self, train: Sequence[Example], held_out: Sequence[Example]) -> None:
        """With `--max_target_length` unset, make room for whole targets: one that is cut teaches no right end."""
        texts = self.frame.clipped((each.target[0] for each in (*train, *held_out) if each.target), _USUAL_TARGET)
        if self.args.max_target_length is None and texts:
            blocks = (texts[start : start + _BLOCK] for start in range(0, len(texts), _BLOCK))
            encoded = (ids for block in blocks for ids in self.tokenizer(block, verbose=False)["input_ids"])
            lengths = np.fromiter(map(len, encoded), int) + 2  # the stop token, and a space that may not merge
            usual = lengths[lengths <= outlier_bound(lengths, _USUAL_TARGET)]
            self._set_limits(max(_USUAL_TARGET, int(usual.max())))

    def _set_limits(self, target: int) -> None:
        args, apart = self.args, self.frame.encoder_decoder
        total = self.frame.limit(args.max_length or args.max_source_length + target)
        self.target_limit = min(target, total if apart else total // 2)
        self._source_limit = min(args.max_source_length, total if apart else total - self.target_limit)

    def sequences(self, prompts: Sequence[Prompt], answers: Sequence[str] | None, *, end: bool) -> Iterator[dict]:
        """`end` closes each answer with the end-of-text token."""
        passages = self.frame.clipped((prompt[1] for prompt in prompts), self._source_limit)
        prompts = [(prompt[0], passage, prompt[2]) for prompt, passage in zip(prompts, passages, strict=True)]
        answers = answers and self.frame.clipped(answers, self.target_limit)
        if self.frame.encoder_decoder:
            return self._apart(["".join(prompt) for prompt in prompts], answers)
        return self._joined(prompts, answers, end)

    def generated_text(self, tokens: Any) -> str:
        """Trainer pads predictions of unequal length with -100, which no tokenizer can decode."""
        new = [int(token) for token in tokens[self.frame.encoder_decoder :] if token >= 0]
        kept = list(takewhile(lambda token: token != self._eos, new))
        return self.tokenizer.decode(kept, skip_special_tokens=True).strip()

    def _apart(self, sources: list[str], answers: Sequence[str] | None) -> Iterator[dict]:
        encoded = self.tokenizer(sources, truncation=True, max_length=self._source_limit)["input_ids"]
        targets = None
        if answers:
            targets = self.tokenizer(text_target=list(answers), truncation=True, max_length=self.target_limit + 1)
        for number, ids in enumerate(encoded):
            labels = targets["input_ids"][number] if targets else []
            if labels and self._eos not in labels:
                labels = [*labels, self._eos]
            self._count_cuts(len(ids) == self._source_limit, len(labels) > self.target_limit)
            labels = labels[: self.target_limit]  # A target that is cut must not teach the model to stop there.
            yield {"input_ids": ids, "attention_mask": [1] * len(ids), **({"labels": labels} if targets else {})}

    def _joined(self, prompts: Sequence[Prompt], answers: Sequence[str] | None, end: bool) -> Iterator[dict]:
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        opening = probe["input_ids"][: [*probe["special_tokens_mask"], 0].index(0)]
        # In one piece, since the first token of an answer on its own may not be the one that follows a prompt.
        texts = ["".join(prompt) + (answers[number] if answers else "") for number, prompt in enumerate(prompts)]
        encoded = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for prompt, ids, offsets in zip(prompts, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            before, passage, asked = (
                sum(stop <= len("".join(prompt[:parts])) for _, stop in offsets) for parts in (1, 2, 3)
            )
            room = self._source_limit - len(opening)
            cut = min(max(asked - room, 0), passage - before)
            question = opening + (ids[: passage - cut] + ids[passage:asked])[-room:]
            answer = ids[asked:] + [self._eos] * (end and bool(answers))
            self._count_cuts(asked > room, len(answer) > self.target_limit)
            answer = answer[: self.target_limit]
            inputs = {"input_ids": question + answer, "attention_mask": [1] * (len(question) + len(answer))}
            yield inputs | ({"labels": [IGNORED] * len(question) + answer} if answers else {})

    def _count_cuts(self, source: bool, target: bool) -> None:
        self.remarks[f"the source is cut to {self._source_limit} tokens (--max_source_length, --max_length)"] += source
        self.remarks[f"the target is cut to {self.target_limit} tokens (--max_target_length)"] += target
