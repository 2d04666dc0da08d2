"""The model that a run started from: what it is made of, and telling it from any other."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch

from chunk_trl.errors import InputError
from chunk_trl.model_folder import files, shards
from chunk_trl.model_folder.source import Base, loaded_base

SAMPLE = 1024
"""How many leading values of each weight identify it."""


def mark(values: torch.Tensor) -> str:
    """A short hash of a weight's leading values."""
    return hashlib.sha256(values.detach().flatten()[:SAMPLE].float().cpu().numpy().tobytes()).hexdigest()[:8]


def differing(marks: dict[str, str], sample: Callable[[str], torch.Tensor | None]) -> list[str]:
    """The marked weights that `sample` gives other values for, in whichever dtype training had loaded them."""
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    return [
        name
        for name, expected in marks.items()
        if (values := sample(name)) is not None and all(mark(values.to(dtype)) != expected for dtype in dtypes)
    ]


def wrong_base(base: Base, trained_on: str, reason: str) -> InputError:
    return InputError(
        f"{base} is not the model that this adapter was trained on: {reason}. The adapter was trained on "
        f"{trained_on}; give that model, as it was then, to `chunk-trl merge` with --base and --revision."
    )


def describe_layout(model: Any, revision: str | None) -> dict[str, Any] | None:
    """None for a model without a base, or whose base is not at hand. No weights are downloaded."""
    if (base := loaded_base(model.name_or_path, revision)) is None:
        return None
    try:
        config, stored = base.config(), shards.read_checkpoint(base.folder)
    except InputError:
        return None
    depths = {getattr(each.get_text_config(), "num_hidden_layers", None) for each in (config, model.config)}
    if len(depths) > 1:  # built from the base's config, or cut down on purpose
        return None
    multimodal = config.get_text_config() is not config and not config.is_encoder_decoder
    return {
        "architecture": (config.architectures or [None])[0],
        # A quantized checkpoint has names of its own, and one of pickles is not read.
        "tensors": None if getattr(config, "quantization_config", None) else sorted(stored) or None,
        "files": [name for name in files.PROCESSOR if multimodal and base.file(name)],
        "licences": files.licence_checksums(base.folder),
    }
