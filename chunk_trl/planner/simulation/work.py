"""What a traced step costs beside its tensors: its arithmetic, and each optimizer's state."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_grouped_mm")
_LOOKUPS = ("embedding", "index", "index_select", "gather")  # they read no more than they return
_SCATTERS = ("index_add_", "index_put_", "scatter_", "scatter_add_")  # they write no more than they are given
_ATTENTION_BLOCK = 512
_MOST_IN_32_BITS = 2**31 - 2**20  # a cut may move by a row


class Call(NamedTuple):
    flops: int = 0  # in matrix products and attention
    dtype: torch.dtype | None = None  # of those
    moved: int = 0  # bytes, read and written
    draws: int = 0  # random numbers


Work = Counter[Call]


def call_of(func: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Call:
    name = func.__name__.partition(".")[0]
    if "empty" in name:
        return Call()
    read = inputs[1:] if name in ("copy_", "zero_", "fill_") or name.startswith("new_") or "_like" in name else inputs
    written = outputs or inputs  # an operation on lists returns nothing
    if name in _LOOKUPS:
        read = outputs
    elif name in _SCATTERS:
        read = written = inputs[1:]
    moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in (*read, *written))
    if name in _PRODUCTS:
        left, right = inputs[1:3] if "add" in name else inputs[:2]
        return Call(2 * left.numel() * right.shape[-1], left.dtype, moved)
    if name.startswith("_scaled_dot_product"):
        backward = name.endswith("backward")
        query, key = inputs[1:3] if backward else inputs[:2]
        flops = (10 if backward else 4) * query.numel() * key.shape[-2]
        # Attention runs at about half a plain product's rate. Without a mask, it skips the later half of a long row.
        skips = len(inputs) == (6 if backward else 3) and key.shape[-2] > _ATTENTION_BLOCK
        return Call(flops if skips else 2 * flops, query.dtype, moved)
    is_random = torch.Tag.nondeterministic_seeded in func.tags and outputs
    return Call(moved=moved, draws=outputs[0].numel() if is_random else 0)


def state_bytes(name: str, itemsize: int = 4) -> int:
    """Per weight, for one of transformers' `optim` names."""
    moments = (
        0 if name in ("sgd", "adafactor") else 1 if name.startswith(("adagrad", "rmsprop")) or "lion" in name else 2
    )
    return (3 if "ademamix" in name else moments) * (1 if "bit" in name and "32bit" not in name else itemsize)


def fewest_chunks(name: str, weights: int) -> int:
    """bitsandbytes' optimizers count a tensor's values in 32 bits, and a chunk is one tensor."""
    is_bitsandbytes = name.endswith(("8bit", "32bit", "_bnb")) and "torch" not in name
    return weights // _MOST_IN_32_BITS + 1 if is_bitsandbytes or name == "ademamix" else 1


def make_optimizer(name: str, weights: list[nn.Parameter], on_gpu: bool) -> torch.optim.Optimizer:
    if name == "adamw_torch_fused":
        return torch.optim.AdamW(weights, fused=True)
    return torch.optim.AdamW(weights, foreach=on_gpu) if name == "adamw_torch" else _StateOnly(weights, {"name": name})


class _StateOnly(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        for weight in self.param_groups[0]["params"]:
            if not self.state[weight]:
                size = weight.numel() * state_bytes(self.defaults["name"], weight.itemsize)
                self.state[weight]["state"] = torch.zeros(size, dtype=torch.uint8)
