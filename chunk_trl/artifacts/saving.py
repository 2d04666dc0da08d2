"""What must hold before any trainer saves its model: the save replaces no base, and transformers will not refuse it."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from chunk_trl.errors import InputError
from chunk_trl.model_folder.files import CONFIG
from chunk_trl.models.adapted import unwrapped


def require_base_survives(model: Any, output_dir: Path, also_replaced: Sequence[Path] = ()) -> None:
    """The base is the folder that the model, or the one under its adapter, was loaded from."""
    name = getattr(unwrapped(model), "name_or_path", None)
    base = Path(name).resolve() if name and Path(name, CONFIG).is_file() else None
    if base in [path.resolve() for path in (output_dir, *also_replaced)]:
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
