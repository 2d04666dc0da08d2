"""Empties, copies and restores an optimizer's state for a slot, in place, without naming Adam's keys."""

from typing import Any

import torch
from torch import Tensor

State = dict[str, Any]

# These treat every weight on its own, so a flat slot trains as its tensors would, and their fresh state is zeros.
_TORCH = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop, torch.optim.Adagrad)
_BITSANDBYTES = ("Adam", "Lion", "RMSprop", "SGD")


def is_supported(optimizer: type) -> bool:
    if optimizer.__module__.startswith("bitsandbytes."):
        return optimizer.__name__.removeprefix("Paged").startswith(_BITSANDBYTES)
    return optimizer in _TORCH


def _changing(state: State) -> list[str]:
    return [key for key in state if not key.startswith("qmap")]  # bitsandbytes' code books are constants


def empty(state: State) -> None:
    # In place, since a paged optimizer never frees the buffers it has made.
    for key in _changing(state):
        if isinstance(state[key], Tensor):
            state[key].zero_()
        elif state[key] is not None:
            state[key] = 0


def copy_to_host(state: State) -> State:
    values = {key: state[key] for key in _changing(state)}
    return {key: value.to("cpu", copy=True) if isinstance(value, Tensor) else value for key, value in values.items()}


def restore(state: State, saved: State) -> None:
    for key, value in saved.items():
        if isinstance(value, Tensor):
            state[key].copy_(value)
        else:
            state[key] = value
