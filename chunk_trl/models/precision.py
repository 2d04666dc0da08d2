"""The one rule for precision: which type the weights are held in, and which type is computed in.

A CPU whose own bf16 products are many times slower than fp32 ones computes on bf16 weights in fp32."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import InputError  # relative, for the check's fresh process

TILE = 2**22  # values of the larger operand that exist in fp32 at one time: 16 MiB
aten = torch.ops.aten


def card_has_bf16() -> bool:
    """Cards before Ampere only emulate it, which is slower than fp32."""
    return torch.cuda.is_bf16_supported(including_emulation=False)


def autocast_dtype(args: Any) -> torch.dtype | None:
    return torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None


def choose_precision(device: str, given: Mapping[str, Any], native_bf16: bool | None = None) -> dict[str, Any]:
    """Values for `dtype`, `bf16` and `fp16`. What the user set stands, and the rest is made to agree with it.

    `native_bf16` describes a card that is not there to ask.
    """
    dtype, mixed = given.get("dtype"), _asked_mixed_precision(given)
    if mixed is None:
        mixed = "no"
        if device == "cuda" and dtype != "float32":
            native_bf16 = card_has_bf16() if native_bf16 is None else native_bf16
            mixed = "bf16" if native_bf16 and dtype != "float16" else "no" if dtype == "bfloat16" else "fp16"
            mixed = "no" if given.get(mixed) is False else mixed

    # Chunks and adapters train in fp32 over half-precision weights. Dense training has no such master copy.
    dense = given.get("chunk_tuning") is False and not (given.get("peft_type") or given.get("use_peft"))
    if dtype is None:
        halve = device != "cpu" and not dense and mixed != "no"
        dtype = {"bf16": "bfloat16", "fp16": "float16"}[mixed] if halve else "float32"
    if dense and dtype == "float16":
        raise InputError(
            "--dtype float16 cannot be trained with --chunk_tuning false: Adam's state underflows in float16. "
            "Leave --dtype unset, or keep chunk tuning on."
        )
    return {"dtype": dtype, "bf16": mixed == "bf16", "fp16": mixed == "fp16"}


def _asked_mixed_precision(given: Mapping[str, Any]) -> str | None:
    asked = [name for name in ("bf16", "fp16") if given.get(name)]
    if len(asked) == 2:
        raise InputError("--bf16 and --fp16 are both set. Keep one.")
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION")
    return asked[0] if asked else launcher if launcher in ("bf16", "fp16") else None


def cpu_has_bf16() -> bool:
    if not hasattr(torch.cpu, "get_capabilities"):  # an older torch has only this private test, which AMX passes too
        return torch.cpu._is_avx512_bf16_supported()
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def fp32_products(model: nn.Module | Tensor) -> AbstractContextManager[Any]:
    """Wrap passes of `model` in this. It does nothing unless the model has bf16 weights on such a CPU."""
    needed = not cpu_has_bf16() and any(map(_is_narrow, [model] if isinstance(model, Tensor) else model.parameters()))
    return Fp32Products() if needed else nullcontext()


class Fp32Products(TorchDispatchMode):
    """Sits below autograd, so it serves every model's forward and backward pass. Results are still stored as bf16."""

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _WIDENED or not _is_narrow(args[0]):
            return func(*args, **kwargs)
        return _WIDENED[func](func, *args, **kwargs)


def _is_narrow(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bfloat16 and value.device.type == "cpu"


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.numel() > right.numel():
        return _product(right.T, left.T).T
    left = left.float()
    inner, columns = right.shape
    result = left.new_zeros(len(left), columns)
    if columns >= inner:
        width = max(1, TILE // max(1, inner))
        for into, tile in zip(result.split(width, 1), right.split(width, 1), strict=True):
            into.addmm_(left, tile.float())
    else:
        depth = max(1, TILE // max(1, columns))
        for part, tile in zip(left.split(depth, 1), right.split(depth), strict=True):
            result.addmm_(part, tile.float())
    return result


def _store(result: Tensor, out: Tensor | None) -> Tensor:
    return (result.new_empty(result.shape, dtype=torch.bfloat16) if out is None else out).copy_(result)


def _mm(_: Any, left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    return _store(_product(left, right), out)


def _addmm(
    func: Any, base: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1, out: Tensor | None = None
) -> Tensor:
    result = _product(left, right).mul_(alpha)
    return _store(result.add_(base, alpha=beta) if beta else result, base if func is aten.addmm_.default else out)


def _all_at_once(func: Any, *args: Any, **kwargs: Any) -> Any:
    """For attention, whose operands are activations and need no tiles."""
    args = tuple(value.float() if _is_narrow(value) else value for value in args)
    result = func(*args, **{key: value.float() if _is_narrow(value) else value for key, value in kwargs.items()})
    if func is aten._scaled_dot_product_flash_attention_for_cpu.default:
        return result[0].bfloat16(), result[1]  # the log-sum-exp is fp32 for every input type
    return result.bfloat16() if isinstance(result, Tensor) else tuple(value.bfloat16() for value in result)


_WIDENED: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.mm.default, aten.mm.out), _mm),
    **dict.fromkeys((aten.addmm.default, aten.addmm.out, aten.addmm_.default), _addmm),
    aten.bmm.default: _all_at_once,
    aten.baddbmm.default: _all_at_once,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _all_at_once,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _all_at_once,
}
