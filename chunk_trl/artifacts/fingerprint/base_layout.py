"""What the base is made of: its class, the names of its tensors, and the files beside them."""

from typing import Any

from chunk_trl.errors import InputError
from chunk_trl.model_folder import files, shards
from chunk_trl.model_folder.source import loaded_base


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
