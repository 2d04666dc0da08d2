"""Pad the features of any task into a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from chunk_trl.data.tokenize.encoding import IGNORED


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
