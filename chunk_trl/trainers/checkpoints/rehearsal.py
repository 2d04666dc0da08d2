"""Proves before the first step that a save will work."""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from chunk_trl.models.adapted import active_config, unwrapped
from chunk_trl.trainers.distributed.parallel import splits_weights


def rehearse_save(trainer: Any, folder: Path) -> None:
    """Do into `folder` all that a save does, except writing the weights. Raises what the save would raise."""
    model = unwrapped(trainer.model)
    folder.mkdir(parents=True, exist_ok=True)
    parts = [active_config(trainer.model), trainer.processing_class]
    if isinstance(model, PreTrainedModel):
        parts += [model.generation_config] if model.can_generate() else []
        if model is trainer.model:
            parts.append(model.config)
            if not splits_weights(trainer):
                remove_tied_weights_from_state_dict(model.state_dict(), model)
    for part in parts:
        if part is not None:
            part.save_pretrained(folder)
    torch.save(trainer.args, folder / "training_args.bin")
