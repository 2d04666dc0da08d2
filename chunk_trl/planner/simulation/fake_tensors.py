"""Tensors that cost neither memory nor arithmetic, and a count of the bytes and the work that real ones would take.

A fake tensor is an ordinary CPU tensor over pages that all share and none writes to, so it reads as zeros. An operation
on floats is not run: its outputs take their shapes from torch's meta kernel, which is asked once per distinct call.
Small operations on integers and on single numbers do run, so masks, positions and `.item()` work as in a real step.
Torch's own `FakeTensor` is several times slower, and stops at the first branch on data.
"""

import mmap
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from chunk_trl.planner.simulation.work import Call, Work, call_of

_LARGEST_REAL_TENSOR = 2**22
_LARGEST_OWN_BYTES = 2**12
_NO_WORK = Call()
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE, or Linux refuses more than it has
_MAPPING = {"flags": mmap.MAP_PRIVATE | _NO_RESERVE} if hasattr(mmap, "MAP_PRIVATE") else {}
_RUN = object()
_outcomes: dict[Any, tuple[Any, Call]] = {}
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def _zero_pages(size: int) -> mmap.mmap:
    """Shared, so that under `ulimit -v` a trace needs the addresses of its largest tensor and not of all."""
    for pages in _mappings:
        if len(pages) >= size:
            return pages
    _mappings.add(pages := mmap.mmap(-1, size, **_MAPPING))
    return pages


@dataclass(frozen=True)
class _New:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    count: int  # of the values in its storage
    is_real: bool  # operations that do run may write to it

    @classmethod
    def like(cls, meta: Tensor) -> "_New":
        size = meta.untyped_storage().nbytes()
        is_real = size <= _LARGEST_OWN_BYTES or _is_cheap(meta)
        return cls(tuple(meta.shape), meta.stride(), meta.dtype, size // meta.itemsize, is_real)

    def make(self) -> Tensor:
        if self.is_real:
            values = torch.zeros(self.count, dtype=self.dtype)
        else:
            values = torch.frombuffer(_zero_pages(self.count * self.dtype.itemsize), dtype=self.dtype, count=self.count)
        return values.as_strided_(self.shape, self.stride)


@dataclass(frozen=True)
class _Given:
    """An output that is one of the inputs."""

    position: int


class FakeTensors(TorchDispatchMode):
    """Inside the block new tensors are fake, and their bytes are charged to `part` for as long as they live.

    Each operation is counted `times` times in `work`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.part = self.moment = self.peak_moment = ""
        self.peak = self.live = self._highest = 0
        self.work, self.times = Work(), 1
        self.parts_at_peak: Counter[str] = Counter()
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

    @contextmanager
    def counting(self, times: int) -> Iterator[None]:
        before, self.times = self.times, times
        try:
            yield
        finally:
            self.times = before

    def work_of(self, action: Callable[[], object]) -> Work:
        self.work = Work()
        action()
        return self.work.copy()

    def growth_of(self, action: Callable[[], object]) -> int:
        """The most bytes that are live during it, beyond those at its start."""
        before = self._highest = self.live
        action()
        return self._highest - before

    def once_per_shape(self, method: Callable[..., tuple[Tensor, ...]]) -> Callable[..., tuple[Tensor, ...]]:
        """For a method whose operations depend only on its arguments' shapes. A later call has the first one's cost."""
        known: dict[Any, tuple[Work, int, list[_New]]] = {}

        def run(owner: Any, *args: Any) -> tuple[Tensor, ...]:
            if (key := describe(args, [])) not in known:
                outer, before, self._highest = self.work, self.live, self.live
                with self.counting(1):
                    self.work = Work()
                    made = [_New.like(output) for output in method(owner, *args)]
                known[key], self.work = (self.work, self._highest - before, made), outer
            work, temporaries, made = known[key]
            self.work.update({call: count * self.times for call, count in work.items()})
            with self.counting(0):
                torch.empty(temporaries, dtype=torch.uint8)
                return tuple(torch.zeros(output.shape, dtype=output.dtype) for output in made)

        return run

    def recharge(self, tensor: Tensor, part: str) -> None:
        if entry := self._live.get(key := id(tensor.untyped_storage())):
            self._parts.update({entry[0]: -entry[1]})
            self._parts.update({part: entry[1]})
            self._live[key] = (part, *entry[1:])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Another mode's casts arrive whole, from below autograd, and their schema calls them views.
        if func is torch.ops.aten.to.dtype and args[0].dtype != args[1]:
            func, args, kwargs = torch.ops.aten._to_copy.default, args[:1], {"dtype": args[1]}
        if func.is_view:
            self.work[_NO_WORK] += self.times
            return func(*args, **kwargs)
        if func is torch.ops.aten.index.Tensor:  # the size of x[mask] depends on the mask alone
            args = (args[0], [part for index in args[1] for part in _as_positions(index)])
        inputs: list[Tensor] = []
        key = (func, describe(args, inputs), tuple(kwargs), describe(tuple(kwargs.values()), inputs))
        if (known := _outcomes.get(key)) is None:
            known = _outcomes[key] = _outcome(func, args, kwargs, inputs)
        outcome, call = known
        self.work[call] += self.times
        if outcome is not _RUN:
            return self._build(outcome, inputs)
        if (target := _target(func, args, kwargs)) is not None and not target.untyped_storage().resizable():
            return target  # a few values in the shared pages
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
            self.live += size
            self._highest = max(self._highest, self.live)
            if self.live > self.peak:
                self.peak, self.peak_moment, self.parts_at_peak = self.live, self.moment, self._parts.copy()
        return tensor

    def _free(self, key: int) -> None:
        part, size, _ = self._live.pop(key)
        self._parts[part] -= size
        self.live -= size


def _target(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor whose values an operation changes."""
    in_place = func.__name__.partition(".")[0].endswith("_") and torch.Tag.inplace_view not in func.tags
    target = args[0] if in_place else kwargs.get("out")
    return target if isinstance(target, Tensor) else None


def _as_positions(index: Tensor | None) -> tuple[Tensor | None, ...]:
    return index.nonzero(as_tuple=True) if index is not None and index.dtype == torch.bool else (index,)


def describe(value: Any, tensors: list[Tensor]) -> Any:
    """All that decides an operation's outputs' shapes, in a hashable form. Tensors are collected on the way."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, tuple | list):
        return tuple([describe(item, tensors) for item in value])
    return None if isinstance(value, torch.Generator) else (type(value), value)


def _outcome(func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> tuple[Any, Call]:
    """How to make the outputs, or `_RUN`; and the work."""
    if torch.Tag.inplace_view in func.tags or func.namespace == "profiler":
        return _RUN, _NO_WORK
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
        return _RUN, _NO_WORK
    outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    positions = {id(meta): position for position, meta in enumerate(metas)}
    storages = [meta.untyped_storage() for meta in metas]
    new = [output for output in outputs if id(output) not in positions]
    is_view = any(output.untyped_storage() is storage for output in new for storage in storages)
    if is_view or all(map(_is_cheap, (*metas, *outputs))):
        return _RUN, _NO_WORK

    def recipe(output: Any) -> Any:
        if isinstance(output, tuple | list):
            return (list if isinstance(output, list) else tuple)(map(recipe, output))
        if not isinstance(output, Tensor):
            return output
        return _Given(positions[id(output)]) if id(output) in positions else _New.like(output)

    return recipe(result), call_of(func, metas, outputs)


def _is_cheap(tensor: Tensor) -> bool:
    counts = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.uint8)
    return tensor.numel() <= (_LARGEST_REAL_TENSOR if counts else 1)
