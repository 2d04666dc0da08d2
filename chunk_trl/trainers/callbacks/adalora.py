"""AdaLoRA in a recipe: its rank schedule, which PEFT leaves to the training loop, and a loss that is the task's."""

import warnings
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from transformers import TrainerCallback, TrainerState

from chunk_trl.errors import InputError

_UNKNOWN_STEPS = 2**31  # PEFT wants the run's length before there is a run
_WARM_SHARE, _FINAL_SHARE = 0.1, 0.3


def adalora_settings(rank: int | None) -> dict[str, int]:
    """`rank` is the mean rank at the end. As in the paper, the layers start with half as much again."""
    ranks = {"target_r": rank, "init_r": (3 * rank + 1) // 2} if rank else {}
    return {"total_step": _UNKNOWN_STEPS, **ranks}


def keep_penalty_out_of_loss(model: PeftModel) -> None:
    """The orthogonality penalty gives its gradient, but adds nothing to the loss that is shown.

    PEFT adds it to every loss, which then falls in a run that learns nothing, and raises on a frozen adapter.
    """
    model.base_model.forward = partial(_forward, model.base_model, model.active_peft_config)


def _forward(tuner: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    outputs = tuner.model.forward(*args, **kwargs)
    if torch.is_grad_enabled() and isinstance(getattr(outputs, "loss", None), torch.Tensor):
        weights = list(tuner.named_parameters())
        wide = [w for name, w in weights if ".lora_A." in name] + [w.T for name, w in weights if ".lora_B." in name]
        errors = [(factor @ factor.T - torch.eye(len(factor), device=factor.device)).norm() for factor in wide]
        penalty = config.orth_reg_weight * torch.stack(errors).mean()
        outputs.loss = outputs.loss + (penalty - penalty.detach())
    return outputs


def schedule_ranks(trainer: Any) -> None:
    """Make a trainer whose model has an AdaLoRA adapter prune it while it trains."""
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise InputError("adalora reads whole gradients, which DeepSpeed and FSDP do not keep. Use lora, or DDP.")
    if trainer.args.chunk_tuning and trainer.args.chunk_num not in (1, "auto"):
        warnings.warn("adalora weighs all its gradients at every step, so it is not cut into chunks.", stacklevel=1)
    trainer.args.chunk_tuning = False
    trainer.add_callback(_Pruning(trainer))


class _Pruning(TrainerCallback):
    """Drives PEFT's allocator. A pruned direction stays in the adapter as a zero.

    `update_and_allocate` would also record a `rank_pattern`, under which PEFT saves smaller tensors than a resumed
    run can load.
    """

    def __init__(self, trainer: Any) -> None:
        self._accelerator, self._tuner = trainer.accelerator, trainer.model.base_model
        self._config = trainer.model.active_peft_config
        self._weights = {name: weight for name, weight in self._tuner.named_parameters() if ".lora_" in name}
        self._pruned: list[tuple[torch.Tensor, torch.Tensor]] = []

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        config, steps = self._config, state.max_steps
        if steps <= config.tinit + config.tfinal < config.total_step < _UNKNOWN_STEPS:  # a saved adapter's longer run
            config.tinit, config.tfinal = (n * steps // config.total_step for n in (config.tinit, config.tfinal))
        config.total_step = steps
        config.tinit = config.tinit or int(_WARM_SHARE * steps)
        config.tfinal = config.tfinal or int(_FINAL_SHARE * steps)
        if config.tinit + config.tfinal >= steps:
            raise InputError(
                f"adalora's tinit ({config.tinit}) and tfinal ({config.tfinal}) leave none of the {steps} steps to "
                "prune in. Lower them in --peft_kwargs, or train for longer."
            )
        self._note_pruned()

    def on_optimizer_step(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        allocator, model = self._tuner.rankallocator, self._tuner.model
        step, last = state.global_step + 1, self._config.total_step - self._config.tfinal
        if step > last:
            for values, pruned in self._pruned:
                values.data.masked_fill_(pruned, 0.0)
            return
        for weight in self._weights.values():
            if weight.grad is None or self._accelerator.optimizer_step_was_skipped:
                weight.grad = torch.zeros_like(weight)  # a frozen layer, or an fp16 overflow
        allocator.update_ipt(model)
        budget, due = allocator.budget_schedule(step)
        if (due or step == last) and budget < allocator.init_bgt:
            allocator.mask_to_budget(model, budget)
        if step == last:
            self._note_pruned()

    def _note_pruned(self) -> None:
        self._pruned = [(weight, weight == 0) for name, weight in self._weights.items() if ".lora_E." in name]
