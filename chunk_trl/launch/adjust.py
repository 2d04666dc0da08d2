"""The flags that can take effect only once a trainer has been built, and has put the adapter on its model."""

from typing import Any

from peft import PeftModel, PeftType

from chunk_trl.launch.adalora import schedule_ranks
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.freezing import freeze_layers


def adjust_trainer(trainer: Any, flags: Flags) -> None:
    freeze_layers(trainer.model, flags.model.freeze_layers)
    if flags.given.get("do_eval") is False:
        trainer.eval_dataset = None
    if isinstance(trainer.model, PeftModel) and trainer.model.active_peft_config.peft_type == PeftType.ADALORA:
        schedule_ranks(trainer)
