"""How much of the language model an adapter can change."""

import math
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn

from chunk_trl.models.adapted import active_config, unwrapped
from chunk_trl.models.adapters.experts import fused_weights
from chunk_trl.models.split_weights import full_shape
from chunk_trl.models.towers import lies_in, towers


def describe_reach(model: Any) -> str | None:
    """A line for the banner. None without an adapter, and for virtual tokens, which change no weight."""
    config = active_config(model)
    if config is None or config.is_prompt_learning:
        return None
    sizes: dict[nn.Parameter, int] = {}
    reached: set[nn.Parameter] = set()
    experts: set[nn.Parameter] = set()
    left_out = towers(model)

    def visit(name: str, module: Any) -> None:
        if lies_in(name, left_out):
            return
        if isinstance(module, BaseTunerLayer):
            base = module.get_base_layer()
            names = [module.parameter_name] if hasattr(module, "parameter_name") else fused_weights(base) or ["weight"]
            reached.update(getattr(base, name, None) for name in names)  # type: ignore[misc]
            return visit(name, module.base_layer)
        if isinstance(module, ModulesToSaveWrapper):
            reached.update(module.original_module.parameters())
        if hasattr(type(module), "original_module") or isinstance(module, ModulesToSaveWrapper):
            return visit(name, module.original_module)
        experts.update(getattr(module, weight) for weight in fused_weights(module))
        for own, weight in module.named_parameters(recurse=False):
            packed = isinstance(module, nn.Linear) and own == "weight"  # a quantized weight has another shape
            sizes[weight] = module.in_features * module.out_features if packed else math.prod(full_shape(weight))
        for child_name, child in module.named_children():
            visit(f"{name}.{child_name}".lstrip("."), child)

    visit("", unwrapped(model))
    share = sum(size for weight, size in sizes.items() if weight in reached) / sum(sizes.values())
    line = f"reaches {share:.1%} of the language model's weights"
    if not experts:
        return line
    if experts.isdisjoint(reached):
        return f"{line}, and none of the routed experts"
    return f"{line}, routed experts included (no dropout on those)"
