"""Stops a run whose first cycle has changed no weight."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from chunk_trl.errors import RunError
from chunk_trl.trainers.callbacks.engine_steps import samples_answers

LEAST_STEPS = 4  # a batch or two without a gradient is no fault
FP16_STEPS = 16  # the loss scale may need this many skipped steps to come down
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _checksum(weight: Tensor) -> int:
    bits = weight.data.reshape(-1).view(_INTEGERS[weight.dtype.itemsize])
    return int(sum(block.sum() for block in bits.split(2**20)))


class WeightWatch(TrainerCallback):
    def __init__(self) -> None:
        self.watch([], 1)

    def watch(self, weights: list[Tensor], cycle_steps: int) -> None:
        self._weights, self._cycle_steps = weights, cycle_steps

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The first step of a warm-up has a rate of 0.
        wait = max(self._cycle_steps, LEAST_STEPS) + FP16_STEPS * args.fp16
        self._due = min(wait, state.max_steps)
        self._before = list(map(_checksum, self._weights)) if state.global_step < self._due else []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step != self._due or not self._before:
            return
        if any(_checksum(weight) != before for weight, before in zip(self._weights, self._before, strict=True)):
            return
        if samples_answers(args) and args.learning_rate > 0:  # a rare reward may yet come
            warnings.warn(
                f"No weight has changed after {state.global_step} steps. Most likely all the answers to each prompt "
                "got the same reward; look at reward_std in the log.",
                stacklevel=2,
            )
        else:
            raise RunError(
                f"No weight has changed after {state.global_step} steps, so this run learns nothing. Likely causes: "
                f"the learning rate ({args.learning_rate:g}) is 0 or too small for {self._weights[0].dtype} weights, "
                "every step was warm-up at rate 0 or was skipped for fp16 overflow, or the loss does not depend on "
                "the trainable weights."
            )
