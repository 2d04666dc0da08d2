"""Steers transformers past two choices of kernel that fail on older cards and with an older torch.

Both go through its registries, so they hold for every model in the process. Neither changes what a model computes. The
check's fresh process uses this file, so it imports none of chunk_trl.
"""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.moe import ExpertsInterface


@cache
def suit_kernels_to_card() -> None:
    """Call it before a model runs."""
    if torch.cuda.is_available():
        AttentionInterface.register("sdpa", partial(_attention, AttentionInterface()["sdpa"]))
        experts = ExpertsInterface()
        ExpertsInterface.register("auto", partial(_experts, experts["auto"], experts["grouped_mm"]))


def _attention(
    stock: Callable[..., Any], module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Where torch has no flash kernel, give it what its memory-efficient one takes, or it builds the whole square.

    That kernel takes no grouped heads, and below compute capability 8 no bf16.
    """
    if not query.is_cuda or query.shape[2] == 1:
        return stock(module, query, key, value, *args, **kwargs)
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    is_old = torch.cuda.get_device_capability(query.device) < (8, 0)
    has_flash = torch.backends.cuda.is_flash_attention_available() and not is_old and dtype != torch.float32
    if not has_flash and (groups := getattr(module, "num_key_value_groups", 1)) > 1:
        key, value = (each.repeat_interleave(groups, dim=1) for each in (key, value))
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))  # all else that `stock` reads of it
    if not (is_old and dtype == torch.bfloat16):
        return stock(module, query, key, value, *args, **kwargs)
    with torch.autocast("cuda", enabled=False):
        options = {name: _widened(each) for name, each in kwargs.items()}
        output, weights = stock(module, *map(_widened, (query, key, value, *args)), **options)
    return output.to(dtype), weights


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _experts(auto: Callable[..., Any], grouped: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """`auto` chooses by the card's memory clock, which an older torch does not report. It trains with `grouped`."""
    device = next(module.parameters()).device
    can_choose = device.type != "cuda" or hasattr(torch.cuda.get_device_properties(device), "memory_clock_rate")
    return (auto if can_choose else grouped)(module, *args, **kwargs)
