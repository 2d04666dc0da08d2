"""Checkpointed activations that wait in host memory, as with transformers' `offload`, which insists on pinning it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from chunk_trl.chunking.offload import pinned


def offload_pinned_or_not(model: nn.Module) -> None:
    """Call it once checkpointing is on, with `offload`."""
    module: Any
    for module in model.modules():
        if isinstance(run := getattr(module, "_gradient_checkpointing_func", None), partial):
            module._gradient_checkpointing_func = partial(_checkpoint, **run.keywords)


def _checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(_to_host, _to_device):
        return checkpoint(function, *args, **kwargs)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    return pinned.cached_like(tensor).copy_(tensor) if tensor.is_cuda else tensor, tensor.device


def _to_device(saved: tuple[Tensor, torch.device]) -> Tensor:
    return saved[0].to(saved[1], non_blocking=True)
