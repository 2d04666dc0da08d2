"""Finds the layers that a config names, and refuses a bad choice before any layer is changed."""

import difflib

from peft.tuners.tuners_utils import BaseTunerLayer, _maybe_include_all_linear_layers, check_target_module_exists
from torch import nn
from transformers.pytorch_utils import Conv1D

from chunk_trl.curlora.config import CURLoRAConfig
from chunk_trl.curlora.layer import weight_shape
from chunk_trl.errors import InputError

# PEFT trains these in full, but says so only after its "all-linear" has claimed them.
_TASK_HEADS = {"TOKEN_CLS": ("classifier", "score"), "QUESTION_ANS": ("qa_outputs",)}


def resolve_targets(config: CURLoRAConfig, model: nn.Module) -> dict[str, nn.Module]:
    """The base layers to adapt, by name. Like PEFT, this writes out "all-linear" in the config."""
    layers = _base_layers(model)
    asked = config.target_modules
    _maybe_include_all_linear_layers(config, model)
    if isinstance(asked, str) and not isinstance(config.target_modules, str):
        heads = set(_TASK_HEADS.get(getattr(config.task_type, "value", config.task_type) or "", ()))
        config.target_modules = {
            name
            for name in config.target_modules or ()
            if name in layers and not _is_bypassed(name, model) and heads.isdisjoint(name.split("."))
        }
    elif not isinstance(asked, str):
        # PEFT is content when one name of several matches; a mistyped one would go untrained.
        for target in sorted(asked or ()):
            if not any(name == target or name.endswith(f".{target}") for name in layers):
                raise InputError(f"target_modules: {target!r} matches no layer. {_choices(target, layers)}")

    targets = {name: layer for name, layer in layers.items() if check_target_module_exists(config, name)}
    if not targets:
        raise InputError(
            f"target_modules {asked!r} matches no layer outside exclude_modules and modules_to_save (a string must "
            f"match a layer's whole name; a list matches the ends of names). {_choices(str(asked), layers)}"
        )
    for name, layer in targets.items():
        if not isinstance(layer, nn.Linear | Conv1D):
            raise InputError(
                f"target_modules: {name} is a {type(layer).__name__}, and CURLoRA adapts only linear layers. "
                "Remove it, or train it in full with modules_to_save."
            )
        if _is_bypassed(name, model):
            raise InputError(
                f"target_modules: the model reads the weight of {name} without calling the layer, so an adapter "
                "there would never train. Remove it."
            )
    _check_rank(config, targets)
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


def _is_bypassed(name: str, model: nn.Module) -> bool:
    """Whether the parent hands this layer's weight to a fused kernel: torch's attention, or a Mamba mixer."""
    parent_name, _, child = name.rpartition(".")
    parent = model.get_submodule(parent_name)
    is_mamba = hasattr(parent, "A_log") and type(parent).__name__.endswith("Mixer")
    return isinstance(parent, nn.MultiheadAttention) or (is_mamba and child in ("out_proj", "dt_proj"))


def _check_rank(config: CURLoRAConfig, targets: dict[str, nn.Module]) -> None:
    name = min(targets, key=lambda name: min(weight_shape(targets[name])))
    rows, columns = weight_shape(targets[name])
    if not config.shrink_rank and config.r is not None and config.r > min(rows, columns):
        raise InputError(
            f"CURLoRA's rank r={config.r} is above the size of {name}, which has {rows} rows and {columns} columns to "
            f"draw from. Set r (--lora_r) to at most {min(rows, columns)}, or leave it unset to fit each layer."
        )


def _choices(target: str, layers: dict[str, nn.Module]) -> str:
    names = sorted({name.rpartition(".")[2] for name, layer in layers.items() if isinstance(layer, nn.Linear | Conv1D)})
    nearest = "".join(f"Did you mean {[name]}? " for name in difflib.get_close_matches(target, names, n=1))
    return f"{nearest}This model's linear layers are: {', '.join(names) or 'none'}."
