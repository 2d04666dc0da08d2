"""Tells the chunk engine where the stock training loop is in a step."""

from typing import Any

from transformers import TrainerCallback


class EngineSteps(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._scale = 1.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if engine := self.trainer._engine:
            engine.begin_step(self.trainer.current_gradient_accumulation_steps)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if engine := self.trainer._engine:
            self._scale = self._loss_scale()
            engine.before_update(loss_scaled=self.trainer.accelerator.scaler is not None)

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        # A step that fp16 scaling skipped does not count towards the visit. accelerate cannot tell so of a fused
        # optimizer, which is called and skips by itself; but the scale falls after such a step, and after no other.
        if engine := self.trainer._engine:
            skipped = self.trainer.accelerator.optimizer_step_was_skipped or self._loss_scale() < self._scale
            engine.end_step(skipped=skipped)

    def _loss_scale(self) -> float:
        scaler = self.trainer.accelerator.scaler
        return 1.0 if scaler is None else scaler.get_scale()
