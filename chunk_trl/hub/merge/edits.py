"""What a LoRA adapter does to each weight of the model, worked out before a byte of the base is read."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import LoraConfig
from peft.utils.other import get_pattern_key
from torch import nn
from transformers.pytorch_utils import Conv1D

from chunk_trl.hub.fingerprint.record import rewrites_base
from chunk_trl.hub.merge.adapter import PREFIX, Adapter
from chunk_trl.hub.merge.skeleton import embedding_name, weight_name

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<side>[AB])(?:\.weight)?")
_TOKENS = ".token_adapter.trainable_tokens_delta"
# Any other field that is not at its default selects a variant of LoRA, which is left to PEFT.
_UNDERSTOOD = frozenset(
    {
        *("task_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"),
        *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "lora_dropout", "fan_in_fan_out", "bias"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
        *("trainable_token_indices", "ensure_weight_tying", "init_lora_weights", "eva_config", "qalora_group_size"),
    }
)


class DoesNotFit(Exception):
    """The adapter's tensors are not of this model."""


@dataclass(frozen=True)
class Edit:
    """weight = (`values`, or else the base's) + `left` @ `right`, and then `rows` go in at `indices`."""

    values: torch.Tensor | None = None
    left: torch.Tensor | None = None
    right: torch.Tensor | None = None
    indices: torch.Tensor | None = None
    rows: torch.Tensor | None = None

    def same_as(self, other: "Edit") -> bool:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in pairs)


def needs_peft(adapter: Adapter) -> str | None:
    """Why the adapter is not a plain sum of low-rank products, or None if it is one."""
    if not adapter.is_lora:
        return f"it is of type {adapter.method}"
    config, defaults = adapter.config.to_dict(), LoraConfig().to_dict()
    for name, default in defaults.items():
        if name not in _UNDERSTOOD and config[name] and config[name] != default:
            return f"it sets {name}"
    if rewrites_base(config):
        return f"its initialisation, {config['init_lora_weights']}, changes the base"
    for key, tensor in adapter.tensors.items():
        if ".lora_" in key and (tensor.ndim != 2 or not _FACTOR.fullmatch(key)):
            return f"it holds {key.removeprefix(PREFIX)}"
    return None


def _product(model: Any, config: Any, path: str, sides: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The update as left @ right, in the orientation of the stored weight."""
    try:
        module = model.get_submodule(path)
        shape = tuple(module.weight.shape)
    except AttributeError:
        raise DoesNotFit(f"it has no layer {path}") from None
    if len(sides) < 2 or len(sides["A"]) != sides["B"].shape[1]:
        raise DoesNotFit(f"the adapter's A and B for {path} are not a pair, so the adapter's file is damaged")
    rank = len(sides["A"])
    alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, path), config.lora_alpha)
    left, right = sides["B"].float() * (alpha / (math.sqrt(rank) if config.use_rslora else rank)), sides["A"].float()
    if isinstance(module, Conv1D | nn.Embedding):
        left, right = right.T, left.T
    if (len(left), right.shape[1]) != shape:
        raise DoesNotFit(f"its {path} is {shape}, and the adapter's is {(len(left), right.shape[1])}")
    return {"left": left, "right": right}


def _token_indices(config: Any, path: str) -> list[int]:
    indices = config.trainable_token_indices or []
    if isinstance(indices, dict):
        return next((value for suffix, value in indices.items() if path.endswith(suffix)), [])
    return indices


def _has_own_copy(config: Any, key: str) -> bool:
    """Whether the tensor is PEFT's trained copy of a module, which no longer shares its weight with a tied one."""
    parts = key.split(".")
    paths = [".".join(parts[:end]) for end in range(1, len(parts))]
    saved = any(path.endswith(suffix) for path in paths for suffix in config.modules_to_save or ())
    return saved and "original_module" not in parts


def plan_edits(adapter: Adapter, model: Any) -> dict[str, Edit]:
    """By the model's name of each weight that changes. Tied names are listed one by one."""
    weights = model.state_dict(keep_vars=True)
    config = adapter.config
    factors: dict[str, dict[str, torch.Tensor]] = {}
    shared: dict[str, torch.Tensor] = {}
    own: dict[str, torch.Tensor] = {}
    tokens: dict[str, torch.Tensor] = {}

    def tied_to(name: str) -> list[str]:
        return [other for other, weight in weights.items() if weight is weights[name]]

    for key, tensor in adapter.tensors.items():
        name = weight_name(key)
        if match := _FACTOR.fullmatch(key.removeprefix(PREFIX)):
            factors.setdefault(match["module"], {})[match["side"]] = tensor
        elif key.endswith(_TOKENS):
            tokens[key.removeprefix(PREFIX).removesuffix(_TOKENS)] = tensor
        elif ".trainable_tokens_" in key:
            continue  # A second listing of the same rows, made when the whole embedding is saved.
        elif name not in weights:
            raise DoesNotFit(f"it has no weight {name}")
        elif tensor.shape != weights[name].shape:
            raise DoesNotFit(f"its {name} is {tuple(weights[name].shape)}, and the adapter's is {tuple(tensor.shape)}")
        elif _has_own_copy(config, key):
            own[name] = tensor
        else:
            shared = dict.fromkeys(tied_to(name), tensor) | shared | {name: tensor}
    edits = {name: Edit(values=tensor) for name, tensor in (shared | own).items()}

    for path, sides in factors.items():
        product = _product(model, config, path, sides)
        edits[f"{path}.weight"] = replace(edits.get(f"{path}.weight", Edit()), **product)
    for path, rows in tokens.items():
        name, indices = f"{path}.weight", _token_indices(config, path)
        if name not in weights or len(indices) != len(rows) or max(indices) >= len(weights[name]):
            raise DoesNotFit(f"its {path} has no rows for the trained tokens, and the adapter has no resized embedding")
        # PEFT gives a tied head the embedding's rows, unless the head has rows or a copy of its own.
        followers = tied_to(name) if embedding_name(model) in tied_to(name) else []
        for other in [name, *(n for n in followers if n.removesuffix(".weight") not in tokens and n not in own)]:
            edits[other] = replace(edits.get(other, Edit()), indices=torch.tensor(indices), rows=rows)
    return edits
