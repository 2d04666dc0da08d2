"""Gives every aten operator a CUDA kernel: one of native/kernels.h, or one from here where the CPU's will not do."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten, card = torch.ops.aten, torch.ops.rehearsal
HALF = (torch.float16, torch.bfloat16)
_LIBRARY = torch.library.Library("aten", "IMPL")
# torch's own code serves for these, which only choose a device, or look at no values.
_LEFT_ALONE = ("_to_copy", "clone", "is_pinned", "_pin_memory", "is_same_size", "_has_same_storage_numel")
_VIEWS = ("set_", "is_set_to", "_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


def register(capability: tuple[int, int]) -> None:
    own = {
        "resize_": _resize,
        "addmm.dtype_out": _add_product,
        "histc": partial(_on_host, _histogram),
        "_softmax": partial(_on_host, partial(_softmax, aten._softmax)),
        "_log_softmax": partial(_on_host, partial(_softmax, aten._log_softmax)),
        "_softmax_backward_data": partial(_on_host, partial(_softmax_backward, aten._softmax_backward_data)),
        "_log_softmax_backward_data": partial(_on_host, partial(_softmax_backward, aten._log_softmax_backward_data)),
        "scaled_dot_product_attention": partial(_attention, capability),
    }
    with warnings.catch_warnings(action="ignore"):  # about replacing kernels
        for name, kernel in own.items():
            _LIBRARY.impl(name, kernel, "CUDA")
        _LIBRARY.impl("scaled_dot_product_attention", own["scaled_dot_product_attention"], "AutogradCUDA")
        for qualified in torch._C._dispatch_get_all_op_names():
            if qualified.startswith("aten::") and qualified.removeprefix("aten::") not in own:
                _give_native_kernel(qualified)


def _give_native_kernel(qualified: str) -> None:
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
    if not any(map(has_kernel, ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"))):
        return
    name, _, overload = qualified.removeprefix("aten::").partition(".")
    operator = getattr(getattr(aten, name), overload or "default")
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags or name in _VIEWS
    is_left_alone = is_view or name in _LEFT_ALONE or name.endswith("_like") or name.startswith(("new_", "sym_"))
    if has_kernel("CPU") or not is_left_alone:
        card.give_kernel(qualified, is_view)


def _on_host(compute: Callable[..., Tensor], *args: Any) -> Tensor:
    with torch._C._AutoDispatchBelowADInplaceOrView():
        result = card.on_card(compute(*(card.on_host(each) if isinstance(each, Tensor) else each for each in args)))
    card.launch("a kernel", [each for each in args if isinstance(each, Tensor)], [result])
    return result


def _histogram(values: Tensor, *args: Any) -> Tensor:
    return aten.histc(values.float(), *args).to(values.dtype)


def _softmax(operator: Any, values: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return operator(values.float() if half_to_float else values, dim, False)


def _softmax_backward(operator: Any, gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return operator(gradient, output, dim, output.dtype).to(dtype)


def _add_product(base: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype, *, out: Tensor, **scales: Any) -> Any:
    return torch.addmm(base.to(dtype), left.to(dtype), right.to(dtype), out=out, **scales)


def _resize(tensor: Tensor, size: list[int], memory_format: Any = None) -> Tensor:
    if list(tensor.shape) != list(size):
        card.take_over(tensor, card.on_host(tensor).clone().resize_(size))
    return tensor


def _attention(
    capability: tuple[int, int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Chooses as torch does on a card. The CPU's flash kernel stands for both of those that need linear memory."""
    flash = capability >= (8, 0) and query.dtype in HALF and attn_mask is None
    efficient = query.size(-3) == key.size(-3) and (capability >= (8, 0) or query.dtype != torch.bfloat16)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    if (flash or efficient) and not dropout_p:
        fused = aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]
    quadratic = aten._scaled_dot_product_attention_math
    with torch.autocast("cuda", enabled=False):
        return quadratic(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
