"""KTO with chunk updates, and with one copy of the model."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import TrainingArguments
from trl import KTOConfig, KTOTrainer
from trl.trainer.utils import pad

from chunk_trl.data import kto_settings, prepare_kto
from chunk_trl.data.judged import reward_figures
from chunk_trl.data.layouts.columns import PAIR_PROMPTS
from chunk_trl.errors import InputError
from chunk_trl.planner.objective import KTO
from chunk_trl.trainers.arguments import ChunkArguments, as_config
from chunk_trl.trainers.dpo.scored_once import ScoredOnce, require_reference_settings
from chunk_trl.trainers.mixin import ChunkUpdateMixin
from chunk_trl.trainers.streams import EndlessStream

LOSS_TYPES = ("kto", "apo_zero_unpaired")
_TOKEN_COLUMNS = {"prompt_ids", "completion_ids", "label"}
_SIDE = ("input_ids", "attention_mask", "completion_mask")


@dataclass
class ChunkKTOConfig(ChunkArguments, KTOConfig):
    """TRL's `KTOConfig` with the fields of `ChunkArguments`."""

    objective_shape = replace(KTO, title="KTO", rate_factor=0.1)

    def __post_init__(self) -> None:
        super().__post_init__()
        # TRL would refuse these only once the model is loaded, or not at all.
        if self.loss_type not in LOSS_TYPES:
            raise InputError(f"loss_type is {self.loss_type!r}; use {' or '.join(LOSS_TYPES)}.")
        if not self.beta > 0:
            raise InputError(f"beta is {self.beta:g}, with which the desirable answers are not learned; try 0.1.")
        weights = self.desirable_weight, self.undesirable_weight
        if not (all(0 <= weight < torch.inf for weight in weights) and any(weights)):
            raise InputError(f"desirable_weight and undesirable_weight are {weights}; use numbers above 0.")
        if self.loss_type == "kto" and self.per_device_train_batch_size < KTO.fewest_rows:
            raise InputError(
                "KTO measures its KL term on a batch's prompts with each other's answers, so a batch of one row will "
                "not do. Set per_device_train_batch_size to 2 or more, or loss_type to apo_zero_unpaired."
            )
        if self.loss_type == "kto" and self.train_sampling_strategy != "sequential":
            raise InputError(
                f"train_sampling_strategy is {self.train_sampling_strategy}, and KTO's KL term needs the batches to "
                "stay as they were made. Drop it: the rows are shuffled once."
            )
        require_reference_settings(self)


class _TableKTOTrainer(ScoredOnce, KTOTrainer):
    _judged: list[tuple[Hashable, bool, float]] | None = None  # during an evaluation: prompt, verdict and reward

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """Adds the reward's accuracy and margin. TRL has no accuracy, and a margin only within each batch."""
        self._judged = []
        try:
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
            figures = reward_figures(self._judged)
        finally:
            self._judged = None
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in figures.items()})
        return output

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = self._with_reference(inputs)
        if self._judged is None:
            return super().compute_loss(model, inputs, *args, **kwargs)
        scores: list[float] = []

        def noting_scores(**batch: Any) -> Any:
            outputs = model(**batch)
            if batch.get("fused_lm_head"):  # the mismatched answers come first, and the rows' own last
                scores[:] = outputs.log_probs[:, 1 - batch["input_ids"].shape[1] :].sum(1).tolist()
            return outputs

        loss = super().compute_loss(noting_scores, inputs, *args, **kwargs)
        if (reference := inputs.get("ref_logps")) is None and not self._is_vision_dataset:
            reference = self.compute_ref_log_probs(self.ref_model or self.model, inputs)[0]
        if reference is not None:
            lengths = (inputs["attention_mask"] - inputs["completion_mask"]).sum(1).tolist()
            prompts = (hash(tuple(ids[:end])) for ids, end in zip(inputs["input_ids"].tolist(), lengths, strict=True))
            rewards = (self.beta * (mine - theirs) for mine, theirs in zip(scores, reference.tolist(), strict=True))
            rows = list(zip(prompts, inputs["label"].bool().tolist(), rewards, strict=True))
            self._judged += self.accelerator.gather_for_metrics(rows, use_gather_object=True)
        return loss

    def _as_pairs(self, batch: Any) -> Any:
        """A row's second answer is the mismatched one of the KL term. Without that term it is the first again."""
        fill = {name: (self._tokenizer.pad_token_id or 0) * (name == "input_ids") for name in _SIDE}
        return {name: pad([*batch[name], *batch.get(f"KL_{name}", batch[name])], fill[name]) for name in _SIDE}

    def _reference_columns(self, own: Tensor, mismatched: Tensor) -> dict[str, Tensor]:
        return {"ref_logps": own, "ref_KL_logps": mismatched}

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: TrainingArguments, dataset_name: str) -> Any:
        first = next(iter(dataset), None)
        if first is None:
            raise InputError(f"The {dataset_name} data holds no row.")
        if first.keys() >= {*_TOKEN_COLUMNS, "KL_completion_ids"}:
            return dataset
        if not first.keys() >= _TOKEN_COLUMNS:
            # TRL would take a prompt under another name, such as `instruction`, for no prompt at all.
            is_pair = {"chosen", "rejected"} <= first.keys() and ("prompt" in first or not first.keys() & PAIR_PROMPTS)
            if is_pair or (first.keys() >= {"prompt", "completion"} and isinstance(first.get("label"), bool)):
                return super()._prepare_dataset(dataset, processing_class, args, dataset_name)
            dataset = self._read_layout(prepare_kto, dataset, self._tokenizer, **kto_settings(args))
        # Held-out rows too: the two answers of a pair follow each other, and would be no mismatch.
        dataset = dataset.shuffle(seed=args.seed)
        if not self.calculate_KL:
            return dataset
        return dataset.map(_with_mismatched_answers, batched=True, batch_size=args.per_device_train_batch_size)


class OneModelKTOTrainer(EndlessStream, _TableKTOTrainer):
    """Scores the rows once with the starting weights, so that no second model is needed."""


class ChunkKTOTrainer(ChunkUpdateMixin, OneModelKTOTrainer):
    """TRL's `KTOTrainer`, training every weight one chunk at a time, with no second model in memory.

    The constructor scores the rows with the model as it is given, or with `ref_model`. Those scores are the reference
    from then on, and every checkpoint carries them.

    ```python
    trainer = ChunkKTOTrainer("outputs/sft", args=ChunkKTOConfig("outputs/kto", chunk_num=8), train_dataset=rows)
    trainer.train()
    trainer.save_model()
    ```
    """

    def __init__(
        self, model: Any, ref_model: Any = None, args: TrainingArguments | None = None, *others: Any, **kwargs: Any
    ) -> None:
        if isinstance(ref_model, TrainingArguments):
            raise InputError("The second parameter is ref_model, as in TRL's KTOTrainer. Pass the config as args=.")
        if not (isinstance(args, ChunkArguments) and isinstance(args, KTOConfig)):
            args = as_config(args, ChunkKTOConfig, model, "KTO")
        super().__init__(model, ref_model, args, *others, **kwargs)


def _with_mismatched_answers(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Each row gets the answer of the row before it, as in TRL."""
    answers = batch["completion_ids"]
    return {"KL_completion_ids": answers[-1:] + answers[:-1]}
