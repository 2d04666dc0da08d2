"""Finds the layers that a config names, and refuses a bad choice before any layer is changed."""

import difflib

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from chunk_trl.curlora.config import CURLoRAConfig
from chunk_trl.curlora.layer import weight_shape
from chunk_trl.errors import InputError
from chunk_trl.models.adapters.experts import fused_weights
from chunk_trl.models.adapters.peft_internals import is_target
from chunk_trl.models.adapters.targets import ALL_LINEAR, is_bypassed, linear_layers
from chunk_trl.models.split_weights import is_partitioned
from chunk_trl.models.towers import lies_in, towers

_NARROW = 16  # a layer this many times as long as it is wide is a gate, whose size says nothing of a good rank


def resolve_targets(config: CURLoRAConfig, model: nn.Module) -> dict[str, nn.Module]:
    """The base layers to adapt, by name. Like PEFT, this writes out "all-linear" in the config."""
    layers = _base_layers(model)
    asked = config.target_modules
    everything = isinstance(asked, str) and asked.lower() == ALL_LINEAR
    if everything:
        left_out = towers(model)
        experts = {name for name, layer in layers.items() if _is_whole_experts(layer) and not lies_in(name, left_out)}
        config.target_modules = (linear_layers(config, model) & layers.keys()) | experts
    elif not isinstance(asked, str):
        # PEFT is content when one name of several matches; a mistyped one would go untrained.
        for target in sorted(asked or ()):
            if not any(name == target or name.endswith(f".{target}") for name in layers):
                raise InputError(f"target_modules: {target!r} matches no layer. {_choices(target, layers)}")

    targets = {name: layer for name, layer in layers.items() if is_target(config, name)}
    if not targets:
        raise InputError(
            f"target_modules {asked!r} matches no layer outside exclude_modules and modules_to_save (a string must "
            f"match a layer's whole name; a list matches the ends of names). {_choices(str(asked), layers)}"
        )
    for name, layer in targets.items():
        if _is_whole_experts(layer):
            continue
        if not isinstance(layer, nn.Linear | Conv1D) or "Router" in type(layer).__name__:
            raise InputError(
                f"target_modules: {name} is a {type(layer).__name__}, and CURLoRA adapts only linear layers and, "
                "except under ZeRO-3, fused experts. Remove it, or train it in full with modules_to_save."
            )
        if is_bypassed(name, model):
            raise InputError(
                f"target_modules: the model reads the weight of {name} without calling the layer, so an adapter "
                "there would never train. Remove it."
            )
    _check_rank(config, targets, spare_gates=everything)
    return targets


def _base_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Every module by name, as it was before any adapter."""
    layers: dict[str, nn.Module] = {}
    adapted: tuple[str, ...] = ()
    for name, module in model.named_modules():
        if name and not name.startswith(adapted):
            layers[name] = module
            if isinstance(module, BaseTunerLayer):
                layers[name] = module.get_base_layer()
                adapted += (f"{name}.",)
    return layers


def _is_whole_experts(layer: nn.Module) -> bool:
    names = fused_weights(layer)
    return bool(names) and not is_partitioned(getattr(layer, names[0]))


def _check_rank(config: CURLoRAConfig, targets: dict[str, nn.Module], *, spare_gates: bool) -> None:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, layer in targets.items():
        fused = {f"{name}.{weight}": tuple(getattr(layer, weight).shape[1:]) for weight in fused_weights(layer)}
        shapes |= fused or {name: weight_shape(layer)}
    narrowest = min(map(min, shapes.values()))
    if spare_gates:
        shapes = {name: shape for name, shape in shapes.items() if max(shape) < _NARROW * min(shape)} or shapes
    name = min(shapes, key=lambda name: min(shapes[name]))
    rows, columns = shapes[name]
    if not config.shrink_rank and config.r is not None and config.r > min(rows, columns):
        raise InputError(
            f"CURLoRA's rank r={config.r} is above the size of {name}, which has {rows} rows and {columns} columns to "
            f"draw from. Set r (--lora_r) to at most {min(rows, columns)}, or leave it unset to fit each layer."
        )
    config.shrink_rank |= narrowest < (config.r or 0)  # the saved config names its layers, the gates among them


def _choices(target: str, layers: dict[str, nn.Module]) -> str:
    usable = (name for name, layer in layers.items() if isinstance(layer, nn.Linear | Conv1D) or fused_weights(layer))
    names = sorted({name.rpartition(".")[2] for name in usable})
    nearest = "".join(f"Did you mean {[name]}? " for name in difflib.get_close_matches(target, names, n=1))
    return f"{nearest}This model's linear layers are: {', '.join(names) or 'none'}."
