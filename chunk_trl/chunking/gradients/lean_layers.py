"""Llama's RMSNorm and gated MLP, with less memory traffic and fewer saved activations than autograd gives them.

Many families have copies of these two. They are known by their code, so a layer that differs keeps its own, as does one
that Liger or a Hub kernel has taken over. All is plain torch, and so the same on a card, on a CPU and in the planner.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

_SILU = (nn.SiLU, type(ACT2FN["silu"]))


class _RMSNorm(torch.autograd.Function):
    """Makes no fp32 copy of 16-bit states."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        norms = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
        scales = norms.square_().div_(states.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, scales)
        return _scaled(states, scales).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states, weight, scales = ctx.saved_tensors
        normed = _scaled(states, scales)
        products = (gradient * normed).reshape(-1, len(weight))
        along = (products @ weight[:, None]).view(scales.shape)
        result = (gradient * weight).addcmul_(normed, along, value=-1 / len(weight)).mul_(scales)
        return result, products.sum(0) if ctx.needs_input_grad[1] else None, None


class _GatedProduct(torch.autograd.Function):
    """`silu(gate) * up`, whose first factor is computed again instead of kept."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return nn.functional.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(gradient * up, gate), nn.functional.silu(gate).mul_(gradient)


def _scaled(states: Tensor, scales: Tensor) -> Tensor:
    return torch.mul(states, scales, out=torch.empty_like(states))


def _norm(layer: Any, states: Tensor) -> Tensor:
    # In fp16 a sum over a row of scaled gradients could overflow.
    if states.dtype == layer.weight.dtype and states.dtype in (torch.bfloat16, torch.float32):
        return _RMSNorm.apply(states, layer.weight, layer.variance_epsilon)
    return type(layer).forward(layer, states)


def _mlp(layer: Any, states: Tensor) -> Tensor:
    return layer.down_proj(_GatedProduct.apply(layer.gate_proj(states), layer.up_proj(states)))


class LeanLayers:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        for layer in model.modules():
            if _is_copy(layer, LlamaRMSNorm) and layer.weight.ndim == 1:
                self._forwards[layer] = partial(_norm, layer)
            elif _is_copy(layer, LlamaMLP) and type(layer.act_fn) in _SILU:
                self._forwards[layer] = partial(_mlp, layer)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """For a forward pass and its backward pass, which may recompute it."""
        self._model.train()  # now, since a change of mode has the `kernels` library set each layer's forward anew
        free = [layer for layer in self._forwards if "forward" not in vars(layer)]
        for layer in free:
            layer.forward = self._forwards[layer]
        try:
            yield
        finally:
            for layer in free:
                vars(layer).pop("forward", None)


def _is_copy(layer: nn.Module, original: type[nn.Module]) -> bool:
    code, wanted = (getattr(kind.forward, "__code__", None) for kind in (type(layer), original))
    return all(getattr(code, part, None) == getattr(wanted, part) for part in ("co_code", "co_consts", "co_names"))
