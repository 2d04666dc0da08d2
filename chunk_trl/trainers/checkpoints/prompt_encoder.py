"""Keeps the network that makes P-tuning's virtual tokens in a checkpoint.

PEFT saves only what the network gives, and on a resume loads that as the network's input.
"""

import warnings
from pathlib import Path
from typing import Any

from peft import set_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from chunk_trl.errors import InputError
from chunk_trl.model_folder.files import ADAPTER_WEIGHTS

FORMAT_VERSION = "1"
FILE = "prompt_encoder.safetensors"


def save_prompt_encoder(trainer: Any, checkpoint: Path) -> None:
    if (network := _network(trainer)) and trainer.args.should_save:
        save_file(network.state_dict(), checkpoint / FILE, {"format_version": FORMAT_VERSION})


def require_prompt_encoder(trainer: Any, checkpoint: Path) -> None:
    if _network(trainer) and not (checkpoint / FILE).is_file() and not trainer.args.resume_anyway:
        raise InputError(
            f"{checkpoint} has no {FILE}, so its virtual tokens would start untrained. Start a new run, or pass "
            "--resume_anyway (resume_anyway=True in Python) to go on regardless."
        )


def load_prompt_encoder(trainer: Any, checkpoint: Path) -> None:
    if not (network := _network(trainer)):
        return
    if not (checkpoint / FILE).is_file():
        warnings.warn(f"{checkpoint} has no {FILE}, so its virtual tokens start untrained.", stacklevel=1)
        return
    with safe_open(checkpoint / FILE, "pt") as saved:
        if (version := (saved.metadata() or {}).get("format_version")) != FORMAT_VERSION:
            raise InputError(f"{checkpoint / FILE} has format {version}; upgrade chunk-trl to resume it.")
    network.load_state_dict(load_file(checkpoint / FILE))


def load_projected_prefix(trainer: Any, checkpoint: Path) -> bool:
    """Whether the adapter is such a prefix. PEFT fails on one, as what it saved has another shape than the input."""
    if not ((network := _network(trainer)) and getattr(trainer.model.active_peft_config, "prefix_projection", False)):
        return False
    name, tensors = trainer.model.active_adapter, load_file(checkpoint / ADAPTER_WEIGHTS)
    inputs = network.get_parameter(f"{name}.embedding.weight").detach()
    set_peft_model_state_dict(trainer.model, tensors | {"prompt_embeddings": inputs}, name)
    load_prompt_encoder(trainer, checkpoint)
    return True


def _network(trainer: Any) -> nn.Module | None:
    """None for a plain table of embeddings, which PEFT restores, and where a sharding engine keeps the weights."""
    network = getattr(trainer.model, "prompt_encoder", None)
    if not isinstance(network, nn.ModuleDict) or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return None
    return network if len(network.state_dict()) > len(network) else None
