"""Loads a language model as the class that it was saved as, so that nothing of it is lost.

`AutoModelForCausalLM` refuses most multimodal models, and loads some, such as Qwen3.5, as their text part alone.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    FineGrainedFP8Config,
    Mxfp4Config,
)
from transformers.modeling_utils import set_zero3_state

from chunk_trl.models.adapted import PREFIX
from chunk_trl.models.towers import expose_backbone

_HUB_OPTIONS = ("revision", "trust_remote_code", "token", "cache_dir", "subfolder", "local_files_only")
# Formats for serving, in which no gradient is computed.
_DEQUANTIZED = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


class AutoLanguageModel:
    """Stands in for `AutoModelForCausalLM`, and gives a multimodal model whole.

    Example:
        >>> model = AutoLanguageModel.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct", dtype="auto")
    """

    @staticmethod
    def from_config(config: Any, **options: Any) -> Any:
        model = auto_class(config).from_config(config, **options)
        expose_backbone(model)
        return model

    @staticmethod
    def from_pretrained(name: Any, **options: Any) -> Any:
        config = options.get("config") or read_config(name, **options)
        return auto_class(config).from_pretrained(name, **dequantizing(config) | options)


def read_config(name: Any, **options: Any) -> Any:
    """`options` are those of `from_pretrained`."""
    return AutoConfig.from_pretrained(name, **{key: options[key] for key in _HUB_OPTIONS if key in options})


def auto_class(config: Any, adapter_keys: Iterable[str] = ()) -> Any:
    """The Auto class of the whole model, or of its text part if that is what the adapter of these tensors is for."""
    if type(config) not in MODEL_FOR_MULTIMODAL_LM_MAPPING:
        remote = getattr(config, "auto_map", None) or {}
        only_whole = "AutoModelForImageTextToText" in remote and "AutoModelForCausalLM" not in remote
        return AutoModelForImageTextToText if only_whole else AutoModelForCausalLM
    paths = [key.removeprefix(PREFIX) for key in adapter_keys if key.startswith(PREFIX)]
    if paths and has_text_class(config):
        model = on_meta(config)
        decoder = next(name for name, module in model.named_modules() if module is model.get_decoder())
        if not any(path.startswith(f"{decoder}.") for path in paths):
            return AutoModelForCausalLM
    return AutoModelForMultimodalLM


def has_text_class(config: Any) -> bool:
    """Whether `AutoModelForCausalLM` loads this model without its towers, and under other names."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return causal is not None and causal is not MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(config), causal)


def dequantizing(config: Any) -> dict[str, Any]:
    """The options that load an MXFP4 or FP8 checkpoint as floats."""
    stored = getattr(config, "quantization_config", None)
    kind = _DEQUANTIZED.get(stored.get("quant_method", "")) if isinstance(stored, dict) else None
    return {"quantization_config": kind(dequantize=True)} if kind else {}


def on_meta(config: Any, loader: Any = AutoLanguageModel, **options: Any) -> Any:
    """The model's modules, names and shapes, with no weights."""
    with torch.device("meta"), set_zero3_state():  # the second keeps DeepSpeed from sharding it
        return loader.from_config(copy.deepcopy(config), **options)
