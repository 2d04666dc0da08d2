"""What the base is made of: its class, the names of its tensors, and the files beside them."""

from typing import Any

from chunk_trl.errors import InputError
from chunk_trl.hub.base import find_base
from chunk_trl.model_folder import files, shards


def describe_layout(model: Any, revision: str | None) -> dict[str, Any] | None:
    """None for a model without a base, or whose base is not at hand. No weights are downloaded."""
    if not model.name_or_path:
        return None
    try:
        base = find_base(model.name_or_path, revision)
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
        "files": [name for name in files.PROCESSOR if multimodal and base.file(name)]
        + [name for name in files.LICENCES if (base.folder / name).is_file()],
    }
