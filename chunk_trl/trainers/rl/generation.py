"""Generation with the weights that train. transformers' `generate` runs as it is, on no more rows than it must.

A prompt that several rows have is read once, and a row that has ended leaves the batch and the key-value cache. The
sampler still sees every row, so it draws the same random numbers, and gives the same answers, as without this.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from chunk_trl.models.adapted import active_config, unwrapped
from chunk_trl.models.precision import fp32_products

_BY_ROW = ("input_ids", "attention_mask", "position_ids")
_KEPT_SHARE = 0.8  # the cache is copied when rows leave, so they leave together


@contextmanager
def without_checkpointing(model: nn.Module) -> Iterator[None]:
    """TRL would turn it off and on again itself, with one more hook each time that draws backward to the embedding."""
    layers = [module for module in model.modules() if getattr(module, "gradient_checkpointing", False)]
    for layer in layers:
        layer.gradient_checkpointing = False  # type: ignore[assignment]
    try:
        yield
    finally:
        for layer in layers:
            layer.gradient_checkpointing = True  # type: ignore[assignment]


@contextmanager
def generating(model: nn.Module, stop_ids: Sequence[int], *, fewer_rows: bool = True) -> Iterator[None]:
    """Enclose one call of `generate` that samples or decodes greedily, with one beam."""
    adapter, inner = active_config(model), unwrapped(model)
    with without_checkpointing(model), fp32_products(model), ExitStack() as hooks:
        if fewer_rows and not (adapter and adapter.is_prompt_learning):
            rows = _LiveRows(stop_ids)
            hooks.enter_context(inner.register_forward_pre_hook(rows.narrow, with_kwargs=True))
            hooks.enter_context(inner.register_forward_hook(rows.widen))
        yield


class _LiveRows:
    def __init__(self, stop_ids: Sequence[int]) -> None:
        self._stop_ids, self._calls = list(stop_ids), 0
        self._live: Tensor | None = None  # the rows that the cache holds; None if the model's inputs are not plain

    def narrow(self, _: nn.Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        self._calls += 1
        if self._calls == 1 and not args and _is_plain(inputs):
            self._cache, ids = inputs["cache"], inputs["input_ids"]
            self._stops, self._ended = ids.new_tensor(self._stop_ids), ids.new_zeros(len(ids), dtype=torch.bool)
            prompts = torch.cat([inputs[name] for name in _BY_ROW if inputs.get(name) is not None], 1)
            distinct, self._source = prompts.unique(dim=0, return_inverse=True)
            self._live = torch.arange(len(ids), device=ids.device)
            rows = ids.new_zeros(len(distinct)).scatter_reduce_(0, self._source, self._live, "amax")
        elif self._live is not None:
            self._ended |= torch.isin(inputs["input_ids"][:, -1], self._stops)
            going = (~self._ended[self._live]).nonzero().squeeze(1)
            if 0 < len(going) <= _KEPT_SHARE * len(self._live):
                self._cache.reorder_cache(going)
                self._live = self._live[going]
            rows = self._live
            self._source = torch.zeros_like(self._source).index_copy_(0, rows, torch.arange(len(rows)).to(rows))
        else:
            return None
        return args, inputs | {name: inputs[name][rows] for name in _BY_ROW if inputs.get(name) is not None}

    def widen(self, _: nn.Module, __: Any, outputs: Any) -> None:
        """A row that has ended gets another's logits. `generate` pads it whatever they are."""
        if self._live is not None:
            outputs.logits = outputs.logits[self._source]
            if self._calls == 1:
                self._cache.reorder_cache(self._source)


def _is_plain(inputs: dict[str, Any]) -> bool:
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor | dict)}
    by_row = all(name in _BY_ROW and getattr(value, "ndim", 0) == 2 for name, value in tensors.items())
    cache: Any = inputs.get("cache")
    return by_row and "input_ids" in tensors and type(cache) is DynamicCache and not cache.offloading
