"""What must hold before training: the save replaces no base, transformers takes it, and a push can merge it."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from chunk_trl.artifacts.fingerprint.provenance import method_name
from chunk_trl.errors import InputError
from chunk_trl.model_folder.files import CONFIG
from chunk_trl.models.adapted import unwrapped

_ROUTED = ("POLY", "XLORA", "LILY", "SHADOW")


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


def why_unmergeable(config: Any) -> str | None:
    """For a PEFT config, the start of a sentence; None if its adapter is a change of weights."""
    method = method_name(config.peft_type)
    if config.is_prompt_learning or config.is_adaption_prompt:
        return f"A {method} adapter adds inputs, not weights, and cannot be merged"
    if method in _ROUTED or getattr(config, "alora_invocation_tokens", None):
        return f"This {method} adapter's update depends on the input, and cannot be merged"
    return None


def require_mergeable(model: Any) -> None:
    """For a run that is to end in a push: refuse now what the merge would refuse after training."""
    config = getattr(model, "active_peft_config", None)
    if config is not None and (reason := why_unmergeable(config)):
        raise InputError(
            f"{reason}, and only merged, checked models are pushed. Train without pushing and share the adapter with "
            "`hf upload`, or use --peft_type curlora or lora."
        )
