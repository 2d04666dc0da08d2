"""Empties, reads and restores an optimizer's state for a slot, in place, without naming Adam's keys."""

from typing import Any

import torch
from torch import Tensor

from chunk_trl.errors import InputError
from chunk_trl.models.split_weights import local_part

State = dict[str, Any]

# These treat every weight on its own, so a flat slot trains as its tensors would, and their fresh state is zeros.
_TORCH = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop, torch.optim.Adagrad)
_BITSANDBYTES = ("Adam", "Lion", "RMSprop", "SGD")


def is_supported(optimizer: type) -> bool:
    if optimizer.__module__.startswith("bitsandbytes."):
        return optimizer.__name__.removeprefix("Paged").startswith(_BITSANDBYTES)
    return optimizer in _TORCH


def common_settings(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """What its groups share, with the weight decay of those that have one."""
    first, *others = ({name: group[name] for name in optimizer.defaults} for group in optimizer.param_groups)
    decays = {group["weight_decay"] for group in (first, *others)} - {0}
    differing = {name for group in others for name in first if name != "weight_decay" and group[name] != first[name]}
    if differing or len(decays) > 1:
        raise InputError(
            f"create_optimizer gives groups of weights their own {min(differing, default='weight_decay')}, and a chunk "
            "mixes weights of all groups. Use one value, or set chunk_tuning=false."
        )
    return first | {"weight_decay": max(decays, default=0.0)}


def _changing(state: State) -> list[str]:
    return [key for key in state if not key.startswith("qmap")]  # bitsandbytes' code books are constants


def empty(state: State) -> None:
    # In place, since a paged optimizer never frees the buffers it has made.
    for key in _changing(state):
        if isinstance(state[key], Tensor):
            state[key].zero_()
        elif state[key] is not None:
            state[key] = 0


def tensors(state: State) -> dict[str, Tensor]:
    """This process's part of the state, without a copy. A plain number becomes a tensor."""
    values = {key: state[key] for key in _changing(state) if state[key] is not None}
    return {key: local_part(v) if isinstance(v, Tensor) else torch.tensor(v) for key, v in values.items()}


def restore(state: State, key: str, value: Tensor) -> None:
    if isinstance(state[key], Tensor):
        live = local_part(state[key])
        live.copy_(value, non_blocking=live.is_cuda)
    else:
        state[key] = value.item()
