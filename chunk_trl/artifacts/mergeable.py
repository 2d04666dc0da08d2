"""The adapters that no plain model can stand for, and that therefore cannot be checked or pushed."""

from typing import Any

from chunk_trl.artifacts.fingerprint.provenance import method_name
from chunk_trl.errors import InputError

_ROUTED = ("POLY", "XLORA", "LILY", "SHADOW")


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
