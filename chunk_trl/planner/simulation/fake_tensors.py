"""Fake tensors that cost neither memory nor arithmetic, and a count of the bytes that real ones would take.

A hollow tensor is an ordinary CPU tensor over pages that nothing writes to, so it reads as zeros. An operation on
floats is not run: its outputs take their shapes from torch's meta kernel, which is asked once per distinct call.
Small operations on integers and on single numbers do run, so masks, positions and `.item()` work as in a real step.
Torch's own `FakeTensor` is several times slower, and stops at the first branch on data.
"""

import mmap
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_LARGEST_REAL_TENSOR = 2**22
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE, or Linux refuses more than it has
_MAPPING = {"flags": mmap.MAP_PRIVATE | _NO_RESERVE} if hasattr(mmap, "MAP_PRIVATE") else {}
_RUN = object()
_outcomes: dict[Any, Any] = {}


@dataclass(frozen=True)
class _New:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int

    @classmethod
    def like(cls, meta: Tensor) -> "_New":
        return cls(tuple(meta.shape), meta.stride(), meta.dtype, meta.untyped_storage().nbytes())

    def make(self) -> Tensor:
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)
        pages = torch.frombuffer(mmap.mmap(-1, self.nbytes, **_MAPPING), dtype=torch.uint8)
        return torch.empty(0, dtype=self.dtype).set_(pages.untyped_storage(), 0, self.shape, self.stride)


@dataclass(frozen=True)
class _Given:
    """An output that is one of the inputs."""

    position: int


class FakeTensors(TorchDispatchMode):
    """Inside the block new tensors are hollow, and their bytes are charged to `part` for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.part = self.moment = self.peak_moment = ""
        self.peak = 0
        self.parts_at_peak: Counter[str] = Counter()
        self._total = 0
        self._parts: Counter[str] = Counter()
        self._live: dict[int, tuple[str, int, Any]] = {}

    @contextmanager
    def charging(self, part: str) -> Iterator[None]:
        """Charge to this part; under the name "", to none."""
        before, self.part = self.part, part
        try:
            yield
        finally:
            self.part = before

    def recharge(self, tensor: Tensor, part: str) -> None:
        if entry := self._live.get(key := id(tensor.untyped_storage())):
            self._parts.update({entry[0]: -entry[1]})
            self._parts.update({part: entry[1]})
            self._live[key] = (part, *entry[1:])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        if func is torch.ops.aten.index.Tensor:  # the size of x[mask] depends on the mask alone
            args = (args[0], [part for index in args[1] for part in _as_positions(index)])
        inputs: list[Tensor] = []
        key = (func, _describe(args, inputs), tuple(kwargs), _describe(tuple(kwargs.values()), inputs))
        if key not in _outcomes:
            _outcomes[key] = _outcome(func, args, kwargs, inputs)
        if (outcome := _outcomes[key]) is not _RUN:
            return self._build(outcome, inputs)
        result = func(*args, **kwargs)
        given = [tensor.untyped_storage() for tensor in inputs]
        for output in result if isinstance(result, tuple | list) else [result]:
            if isinstance(output, Tensor) and not any(output.untyped_storage() is storage for storage in given):
                self._charge(output)
        return result

    def _build(self, outcome: Any, inputs: list[Tensor]) -> Any:
        if isinstance(outcome, _New):
            return self._charge(outcome.make())
        if isinstance(outcome, tuple | list):
            return type(outcome)([self._build(part, inputs) for part in outcome])
        return inputs[outcome.position] if isinstance(outcome, _Given) else outcome

    def _charge(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if self.part and not tensor.is_meta and (key := id(storage)) not in self._live:
            self._live[key] = (self.part, size := storage.nbytes(), weakref.ref(storage, lambda _: self._free(key)))
            self._parts[self.part] += size
            self._total += size
            if self._total > self.peak:
                self.peak, self.peak_moment, self.parts_at_peak = self._total, self.moment, self._parts.copy()
        return tensor

    def _free(self, key: int) -> None:
        part, size, _ = self._live.pop(key)
        self._parts[part] -= size
        self._total -= size


def _as_positions(index: Tensor | None) -> tuple[Tensor | None, ...]:
    return index.nonzero(as_tuple=True) if index is not None and index.dtype == torch.bool else (index,)


def _describe(value: Any, tensors: list[Tensor]) -> Any:
    """All that decides an operation's outputs' shapes, in a hashable form. Tensors are collected on the way."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, tuple | list):
        return tuple([_describe(item, tensors) for item in value])
    return None if isinstance(value, torch.Generator) else (type(value), value)


def _outcome(func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
    """How to make the outputs, or `_RUN`."""
    if torch.Tag.inplace_view in func.tags or func.namespace == "profiler":
        return _RUN
    metas: list[Tensor] = []

    def to_meta(value: Any) -> Any:
        if isinstance(value, Tensor):
            metas.append(torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta"))
            return metas[-1]
        if isinstance(value, torch.device):
            return torch.device("meta")
        return None if isinstance(value, torch.Generator) else value

    meta_args, meta_kwargs = tree_map(to_meta, (args, kwargs))
    if not inputs:
        meta_kwargs["device"] = torch.device("meta")
    try:
        result = func(*meta_args, **meta_kwargs)
    except (RuntimeError, NotImplementedError, TypeError):  # the result depends on the data, as for `.item()`
        return _RUN
    outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    positions = {id(meta): position for position, meta in enumerate(metas)}
    storages = [meta.untyped_storage() for meta in metas]
    new = [output for output in outputs if id(output) not in positions]
    is_view = any(output.untyped_storage() is storage for output in new for storage in storages)
    if is_view or all(map(_is_cheap, (*metas, *outputs))):
        return _RUN

    def describe(output: Any) -> Any:
        if isinstance(output, tuple | list):
            return (list if isinstance(output, list) else tuple)(map(describe, output))
        if not isinstance(output, Tensor):
            return output
        return _Given(positions[id(output)]) if id(output) in positions else _New.like(output)

    return describe(result)


def _is_cheap(tensor: Tensor) -> bool:
    counts = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.uint8)
    return tensor.numel() <= (_LARGEST_REAL_TENSOR if counts else 1)
