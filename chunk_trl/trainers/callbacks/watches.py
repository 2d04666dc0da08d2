"""Stop a run whose loss shows that it cannot produce a model, or whose first cycle has changed no weight."""

import math
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from chunk_trl.errors import RunError
from chunk_trl.trainers.callbacks.engine_steps import samples_answers

# fp16 loss scaling skips a step that overflows and carries on, so one bad step is not yet a dead run.
_NON_FINITE_STEPS = 3
_ZERO_STEPS = 4
LEAST_STEPS = 4  # a batch or two without a gradient is no fault
FP16_STEPS = 16  # the loss scale may need this many skipped steps to come down
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class LossWatch(TrainerCallback):
    """Raises `RunError` on a loss that stays NaN or infinite, or, if `zero_is_fault`, is 0 from the start.

    The trainer passes each micro-batch's loss to `observe`. Its logs would not do: they come only every
    `logging_steps`, and `logging_nan_inf_filter` replaces a NaN in them with the running mean.
    `curve` holds `(step, loss)` for every optimizer step of the latest `train()`.
    """

    def __init__(self, *, zero_is_fault: bool = True) -> None:
        self._zero_is_fault = zero_is_fault
        self.curve: list[tuple[int, float]] = []
        self._sum: torch.Tensor | None = None

    def observe(self, loss: torch.Tensor) -> None:
        """Add what `training_step` returned, which is already scaled for gradient accumulation."""
        loss = loss.detach().float()
        self._sum = loss if self._sum is None else self._sum + loss

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.curve, self._sum = [], None

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._sum is None:
            return
        total, self._sum = self._sum.clone(), None
        if args.world_size > 1 and dist.is_initialized():
            # Every process must reach the same decision, or the others would wait for the one that stopped.
            dist.all_reduce(total)
            total /= dist.get_world_size()
        self.curve.append((state.global_step, total.item()))
        if not math.isfinite(self.curve[-1][1]):
            # A ruined checkpoint would be the one that a resume picks, and could rotate a good one out.
            control.should_save = False
        self._judge(args, kwargs["model"], last=state.global_step >= state.max_steps)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not self.curve:
            return
        self._judge(args, kwargs["model"], last=True)
        # The last update comes after the last loss, so only the weights can tell how it went.
        if name := _first_non_finite_weight(kwargs["model"]):
            raise RunError(
                f"training ended at step {state.global_step} with NaN or infinite values in {name}, so the model is "
                f"unusable. {_why_it_blew_up(args, kwargs['model'])}"
            )

    def _judge(self, args: TrainingArguments, model: torch.nn.Module, *, last: bool) -> None:
        # A run shorter than the patience is judged on the steps that it had.
        bad_steps, zero_steps = (min(n, len(self.curve)) if last else n for n in (_NON_FINITE_STEPS, _ZERO_STEPS))
        recent = self.curve[-bad_steps:]
        if len(recent) == bad_steps and not any(math.isfinite(loss) for _, loss in recent):
            first, now = recent[0][0], recent[-1][0]
            kind = "NaN" if math.isnan(recent[-1][1]) else "infinite"
            cause = _why_it_never_worked(args, model) if first == 1 else _why_it_blew_up(args, model)
            raise RunError(f"the loss has been {kind} since step {first}, so training stopped at step {now}. {cause}")
        from_the_start = len(self.curve) == zero_steps and self.curve[0][0] == 1
        if self._zero_is_fault and from_the_start and all(loss == 0 for _, loss in self.curve):
            raise RunError(
                f"the loss was exactly 0 from the first step, so training stopped at step {zero_steps}. Most likely no "
                "token is supervised: every label is -100, or max_length cuts the answers off. "
                "`chunk-trl inspect` shows which tokens carry the loss."
            )


def _uses_fp16(args: TrainingArguments, model: torch.nn.Module) -> bool:
    return args.fp16 or any(weight.dtype == torch.float16 for weight in model.parameters())


def _why_it_never_worked(args: TrainingArguments, model: torch.nn.Module) -> str:
    if _uses_fp16(args, model):
        return "It was so before any update. Most likely this model overflows in fp16: use bfloat16 or float32."
    return (
        "It was so before any update, so the learning rate is not the cause. Most likely the starting weights hold "
        "NaN (`chunk-trl check MODEL_DIR` tells), or a batch has no supervised token (`chunk-trl inspect` tells)."
    )


def _why_it_blew_up(args: TrainingArguments, model: torch.nn.Module) -> str:
    advice = f"Most likely the learning rate, {args.learning_rate:g}, is too high: try {args.learning_rate / 10:g}."
    if args.max_grad_norm <= 0:
        advice += " Clipping is off: set max_grad_norm to 1."
    if _uses_fp16(args, model):
        advice += " fp16 also overflows easily: use bfloat16 or float32."
    return advice


def _first_non_finite_weight(model: torch.nn.Module) -> str | None:
    for name, weight in model.named_parameters():
        values = weight.detach()
        values = values.to_local() if hasattr(values, "to_local") else values
        if values.is_floating_point() and values.element_size() > 1 and values.numel() and not values.is_meta:
            # The extremes carry any NaN or infinity, and need no temporary of the weight's size.
            extremes = torch.stack(torch.aminmax(values))
            if not extremes.isfinite().all():
                return name
    return None


def _checksum(weight: Tensor) -> int:
    bits = weight.data.reshape(-1).view(_INTEGERS[weight.dtype.itemsize])
    return int(sum(block.sum() for block in bits.split(2**20)))


class WeightWatch(TrainerCallback):
    def __init__(self) -> None:
        self.watch([], 1)

    def watch(self, weights: list[Tensor], cycle_steps: int) -> None:
        self._weights, self._cycle_steps = weights, cycle_steps

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # The first step of a warm-up has a rate of 0.
        wait = max(self._cycle_steps, LEAST_STEPS) + FP16_STEPS * args.fp16
        self._due = min(wait, state.max_steps)
        self._before = list(map(_checksum, self._weights)) if state.global_step < self._due else []

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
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
