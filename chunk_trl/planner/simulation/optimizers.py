"""The optimizer of a trace: torch's own AdamW, or a stand-in that holds as much state as the one that was named."""

from typing import Any

import torch
from torch import nn

_MOST_IN_32_BITS = 2**31 - 2**20  # a cut may move by a row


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
