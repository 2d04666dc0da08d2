"""Every use of what PEFT and bitsandbytes do not export. tests/models/test_private_names.py guards each.

CURLoRA's tuner and layers also override the underscored hooks that PEFT gives a new method.
"""

import copy
from typing import Any

from peft.tuners.tuners_utils import _maybe_include_all_linear_layers, check_target_module_exists
from peft.utils.other import TrainableTokensWrapper, get_pattern_key, set_additional_trainable_modules
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def all_linear(config: Any, model: nn.Module) -> set[str]:
    """The full names of the layers that PEFT means by "all-linear"."""
    config = copy.copy(config)
    config.target_modules = "all-linear"
    return set(_maybe_include_all_linear_layers(config, model).target_modules)


def is_target(config: Any, name: str) -> bool:
    return bool(check_target_module_exists(config, name))


def targets_parameters(config: Any, model: nn.Module) -> bool:
    """Whether LoRA will adapt bare parameters. PEFT reads an expert's old layer name as its fused weight."""
    config = copy.deepcopy(config)
    if config.target_modules:
        convert_peft_config_for_transformers(config, model, None)
    return bool(getattr(config, "target_parameters", None))


def lora_alpha(config: Any, name: str) -> float:
    """The alpha of the layer or parameter with this name."""
    return config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, name), config.lora_alpha)


def add_trainable_tokens(model: Any, indices: list[int] | dict[str, list[int]]) -> None:
    """Give a `PeftModel`'s adapter the `trainable_token_indices` that its config lacked when it was built."""
    model.active_peft_config.trainable_token_indices = indices
    only_tokens, inner = copy.copy(model.active_peft_config), model.get_base_model()
    only_tokens.modules_to_save = only_tokens.modules_to_tie = None
    set_additional_trainable_modules(inner, only_tokens, inner.config.to_dict(), model.active_adapter)
    for name, weight in inner.named_parameters():
        if ".trainable_tokens_delta." in name and weight.dtype.itemsize < 4:
            weight.data = weight.data.float()  # as PEFT does for the rest of a new adapter
    make_head_readable(inner)


class TokenHead(TrainableTokensWrapper):
    """A head with trainable rows, for TRL's losses, which read `weight` and `bias` and never call the layer.

    PEFT's own has no `bias`, and its `weight` holds the trained rows even while the adapter is disabled.
    """

    @property
    def bias(self) -> Tensor | None:
        return self.original_module.bias

    @property
    def weight(self) -> Tensor:
        layer = self.token_adapter
        return layer.base_layer.weight if layer.disable_adapters else layer.get_merged_weights(layer.active_adapters)

    def trained_rows(self) -> tuple[Tensor, list[int]] | None:
        """The rows that stand in `weight` for the base's, and their tokens. None unless one adapter has some."""
        layer = self.token_adapter
        names = [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
        if layer.disable_adapters or len(names) != 1:
            return None
        return layer.trainable_tokens_delta[names[0]], layer.token_indices[names[0]]


def make_head_readable(model: Any) -> None:
    if type(head := model.get_output_embeddings()) is TrainableTokensWrapper:
        head.__class__ = TokenHead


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
