"""The flags that can take effect only once a trainer has been built, and has put the adapter on its model."""

from typing import Any

from peft import PeftModel, PeftType

from chunk_trl.errors import InputError
from chunk_trl.launch.flags import Flags
from chunk_trl.models.freezing import freeze_layers
from chunk_trl.trainers.callbacks.adalora import keep_penalty_out_of_loss, schedule_ranks


def adjust_trainer(trainer: Any, flags: Flags) -> None:
    freeze_layers(trainer.model, flags.model.freeze_layers)
    if flags.given.get("do_eval") is False:
        trainer.eval_dataset = None
    if not isinstance(trainer.model, PeftModel):
        return
    method = trainer.model.active_peft_config.peft_type
    if method == PeftType.PREFIX_TUNING and trainer.args.activation_checkpointing:
        raise InputError(
            "A prefix is a key-value cache, which checkpointing drops. Set --activation_checkpointing false "
            "(GRADIENT_CHECKPOINTING=0 in the launcher), or use p_tuning, prompt_tuning or lora."
        )
    adjust_loss(trainer)
    if method == PeftType.ADALORA:
        schedule_ranks(trainer)


def adjust_loss(trainer: Any) -> None:
    """What scoring needs as well as training."""
    if not isinstance(trainer.model, PeftModel):
        return
    adapter = trainer.model.active_peft_config
    if adapter.is_prompt_learning and trainer.args.label_smoothing_factor:
        # Trainer would take the loss itself, and pair the labels with the wrong positions.
        raise InputError("--label_smoothing_factor does not work with virtual tokens. Remove it, or use lora.")
    if adapter.peft_type == PeftType.ADALORA:
        keep_penalty_out_of_loss(trainer.model)
