"""A model under a PEFT adapter: the transformers model inside it, the adapter's config, and its weights' names."""

from typing import Any

from peft import PeftModel

PREFIX = "base_model.model."
"""What PEFT puts before the name of each tensor in an adapter's file."""
_WRAPPERS = ("base_layer", "original_module", "token_adapter")


def unwrapped(model: Any) -> Any:
    """The transformers model, with the adapter's layers still in it. Without an adapter: the model itself."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def active_config(model: Any) -> Any:
    """The config of the active adapter, or None."""
    return model.active_peft_config if isinstance(model, PeftModel) else None


def tuner_prefix(model: Any) -> str | None:
    """What the names of the adapter's own weights hold, such as `lora_`. None without one, and for virtual tokens."""
    return getattr(model.base_model, "prefix", None) if isinstance(model, PeftModel) else None


def plain_name(name: str) -> str:
    """A weight's name without the wrappers that PEFT puts around its module."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
