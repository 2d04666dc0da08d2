"""Finds the order in which a forward pass uses a model's parameters, which is not always the order they are listed."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from chunk_trl.models.precision import fp32_products
from chunk_trl.models.split_weights import is_partitioned
from chunk_trl.models.towers import tower_weights


class _FirstUses(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.positions: dict[str, int] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):  # reading a dtype or a shape is no use of the weights
            for value in (*args, *(kwargs or {}).values()):
                if id(value) in self.names:
                    self.positions.setdefault(self.names[id(value)], len(self.positions))
        return result


def forward_order(model: nn.Module) -> list[str]:
    """Every parameter's name, a tied one once, by first use in a pass over the model's `dummy_inputs`.

    The pass has no image, and the towers come first. Any other parameter that it does not use stays behind the one
    listed before it. The order decides only how short the backward pass is, never a gradient, so a model that cannot
    run such a pass keeps its listed order.
    """
    if any(map(is_partitioned, model.parameters())):
        with suppress(Exception), torch.device("meta"):  # the model itself cannot run until ZeRO-3 has wrapped it
            config: Any = deepcopy(model.config)
            config.use_cache = True  # without a cache, the mask code reads values, and a meta tensor has none
            order = forward_order(type(model)(config))
            if set(order) == dict(model.named_parameters()).keys():
                return order
    uses = _FirstUses(model)
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with suppress(Exception), torch.no_grad(), fp32_products(model), uses:
            device = next(model.parameters()).device
            model(**{key: value.to(device) for key, value in model.dummy_inputs.items()})  # type: ignore[operator,union-attr]
    finally:
        for module, training in modes.items():
            module.training = training
    keys, position = {}, -1
    for name in uses.names.values():
        keys[name] = position = uses.positions.get(name, position)
    keys |= {uses.names[id(weight)]: -2 for weight in tower_weights(model).values()}
    return sorted(keys, key=keys.__getitem__)
