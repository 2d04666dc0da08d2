"""Loads a checkpoint's weights one tensor at a time. The stock trainer holds a second copy of the whole model."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from chunk_trl.errors import InputError


def require_same_weights(model: nn.Module, files: list[Path]) -> None:
    """The files must hold this model's tensors, all of them and no others."""
    targets = model.state_dict(keep_vars=True)
    shapes: dict[str, Any] = {}
    for file in files:
        with safe_open(file, "pt") as saved:
            shapes |= {name: saved.get_slice(name).get_shape() for name in saved.keys()}  # noqa: SIM118
    if difference := _difference(model, targets, shapes):
        raise InputError(
            f"{files[0].parent} was trained with other weights than this model's: {difference}. Resume with the model "
            "that it was started with, or start a new run with the checkpoint as its model."
        )


def load_weights(model: nn.Module, files: list[Path]) -> None:
    targets = model.state_dict(keep_vars=True)
    for file in files:
        with safe_open(file, "pt", backend="pread") as saved, torch.no_grad():
            for name in saved.keys():  # noqa: SIM118
                targets[name].copy_(saved.get_tensor(name))


def _difference(model: nn.Module, targets: dict[str, torch.Tensor], shapes: dict[str, list[int]]) -> str | None:
    for name, shape in shapes.items():
        if name not in targets:
            return f"the model has no {name}"
        if list(targets[name].shape) != shape:
            return f"{name} is {shape} there and {list(targets[name].shape)} here"
    covered = {id(targets[name]) for name in shapes}  # a tied weight is saved under one of its names
    missing = (name for name, weight in model.named_parameters() if weight.requires_grad and id(weight) not in covered)
    return next((f"it has no {name}" for name in missing), None)
