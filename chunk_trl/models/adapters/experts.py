"""A mixture's routed experts, which transformers fuses into one 3D weight for each projection, and their routers."""

from torch import nn

from chunk_trl.models.split_weights import full_shape


def fused_weights(module: nn.Module) -> list[str]:
    """The names of the module's own (experts, rows, columns) weights. Empty unless it holds fused experts in floats."""
    if not (hasattr(module, "is_transposed") or "Expert" in type(module).__name__):
        return []
    weights = module.named_parameters(recurse=False)
    return [name for name, weight in weights if len(full_shape(weight)) == 3 and weight.dtype.itemsize > 1]


def is_router(layer: nn.Module, parent: nn.Module) -> bool:
    """Whether this linear layer scores the experts beside it, or is the one-row gate of a shared expert."""
    counts = {full_shape(getattr(child, name))[0] for child in parent.children() for name in fused_weights(child)}
    return "Router" in type(layer).__name__ or (bool(counts) and getattr(layer, "out_features", 0) in {1, *counts})
