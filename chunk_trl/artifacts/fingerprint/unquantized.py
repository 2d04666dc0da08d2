"""Run a quantized model as it will be once merged: with the float weights that it was quantized from, or dequantized.

Quantization moves log-probabilities further than many a fine-tune does, so the live model alone cannot tell a good
merge from the bare base. Each layer's float weight is read from disk for the moment of its product.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.utils.integrations import dequantize_bnb_weight
from torch import nn

from chunk_trl.artifacts.base import SAMPLE, differing
from chunk_trl.artifacts.fingerprint.probe import dtype_name
from chunk_trl.errors import InputError
from chunk_trl.model_folder import naming
from chunk_trl.model_folder.shards import Stored
from chunk_trl.model_folder.source import find_base
from chunk_trl.models.adapted import plain_name
from chunk_trl.models.adapters.internals import is_quantized, was_conv1d

Weights = dict[nn.Module, Callable[[], torch.Tensor]]
"""For each quantized layer, what gives the float weight to compute with."""


def quantized_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By the plain name of the layer's weight."""
    return {plain_name(f"{name}.weight"): module for name, module in model.named_modules() if is_quantized(module)}


def float_weights(model: Any, revision: str | None, marks: dict[str, str]) -> Weights | None:
    """Those that the layers were quantized from; None if the base is stored quantized, or is not at hand."""
    try:
        base = find_base(model.name_or_path, revision)
        if getattr(base.config(), "quantization_config", None):
            return None
        checkpoint = base.checkpoint()
    except InputError:
        return None
    names = {plain_name(name): weight for name, weight in model.named_parameters(remove_duplicate=False)}
    stored = {name: checkpoint[key] for name, key in naming.locate(model, checkpoint, names).direct.items()}
    layers = quantized_layers(model)
    if not layers or not layers.keys() <= stored.keys():
        return None
    if differing(marks, lambda name: stored[name].read(0, SAMPLE) if name in stored else None):
        return None
    return {layer: partial(_read, layer, stored[name]) for name, layer in layers.items()}


def dequantized_weights(model: nn.Module) -> Weights:
    layers: Any = quantized_layers(model).values()
    return {layer: partial(dequantize_bnb_weight, layer.weight, getattr(layer, "state", None)) for layer in layers}


def describe_quantization(model: Any) -> dict[str, Any] | None:
    """What a merge needs to make the quantized weights again from the float ones."""
    if not (layers := quantized_layers(model)):
        return None
    settings = {"dtype": dtype_name(model.dtype)}
    if state := getattr(next(iter(layers.values())).weight, "quant_state", None):
        settings = {"dtype": dtype_name(state.dtype), "quant_type": state.quant_type, "double_quant": state.nested}
    return {"settings": settings, "layers": list(layers)}


def _read(layer: nn.Module, stored: Stored) -> torch.Tensor:
    weight = stored.read().view(stored.shape)
    return weight.T if was_conv1d(layer) else weight


def _forward(layer: Any, weight: Callable[[], torch.Tensor], inputs: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(inputs, weight().to(inputs), None if layer.bias is None else layer.bias.to(inputs))


@contextmanager
def unquantized(weights: Weights) -> Iterator[None]:
    wrapped = {layer: vars(layer).get("forward") for layer in weights}
    try:
        for layer, weight in weights.items():
            vars(layer)["forward"] = partial(_forward, layer, weight)
        yield
    finally:
        for layer, forward in wrapped.items():
            vars(layer).pop("forward", None)
            if forward is not None:
                vars(layer)["forward"] = forward
