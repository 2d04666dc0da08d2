"""What a few training rows say about a run: how many tokens a step learns from, and how new they are to the model."""

import math
from itertools import islice
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from transformers import Trainer

from chunk_trl.data.image_batches import SHOWN, Shown, without_pixels
from chunk_trl.data.tokenize.encoding import IGNORED
from chunk_trl.models.precision import fp32_products
from chunk_trl.trainers.distributed.parallel import from_first_process

SAMPLED_ROWS = 64
SCORED_TOKENS = 500
SCORED_IMAGES = 8


class DataSample:
    """Rows from all over the training set, or a stream's first, each collated as a batch of its own."""

    def __init__(self, trainer: Trainer) -> None:
        self._model, self._args = trainer.model, trainer.args
        with torch.random.fork_rng([]):  # a collator may draw masks
            collate = without_pixels(trainer.data_collator)
            batches = [collate([row]) for row in _rows(trainer.train_dataset) if "input_ids" in row]
        labelled = [batch for batch in batches if batch.get("labels") is not None]
        self._vision = getattr(trainer, "vision", None)
        labelled = [batch | {SHOWN: batch[SHOWN].pictures} if self._vision else batch for batch in labelled]
        self._batches = from_first_process(trainer, lambda: labelled)  # under ZeRO-3 all must make the same passes

    def supervised_tokens(self) -> float | None:
        """In one optimizer step. None if the rows do not tell."""
        if not self._batches:
            return None
        args, count = self._args, sum(int((batch["labels"] != IGNORED).sum()) for batch in self._batches)
        rows_per_step = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        return count / len(self._batches) * rows_per_step

    def surprise(self) -> float | None:
        """The model's loss over that of guessing each token by its frequency: near 1 in a language that it lacks.

        The loss alone would not do, since it is low wherever a tokenizer cuts text into small pieces.
        """
        targets = [batch["labels"][:, 1:] for batch in self._batches]
        targets = [labels[labels != IGNORED] for labels in targets]
        if not any(map(len, targets)):
            return None
        counts = torch.cat(targets).unique(return_counts=True)[1]
        entropy = float(torch.special.entr(counts / counts.sum()).sum())
        loss = self._loss([len(labels) for labels in targets])
        return loss / entropy if entropy and math.isfinite(loss) else None

    @torch.no_grad()
    def _loss(self, counts: list[int]) -> float:
        modes = {module: module.training for module in self._model.modules()}
        total, scored, images = 0.0, 0, 0
        self._model.eval()
        try:
            for batch, count in zip(self._batches, counts, strict=True):
                if count and scored < SCORED_TOKENS and images < SCORED_IMAGES:
                    inputs = {name: _to(value, self._args.device) for name, value in batch.items()}
                    if self._vision:
                        images += len((pictures := inputs.pop(SHOWN))[0])
                        inputs |= Shown(self._vision, pictures).inputs(inputs["input_ids"])
                    with fp32_products(self._model):
                        total += count * float(self._model(**inputs, use_cache=False).loss)
                    scored += count
        finally:
            for module, training in modes.items():
                module.training = training
        return total / scored


def _rows(rows: Any) -> list[dict[str, Any]]:
    if isinstance(rows, IterableDataset):
        return list(islice(rows, SAMPLED_ROWS))
    if not (isinstance(rows, Dataset) and len(rows) and "input_ids" in rows.column_names):
        return []
    return [rows[index] for index in range(0, len(rows), math.ceil(len(rows) / SAMPLED_ROWS))]


def _to(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, torch.Tensor) else value
