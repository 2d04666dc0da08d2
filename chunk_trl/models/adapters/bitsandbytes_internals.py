"""Every use of the undocumented attributes of bitsandbytes' layers. tests/models/test_private_names.py guards each."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D


def is_quantized(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and type(layer).__module__.startswith("bitsandbytes")


def was_conv1d(layer: nn.Module) -> bool:
    """Whether the checkpoint holds this layer's weight transposed. Quantizing replaces a Conv1D by a Linear."""
    return getattr(layer, "source_cls", type(layer)) is Conv1D


def prevent_repacking(model: nn.Module) -> None:
    """Turn repacking off in every 4-bit layer of `model`, and undo it where it has happened.

    On a CPU with AVX-512 bf16, a layer's first pass in evaluation mode repacks its weight for a kernel that has no
    backward pass. From then on no gradient flows through the layer, without an error, and PEFT dequantizes it to noise.
    """
    layer: Any
    for layer in model.modules():
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = False
            state: Any = getattr(layer.weight, "quant_state", None)
            if getattr(state, "packing_format_for_cpu", False):
                layer.state_dict()  # bitsandbytes restores the weight's layout before it saves
                if state.absmax.ndim == 2:  # but not that of the blocks' scales, unless they are quantized too
                    state.absmax = state.absmax.T.flatten().float()
