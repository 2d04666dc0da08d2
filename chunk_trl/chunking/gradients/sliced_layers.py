"""Linear, Conv1D and Embedding layers whose backward pass computes the active slices' gradients and no others.

An active weight has `requires_grad` set, so any use of it that is not caught here, by a parent module or by a layer
with a forward pass of its own, still gets a correct gradient through `Site.take_gradient`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from chunk_trl.chunking.gradients.sites import Site, add_product, compute_dtype

LINEAR_LAYERS = (nn.Linear, Conv1D)
SLICED_LAYERS = (*LINEAR_LAYERS, nn.Embedding)
_ALL = slice(None)


class _Linear(torch.autograd.Function):
    """`transposed` says that the weight is stored as (in, out), as Conv1D stores it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, site: Site, transposed: bool) -> Tensor:
        dtype = compute_dtype(inputs)
        x = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
        in_out = (weight if transposed else weight.T).to(dtype)
        # Autograd forbids changing a custom function's output in place if it is a view, so fill a fresh tensor.
        outputs = x.new_empty(*inputs.shape[:-1], in_out.shape[1])
        y = outputs.view(-1, in_out.shape[1])
        if bias is None:
            torch.mm(x, in_out, out=y)
        else:
            torch.addmm(bias.to(dtype), x, in_out, out=y)
        narrow = None
        if site.factors:
            narrow = x @ site.factors.down.to(dtype).T
            y.addmm_(narrow, site.factors.up.to(dtype).T, alpha=site.factors.scale)
        ctx.save_for_backward(x, narrow)
        ctx.weight, ctx.site, ctx.transposed, ctx.shape = weight, site, transposed, inputs.shape
        return outputs

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, narrow = ctx.saved_tensors
        g = output_gradient.reshape(-1, output_gradient.shape[-1]).to(x.dtype)
        by_row, by_column = (x, g) if ctx.transposed else (g, x)
        for part in ctx.site.slices:
            rows, columns = part.piece.index
            add_product(part.gradient, by_row[:, rows].T, by_column[:, columns])
        dx = g @ (ctx.weight.T if ctx.transposed else ctx.weight).to(g.dtype) if ctx.needs_input_grad[0] else None
        if factors := ctx.site.factors:
            narrow_gradient = g @ factors.up.to(g.dtype)
            add_product(factors.up_gradient, g.T, narrow, factors.scale)
            add_product(factors.down_gradient, narrow_gradient.T, x, factors.scale)
            if dx is not None:
                dx.addmm_(narrow_gradient, factors.down.to(g.dtype), alpha=factors.scale)
        bias_gradient = g.sum(0) if ctx.needs_input_grad[2] else None
        return None if dx is None else dx.view(ctx.shape), None, bias_gradient, None, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_idx: int | None, site: Site) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.padding_idx, ctx.site = padding_idx, site
        outputs = weight.new_empty(*ids.shape, weight.shape[1])
        torch.index_select(weight, 0, ids.reshape(-1), out=outputs.view(-1, weight.shape[1]))
        return outputs

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[None, ...]:
        ids = ctx.saved_tensors[0].reshape(-1).long()
        g = output_gradient.reshape(len(ids), -1)

        def add_rows(rows: range, total: Tensor, columns: slice = _ALL) -> None:
            inside = (ids >= rows.start) & (ids < rows.stop)
            if ctx.padding_idx is not None:
                inside &= ids != ctx.padding_idx
            # The other tokens add zeros to rows all over, since picking some would make the host wait for the device.
            where, values = (ids - rows.start) % len(rows), g[:, columns].float().masked_fill(~inside[:, None], 0)
            # Each is the form that adds repeated ids in a fixed order on its device, as an exact resume needs.
            if g.device.type == "cpu":
                total.index_add_(0, where, values)
            else:
                total.index_put_((where,), values, accumulate=True)

        def gradient_of(rows: range) -> Tensor:
            add_rows(rows, total := g.new_zeros(len(rows), g.shape[1], dtype=torch.float32))
            return total

        if ctx.site.step:
            ctx.site.terms.append(gradient_of)
        else:
            for part in ctx.site.slices:
                add_rows(part.piece.rows, part.gradient, part.piece.index[1])
        return None, None, None, None


class SlicedLayer(TorchFunctionMode):
    """Reroutes one layer's use of its weight, until `remove()`.

    The layer's own forward still runs, so subclasses (Gemma's scaled embedding, OPT's shifted positions) and
    accelerate's device hooks keep their behaviour.
    """

    def __init__(self, layer: nn.Module, site: Site) -> None:
        super().__init__()
        self.layer, self.site = layer, site
        self.own_forward = layer.__dict__.get("forward")
        self.stock_forward = layer.forward
        plain = self.own_forward is None and type(layer).forward is nn.Linear.forward
        layer.forward = self._plain_linear if plain else self._forward

    def remove(self) -> None:
        del self.layer.forward
        if self.own_forward is not None:
            self.layer.forward = self.own_forward

    def _plain_linear(self, input: Tensor) -> Tensor:
        # Quicker than the mode, and not misled when ZeRO-3 has replaced `functional.linear`.
        return _Linear.apply(input, self.layer.weight, self.layer.bias, self.site, False)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            return self.stock_forward(*args, **kwargs)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        weight, kwargs = self.layer.weight, kwargs or {}
        if func is functional.linear and len(args) > 1 and args[1] is weight:
            return _Linear.apply(args[0], weight, args[2] if len(args) > 2 else kwargs.get("bias"), self.site, False)
        if func is torch.addmm and len(args) == 3 and args[2] is weight and args[0].ndim == 1 and not kwargs:
            return _Linear.apply(args[1], weight, args[0], self.site, True)
        if func is functional.embedding and args[1] is weight:
            plain = kwargs["max_norm"] is None and not kwargs["scale_grad_by_freq"]
            if plain:
                return _Embedding.apply(args[0], weight, kwargs["padding_idx"], self.site)
        return func(*args, **kwargs)
