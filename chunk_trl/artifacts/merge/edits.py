"""What a LoRA adapter does to each weight of the model, worked out before a byte of the base is read."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from peft import LoraConfig
from torch import nn
from transformers.pytorch_utils import Conv1D

from chunk_trl.artifacts.fingerprint.record import rewrites_base
from chunk_trl.artifacts.merge.adapter import Adapter, embedding_name, weight_name
from chunk_trl.curlora.export import fused_name, left_and_right, split_factors
from chunk_trl.models.adapted import PREFIX, plain_name
from chunk_trl.models.adapters.internals import lora_alpha

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<side>[AB])(?:\.weight)?")
_TOKENS = ".token_adapter.trainable_tokens_delta"
# Any other field that is not at its default selects a variant of LoRA, which is left to PEFT.
_UNDERSTOOD = frozenset(
    {
        *("task_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"),
        *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "lora_dropout", "fan_in_fan_out", "bias"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
        "target_parameters",
        *("trainable_token_indices", "ensure_weight_tying", "init_lora_weights", "eva_config", "qalora_group_size"),
    }
)


class DoesNotFit(Exception):
    """The adapter's tensors are not of this model."""


@dataclass(frozen=True)
class Edit:
    """weight = (`values`, or else the base's) + `left` @ `right` + `delta()`, and then `rows` go in at `indices`."""

    values: torch.Tensor | None = None
    left: torch.Tensor | None = None
    right: torch.Tensor | None = None
    indices: torch.Tensor | None = None
    rows: torch.Tensor | None = None
    delta: Callable[[], torch.Tensor] | None = None
    """For fused experts, whose update is formed only when its turn comes."""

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


def _adapted_weight(model: Any, config: Any, path: str) -> str:
    """The name of the weight that the adapter at `path` changes."""
    plain = plain_name(path)
    try:
        names = [f"{plain}.{name}" for name, _ in model.get_submodule(plain).named_parameters(recurse=False)]
    except AttributeError:
        raise DoesNotFit(f"it has no layer {path}") from None
    endings = tuple(f".{target}" for target in config.target_parameters or ())
    # PEFT wraps a module once for each of its targeted parameters, the first innermost.
    wrapped = [name for name in names if f".{name}".endswith(endings)] or [f"{plain}.weight"]
    if (depth := path.count(".base_layer")) >= len(wrapped) or wrapped[-1 - depth] not in names:
        raise DoesNotFit(f"it has no layer {path}")
    return wrapped[-1 - depth]


def _product(model: Any, config: Any, name: str, sides: dict[str, torch.Tensor]) -> dict[str, Any]:
    """The update of the weight `name`, in the orientation in which the model holds it."""
    path = name.removesuffix(".weight")
    module, shape = model.get_submodule(name.rpartition(".")[0]), tuple(model.get_parameter(name).shape)
    experts = shape[0] if len(shape) == 3 else 1
    if len(sides) < 2 or len(sides["A"]) != sides["B"].shape[1] or len(sides["A"]) % experts:
        raise DoesNotFit(f"the adapter's A and B for {path} are not a pair, so the adapter's file is damaged")
    rank = len(sides["A"]) // experts
    is_parameter = f".{name}".endswith(tuple(f".{target}" for target in config.target_parameters or ()))
    scale = lora_alpha(config, name if is_parameter else path) / (math.sqrt(rank) if config.use_rslora else rank)
    left, right = sides["B"], sides["A"]
    if len(shape) == 3:

        def factors() -> tuple[torch.Tensor, torch.Tensor]:
            by_expert = left.float().unflatten(1, (rank, experts)).permute(2, 0, 1)
            return by_expert * scale, right.float().unflatten(0, (experts, rank))

        return _fused(model, name, (experts, len(left), right.shape[1]), factors)
    left, right = left.float() * scale, right.float()
    if isinstance(module, Conv1D | nn.Embedding):
        left, right = right.T, left.T
    if (len(left), right.shape[1]) != shape:
        raise DoesNotFit(f"its {path} is {shape}, and the adapter's is {(len(left), right.shape[1])}")
    return {"left": left, "right": right}


def _fused(model: Any, name: str, shape: tuple[int, ...], factors: Callable[[], Any]) -> dict[str, Any]:
    """`shape` is the adapter's (experts, out, in), and `factors` gives the two sides of its product."""
    try:
        held = model.get_parameter(name)
    except AttributeError:
        raise DoesNotFit(f"it has no weight {name}") from None
    transposed = getattr(model.get_submodule(name.rpartition(".")[0]), "is_transposed", False)
    if (held.mT if transposed else held).shape != shape:
        raise DoesNotFit(f"its {name} is {tuple(held.shape)}, and the adapter's is {shape}")

    def delta() -> torch.Tensor:
        left, right = factors()
        return right.mT @ left.mT if transposed else left @ right

    return {"delta": delta}


def _curlora_experts(model: Any, config: Any, tensors: dict[str, torch.Tensor]) -> dict[str, Edit]:
    edits = {}
    for layer, factors in split_factors(tensors)[0].items():
        if name := fused_name(layer):
            shape = (len(factors["U"]) // len(factors["R"]), len(factors["C"]), factors["R"].shape[1])
            edits[name] = Edit(**_fused(model, name, shape, partial(left_and_right, factors, config.alpha)))
    return edits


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
        name = _adapted_weight(model, config, path)
        edits[name] = replace(edits.get(name, Edit()), **_product(model, config, name, sides))
    if adapter.curlora:
        edits |= _curlora_experts(model, *adapter.curlora)
    for path, rows in tokens.items():
        name, indices = f"{path}.weight", _token_indices(config, path)
        if name not in weights or len(indices) != len(rows) or max(indices) >= len(weights[name]):
            raise DoesNotFit(f"its {path} has no rows for the trained tokens, and the adapter has no resized embedding")
        # PEFT gives a tied head the embedding's rows, unless the head has rows or a copy of its own.
        followers = tied_to(name) if embedding_name(model) in tied_to(name) else []
        for other in [name, *(n for n in followers if n.removesuffix(".weight") not in tokens and n not in own)]:
            edits[other] = replace(edits.get(other, Edit()), indices=torch.tensor(indices), rows=rows)
    return edits
