"""Turns a saved CURLoRA adapter into the plain LoRA adapter with the same outputs. It needs no base model."""

import re
from collections.abc import Mapping

import torch
from peft import LoraConfig
from torch.nn.functional import pad

from chunk_trl.curlora.config import CURLoRAConfig
from chunk_trl.errors import InputError
from chunk_trl.models.adapted import PREFIX

Tensors = dict[str, torch.Tensor]

_FACTOR_KEY = re.compile(r"(?P<layer>.+)\.curlora_(?P<factor>[CUR])(?:_(?P<part>\d+_\w+))?\.weight")
_FUSED = "/"  # between a module of experts and one of its weights, as in "mlp.experts/0_gate_up_proj"
_SHARED_FIELDS = (
    "task_type",
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "exclude_modules",
    "modules_to_save",
    "trainable_token_indices",
    "fan_in_fan_out",
)


def to_lora(
    config: CURLoRAConfig, tensors: Mapping[str, torch.Tensor], *, experts: bool = True
) -> tuple[LoraConfig, Tensors]:
    """LoRA's config and tensors, with B = alpha·C·U and A = R in fp32, and a scaling of 1.

    `tensors` is the content of adapter_model.safetensors. Whatever is not C, U or R passes through. A layer whose
    rank was shrunk is padded with zeros, because not every server reads a rank for each layer. LoRA has an A and a B
    for each routed expert, which are large; `experts=False` leaves those tensors out.

    Example:
        >>> config, tensors = to_lora(CURLoRAConfig.from_pretrained("run"), load_file("run/adapter_model.safetensors"))
    """
    layers, exported = split_factors(tensors)
    if not layers:
        raise InputError(
            "The adapter's weights hold no CURLoRA tensors; they do not belong to its adapter_config.json."
        )
    rank = max(factors["U"].shape[1] for factors in layers.values())
    targets, parameters = set(), []
    for layer, factors in layers.items():
        module, fused, _ = layer.partition(_FUSED)
        if parameter := fused_name(layer):
            parameters.append(parameter)
            # PEFT wraps a module once for each of its weights, the first innermost.
            module += ".base_layer" * sum(other.startswith(module + _FUSED) and other > layer for other in layers)
        else:
            targets.add(module.removeprefix(PREFIX))
        if fused and not experts:
            continue
        left, rows = left_and_right(factors, config.alpha)
        missing = rank - len(rows)
        exported[f"{module}.lora_A.weight"] = pad(rows, (0, 0, 0, missing)).repeat(len(left), 1)
        exported[f"{module}.lora_B.weight"] = pad(left, (0, missing)).permute(1, 2, 0).flatten(1).contiguous()
    settings = {name: getattr(config, name) for name in _SHARED_FIELDS}
    # In a mixture PEFT takes a short name such as up_proj for the routed experts too, so those layers get full names.
    in_mixture = bool(parameters) or any("shared_expert" in name for name in targets)
    settings |= {"target_modules": targets if in_mixture else config.target_modules}
    settings |= {"target_parameters": sorted(parameters)} if parameters else {"lora_dropout": config.dropout}
    return LoraConfig(r=rank, lora_alpha=rank, **settings), exported


def left_and_right(factors: Tensors, alpha: float) -> tuple[torch.Tensor, torch.Tensor]:
    """alpha·C·U as (experts, out, r), where a linear layer is one expert, and R."""
    columns, core, rows = (factors[name].float() for name in "CUR")
    return torch.stack([columns @ one for one in (core * alpha).split(len(rows))]), rows


def fused_name(layer: str) -> str | None:
    """For a key of `split_factors`: the model's name of the experts' weight, or None if it is a linear layer's."""
    module, fused, part = layer.partition(_FUSED)
    return f"{module.removeprefix(PREFIX)}.{part.partition('_')[2]}" if fused else None


def split_factors(tensors: Mapping[str, torch.Tensor]) -> tuple[dict[str, Tensors], Tensors]:
    """Each layer's C, U and R, checked to be whole, and all the other tensors."""
    layers: dict[str, Tensors] = {}
    others = {}
    for key, tensor in tensors.items():
        if match := _FACTOR_KEY.fullmatch(key):
            layer = match["layer"] + (_FUSED + match["part"] if match["part"] else "")
            layers.setdefault(layer, {})[match["factor"]] = tensor
        else:
            others[key] = tensor
    for layer, factors in layers.items():
        if missing := [f"curlora_{name}" for name in "CUR" if name not in factors]:
            raise InputError(
                f"The adapter's weights lack {' and '.join(missing)} for {layer}. U means something only with the C "
                "and R it was trained with; save the adapter again with save_pretrained()."
            )
        columns, core, rows = shapes = [tuple(factors[name].shape) for name in "CUR"]
        if any(len(shape) != 2 for shape in shapes) or not columns[1] == core[1] == rows[0] or not _stacks(layer, core):
            raise InputError(
                f"The adapter's C, U and R for {layer} have shapes {columns}, {core} and {rows}, which do not fit "
                "together; save the adapter again with save_pretrained()."
            )
    return layers, others


def _stacks(layer: str, core: tuple[int, ...]) -> bool:
    return core[0] % max(core[1], 1) == 0 if _FUSED in layer else core[0] == core[1]
