"""Keeps U in fp32 on a quantized base, where TRL's trainers cast every trainable parameter to bf16."""

from typing import Any

import torch
from torch import nn
from transformers.integrations.deepspeed import deepspeed_config

_DATA: Any = torch.Tensor.data


class Float32Parameter(nn.Parameter):
    """A parameter on which `p.data = p.data.to(torch.bfloat16)` has no effect.

    Late in a run Adam's steps are smaller than bf16 can add to U, and would be dropped without a sign. Casting back
    afterwards would need a call by the user, and would already have rounded a trained U.
    """

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True) -> "Float32Parameter":
        # accelerate and PEFT move a parameter by passing it to its own class, which torch refuses for a subclass.
        return torch.Tensor._make_subclass(cls, data.detach().float(), requires_grad)

    @property
    def data(self) -> torch.Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # DeepSpeed points parameters into its own half-precision buffer, and keeps the fp32 copy itself.
        if value.dtype in (torch.bfloat16, torch.float16) and deepspeed_config() is None:
            is_cast = torch.equal(value, self.data.to(value))
            value = (self.data if is_cast else value).to(value.device, torch.float32)
        _DATA.__set__(self, value)
