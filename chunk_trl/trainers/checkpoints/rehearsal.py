"""Proves before the first step that a save will work, and that it will replace no input."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from chunk_trl.errors import InputError
from chunk_trl.models.adapted import active_config, unwrapped
from chunk_trl.trainers.checkpoints.files import list_checkpoints
from chunk_trl.trainers.distributed.parallel import splits_weights


def base_folder(model: Any) -> Path | None:
    """Where the model, or the one under its adapter, was loaded from, if that is a folder."""
    name = getattr(unwrapped(model), "name_or_path", None)
    return Path(name).resolve() if name and Path(name, "config.json").is_file() else None


def require_base_survives(model: Any, output_dir: Path, *, resuming: bool) -> None:
    """A whole model may be loaded from the checkpoint that it resumes, which then is no longer needed."""
    replaced = [output_dir]
    if active_config(model) or not resuming:
        replaced += list_checkpoints(output_dir)
    if (base := base_folder(model)) in map(Path.resolve, replaced):
        raise InputError(
            f"output_dir {output_dir} holds the model that this run starts from ({base}), and saving would replace it. "
            "Name another folder."
        )


def mend_generation_config(model: Any) -> None:
    """transformers loads settings that contradict the others and ignores them, but refuses to save them."""
    config = getattr(unwrapped(model), "generation_config", None)
    if not isinstance(config, GenerationConfig):
        return
    try:
        config.validate(strict=True)
    except ValueError as error:
        if idle := {name: getattr(config, name) for name in re.findall(r"^- `(\w+)`:", str(error), re.MULTILINE)}:
            for name in idle:
                setattr(config, name, None)
            warnings.warn(
                f"The model's generation config has {', '.join(f'{name}={value}' for name, value in idle.items())}, "
                "which its other settings leave without effect and transformers refuses to save. The trained model is "
                f"saved without {'them' if len(idle) > 1 else 'it'}."
                + " To sample, set do_sample to true."
                * ("`do_sample`" in str(error)),
                stacklevel=1,
            )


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
