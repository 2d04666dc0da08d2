"""A weight that counts as being on the device, and is fetched by whichever operation needs its values.

Views of it fetch nothing, so what autograd saves of a weight takes no room until the backward pass uses it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...errors import RunError
from .window import Home

aten = torch.ops.aten
_LIKE = (aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like)
_NEW = (aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty_strided)


class Streamed(Tensor):
    """Code that may not import this class knows it by `on_host`."""

    home: Home
    rest: Tensor  # the view of `home.values` that this tensor stands for
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, home: Home, rest: Tensor) -> Self:
        layout = {"strides": rest.stride(), "storage_offset": rest.storage_offset()}
        made = Tensor._make_wrapper_subclass(cls, rest.shape, **layout, dtype=rest.dtype, device=home.window.device)  # type: ignore[arg-type]
        made.home, made.rest = home, rest
        return made

    def on_host(self) -> Tensor:
        """The current values, without a copy. They may be changed, until the weight's next use."""
        self.home.window.on_host(self.home)
        return self.rest

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return Streamed(self.home, self.rest)

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise RunError(
                "A streamed weight keeps its type, shape and device. Change the model before the trainer is built, "
                "or load the saved one."
            )
        if not (isinstance(values, Streamed) and values.rest.is_set_to(self.rest)):
            self.data.copy_(values)

    def numpy(self, *, force: bool = False) -> Any:
        return self.on_host().numpy(force=force)

    def tolist(self) -> Any:
        return self.on_host().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Streamed({self.on_host()!r}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like_self(self.on_host()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._like_self(self.on_host().to(self.device, copy=True))

    def _like_self(self, values: Tensor) -> Tensor:
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, Streamed) and (result := first._without_fetching(func, args[1:], kwargs)) is not None:
            return result
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        changes = (each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write)
        written = {id(tensor) for name in changes for tensor in _tensors(given.get(name))}
        stands_for: dict[int, Tensor] = {}
        with ExitStack() as uses:

            def fetch(value: Any) -> Any:
                if isinstance(value, Streamed):
                    stands_for[id(values := uses.enter_context(fetched(value, write=id(value) in written)))] = value
                    return values
                return value

            result = func(*_each(fetch, args), **{name: _each(fetch, value) for name, value in kwargs.items()})
            return _each(lambda value: stands_for.get(id(value), value), result)

    def _without_fetching(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """None if the operation needs the values on the device."""
        # Below autograd, `to` and `reshape` arrive as they are, and have yet to turn out a view or a copy.
        if func.is_view and (result := func.decompose(self, *args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view or func is aten._unsafe_view.default:
            with torch.inference_mode(self.is_inference()):  # a view is of its base's kind
                return _each(lambda view: Streamed(self.home, view), func(self.rest, *args, **kwargs))
        if func.overloadpacket in (*_LIKE, *_NEW):
            return func(self.rest, *args, **kwargs | {"device": kwargs.get("device") or self.device})
        if func is aten._to_copy.default and kwargs.get("device") not in (None, self.device):
            return func(self.on_host(), *args, **kwargs)
        if self.home.table and self.home.copy is None:
            if func is aten.embedding.default:
                return func(self.on_host(), args[0].cpu(), *args[1:], **kwargs).to(self.device)
            if func.overloadpacket is aten.index_select:
                rows = torch.index_select(self.on_host(), args[0], args[1].cpu())
                return kwargs["out"].resize_(rows.shape).copy_(rows) if "out" in kwargs else rows.to(self.device)
        return None


def fetched(values: Tensor, *, write: bool) -> AbstractContextManager[Tensor]:
    """An ordinary tensor on the device, for a kernel that takes no other, or for many operations in a row."""
    if not isinstance(values, Streamed):
        return nullcontext(values)
    return values.home.window.using(values.home, values.rest, write=write)


def _each(change: Callable[[Any], Any], value: Any) -> Any:
    return type(value)(_each(change, part) for part in value) if isinstance(value, list | tuple) else change(value)


def _tensors(value: Any) -> Iterator[Any]:
    yield from value if isinstance(value, list | tuple) else [value]
