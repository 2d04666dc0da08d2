"""The flags that can take effect only once a trainer has been built, and has put the adapter on its model."""

from typing import Any

from chunk_trl.launch.adalora import is_adalora, keep_penalty_out_of_loss, schedule_ranks
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.freezing import freeze_layers


def adjust_trainer(trainer: Any, flags: Flags) -> None:
    freeze_layers(trainer.model, flags.model.freeze_layers)
    if flags.given.get("do_eval") is False:
        trainer.eval_dataset = None
    if is_adalora(trainer.model):
        keep_penalty_out_of_loss(trainer.model)
        schedule_ranks(trainer)
