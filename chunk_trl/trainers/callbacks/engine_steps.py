"""Tells the chunk engine where the stock training loop is in a step."""

import warnings
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from chunk_trl.errors import RunError

MOST_DROPPED = 8  # steps in a row


def copies_weights(args: TrainingArguments) -> bool:
    """Whether the trainer reads `named_parameters()` as it goes: to move its reference model, or to send to vLLM."""
    return bool(getattr(args, "sync_ref_model", False) or getattr(args, "use_vllm", False))


def samples_answers(args: TrainingArguments) -> bool:
    """Whether the trainer learns from its model's own answers, as in GRPO, RLOO and distillation."""
    return hasattr(args, "max_completion_length")


class EngineSteps(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._scale: float | None = None
        self._dropped = 0

    def on_train_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        self._dropped = 0
        if engine := self.trainer._engine:
            engine.list_slots(False)
            if copies_weights(args) or samples_answers(args):  # the low-rank assist must then be in the weights
                engine.fold_steps = 1

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if engine := self.trainer._engine:
            self._scale = self._loss_scale()
            engine.begin_step(self.trainer._passes_in_step, self._scale)

    def on_pre_optimizer_step(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if engine := self.trainer._engine:
            engine.before_update()
            if self._scale is None:  # a scaler must see an overflow, and skips the step itself
                self._dropped = self._dropped + 1 if engine.drop_non_finite() else 0
                self._tell_of_dropped(state.global_step + 1)

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        # A step that fp16 scaling skipped does not count towards the visit. accelerate cannot tell so of a fused
        # optimizer, which is called and skips by itself; but the scale falls after such a step, and after no other.
        if engine := self.trainer._engine:
            has_fallen = (self._loss_scale() or 0) < (self._scale or 0)
            engine.end_step(skipped=self.trainer.accelerator.optimizer_step_was_skipped or has_fallen)
            engine.list_slots(False)

    def _tell_of_dropped(self, step: int) -> None:
        if self._dropped == MOST_DROPPED:
            raise RunError(
                f"the gradient has been NaN or infinite since step {step - MOST_DROPPED + 1}, so the run stopped at "
                f"step {step}. Lower the learning rate, or try float32 or another attn_implementation."
            )
        if self._dropped == 1:
            warnings.warn(f"The gradient of step {step} was NaN or infinite, and was left out.", stacklevel=2)

    def _loss_scale(self) -> float | None:
        scaler = self.trainer.accelerator.scaler
        return self.trainer._engine.backend.loss_scale if scaler is None else scaler.get_scale()
