"""TRL's `DPOTrainer` with a table for its reference."""

from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor
from transformers import TrainingArguments
from trl import DPOTrainer

from chunk_trl.data import dpo_settings, prepare_dpo
from chunk_trl.data.layouts.columns import PAIR_PROMPTS
from chunk_trl.errors import InputError
from chunk_trl.trainers.dpo.pairs import drop_useless_pairs
from chunk_trl.trainers.dpo.scored_once import ScoredOnce
from chunk_trl.trainers.streams import EndlessStream

_TOKEN_COLUMNS = {"prompt_ids", "chosen_ids", "rejected_ids"}


class _TableDPOTrainer(ScoredOnce, DPOTrainer):
    _answer_length: float | None = None  # the mean of the step's chosen answers, where the loss has an sft term
    loss_weights: list[float]
    _pairs_per_batch: tuple[int, ...] = ()

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """Adds the reward's accuracy and margin over pairs. TRL's are over batches, of which the last may be short."""
        self._pairs_per_batch = ()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if sizes := self._pairs_per_batch:
            for ours, trls in (("reward_accuracy", "rewards/accuracies"), ("reward_margin", "rewards/margins")):
                means = self._metrics["eval"][trls][-len(sizes) :]
                total = sum(mean * size for mean, size in zip(means, sizes, strict=True))
                output.metrics[f"{metric_key_prefix}_{ours}"] = total / sum(sizes)
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = torch.ones(len(inputs["input_ids"]) // 2, device=self.args.device)
        self._pairs_per_batch += (len(self.accelerator.gather_for_metrics(pairs)),)
        return super().prediction_step(model, inputs, *args, **kwargs)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # Noise that is drawn for a row would be drawn once for both prompts.
        if self._pass and self.args.disable_dropout and not self.args.neftune_noise_alpha:
            model = self._sharing(model, self.model)
        weights = self.loss_weights
        if self._answer_length and self.model.training:
            # TRL's sft loss is a mean over a micro-batch's tokens. This makes it one over the step's.
            scale = _chosen_tokens(inputs) / (len(inputs["input_ids"]) // 2) / self._answer_length
            self.loss_weights = [
                w * scale if name == "sft" else w for name, w in zip(self.loss_types, weights, strict=True)
            ]
        try:
            return super().compute_loss(model, self._with_reference(inputs), *args, **kwargs)
        finally:
            self.loss_weights = weights

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, items = super().get_batch_samples(*args, **kwargs)
        if self._pass and batches and "sft" in self.loss_types:
            counts = [(_chosen_tokens(batch), len(batch["input_ids"]) // 2) for batch in batches]
            tokens, pairs = map(sum, zip(*gather_object(counts), strict=True))
            self._answer_length = tokens / pairs
        return batches, items

    def _reference_columns(self, chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
        return {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: TrainingArguments, dataset_name: str) -> Any:
        first, count = next(iter(dataset), None), len(dataset) if isinstance(dataset, Dataset) else None
        if first is None:
            raise InputError(f"The {dataset_name} data holds no pair.")
        if not first.keys() >= _TOKEN_COLUMNS:
            # TRL would take a prompt under another name, such as `instruction`, for no prompt at all.
            has_other_prompt = "prompt" not in first and not first.keys().isdisjoint(PAIR_PROMPTS)
            if has_other_prompt or not first.keys() >= {"chosen", "rejected"}:
                dataset = self._read_layout(prepare_dpo, dataset, self._tokenizer, **dpo_settings(args))
            else:
                dataset = super()._prepare_dataset(dataset, processing_class, args, dataset_name)
        return drop_useless_pairs(dataset, dataset_name, count, args.max_length, args.truncation_mode == "keep_end")


class OneModelDPOTrainer(EndlessStream, _TableDPOTrainer):
    """Scores the pairs once with the starting weights, so that no second model is needed, and each prompt once."""


def _chosen_tokens(batch: Any) -> int:
    return int(batch["completion_mask"].chunk(2)[0][:, 1:].sum())
