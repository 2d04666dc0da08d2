"""Keeps a 4-bit base trainable on a CPU that has AVX-512 bf16.

There, at a layer's first forward pass in evaluation mode, bitsandbytes repacks its weight for a kernel that has no
backward pass. From then on no gradient flows through the layer, without an error, and PEFT dequantizes it to noise.
This file is the one use of bitsandbytes' switch for that; tests/curlora/test_training.py guards it.
"""

from typing import Any

from torch import nn


def prevent_repacking(model: nn.Module) -> None:
    """Turn repacking off in every 4-bit layer of `model`, and undo it where it has happened."""
    layer: Any
    for layer in model.modules():
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = False
            state: Any = getattr(layer.weight, "quant_state", None)
            if getattr(state, "packing_format_for_cpu", False):
                layer.state_dict()  # bitsandbytes restores the weight's layout before it saves
                if state.absmax.ndim == 2:  # but not that of the blocks' scales, unless they are quantized too
                    state.absmax = state.absmax.T.flatten().float()
