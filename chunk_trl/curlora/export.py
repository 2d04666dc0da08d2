"""Turns a saved CURLoRA adapter into the plain LoRA adapter with the same outputs. It needs no base model."""

import re
from collections.abc import Mapping

import torch
from peft import LoraConfig
from torch.nn.functional import pad

from chunk_trl.curlora.config import CURLoRAConfig
from chunk_trl.errors import InputError

Tensors = dict[str, torch.Tensor]

_FACTOR_KEY = re.compile(r"(?P<layer>.+)\.curlora_(?P<factor>[CUR])\.weight")
_SHARED_FIELDS = (
    "task_type",
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "target_modules",
    "exclude_modules",
    "modules_to_save",
    "trainable_token_indices",
    "fan_in_fan_out",
)


def to_lora(config: CURLoRAConfig, tensors: Mapping[str, torch.Tensor]) -> tuple[LoraConfig, Tensors]:
    """LoRA's config and tensors, with B = alpha·C·U and A = R in fp32, and a scaling of 1.

    `tensors` is the content of adapter_model.safetensors. Whatever is not C, U or R passes through. A layer whose
    rank was shrunk is padded with zeros, because not every server reads a rank for each layer.

    Example:
        >>> config, tensors = to_lora(CURLoRAConfig.from_pretrained("run"), load_file("run/adapter_model.safetensors"))
    """
    layers, exported = split_factors(tensors)
    if not layers:
        raise InputError(
            "The adapter's weights hold no CURLoRA tensors; they do not belong to its adapter_config.json."
        )
    rank = max(len(factors["U"]) for factors in layers.values())
    for layer, factors in layers.items():
        columns, core, rows = (factors[name].float() for name in "CUR")
        missing = rank - len(core)
        exported[f"{layer}.lora_A.weight"] = pad(rows, (0, 0, 0, missing))
        exported[f"{layer}.lora_B.weight"] = pad(columns @ (core * config.alpha), (0, missing))
    shared = {name: getattr(config, name) for name in _SHARED_FIELDS}
    return LoraConfig(r=rank, lora_alpha=rank, lora_dropout=config.dropout, **shared), exported


def split_factors(tensors: Mapping[str, torch.Tensor]) -> tuple[dict[str, Tensors], Tensors]:
    """Each layer's C, U and R, checked to be whole, and all the other tensors."""
    layers: dict[str, Tensors] = {}
    others = {}
    for key, tensor in tensors.items():
        if match := _FACTOR_KEY.fullmatch(key):
            layers.setdefault(match["layer"], {})[match["factor"]] = tensor
        else:
            others[key] = tensor
    for layer, factors in layers.items():
        if missing := [f"curlora_{name}" for name in "CUR" if name not in factors]:
            raise InputError(
                f"The adapter's weights lack {' and '.join(missing)} for {layer}. U means something only with the C "
                "and R it was trained with; save the adapter again with save_pretrained()."
            )
        columns, core, rows = shapes = [tuple(factors[name].shape) for name in "CUR"]
        if any(len(shape) != 2 for shape in shapes) or not columns[1] == core[0] == core[1] == rows[0]:
            raise InputError(
                f"The adapter's C, U and R for {layer} have shapes {columns}, {core} and {rows}, which do not fit "
                "together; save the adapter again with save_pretrained()."
            )
    return layers, others
