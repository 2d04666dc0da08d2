"""Keeps the network that makes P-tuning's virtual tokens in a checkpoint.

PEFT saves only what the network gives, and on a resume loads that as the network's input.
"""

import warnings
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from chunk_trl.errors import InputError

FORMAT_VERSION = "1"
FILE = "prompt_encoder.safetensors"


def save_prompt_encoder(trainer: Any, checkpoint: Path) -> None:
    if (network := _network(trainer)) and trainer.args.should_save:
        save_file(network.state_dict(), checkpoint / FILE, {"format_version": FORMAT_VERSION})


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


def _network(trainer: Any) -> nn.Module | None:
    """None for a plain table of embeddings, which PEFT restores, and where a sharding engine keeps the weights."""
    network = getattr(trainer.model, "prompt_encoder", None)
    if not isinstance(network, nn.ModuleDict) or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return None
    return network if len(network.state_dict()) > len(network) else None
