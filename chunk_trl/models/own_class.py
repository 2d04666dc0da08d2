"""Loads a language model as the class that it was saved as, so that nothing of it is lost, or builds it at random.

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
    AutoTokenizer,
    FineGrainedFP8Config,
    Mxfp4Config,
    set_seed,
)
from transformers.modeling_utils import set_zero3_state

from chunk_trl.errors import InputError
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


def context_length(config: Any) -> int | None:
    """The most tokens that the model is made for, if its config says."""
    config = config.get_text_config()
    limit, rope = getattr(config, "max_position_embeddings", None), getattr(config, "rope_parameters", None) or {}
    if not limit or limit < 0:
        return None
    # Llama 3's factor is in its limit already, and so is that of a config which names the original one.
    stretched = rope.get("original_max_position_embeddings") or limit
    return max(limit, int(stretched * (rope.get("factor") or 1))) if rope.get("rope_type") != "llama3" else limit


def require_context(config: Any, max_length: int) -> None:
    """Every block is `max_length` long, so a model that cannot take that would fail, or learn nonsense, at once."""
    if (limit := context_length(config)) and limit < max_length:
        raise InputError(
            f"max_length is {max_length:,}, but the model is made for {limit:,} tokens. Set max_length to {limit}, or "
            "raise max_position_embeddings in model_init_kwargs."
        )


def scratch_config(name: str, tokenizer: Any, args: Any, **options: Any) -> Any:
    """The config of `name`, changed by `model_init_kwargs`, with the vocabulary of `tokenizer`."""
    changes = {key: value for key, value in (args.model_init_kwargs or {}).items() if key != "revision"}
    options = {"revision": (args.model_init_kwargs or {}).get("revision"), **options}
    config, unknown = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **options | changes)
    if strays := sorted(unknown.keys() & changes.keys()):
        raise InputError(f"model_init_kwargs: the config of {name} has no field {strays[0]!r}.")
    text = config.get_text_config()
    if args.tokenizer_name_or_path or text.vocab_size < len(tokenizer):
        text.vocab_size = max(len(tokenizer), changes.get("vocab_size", 0))
        for role in ("bos_token_id", "eos_token_id", "pad_token_id"):
            setattr(text, role, getattr(tokenizer, role))
    if "num_hidden_layers" in changes and "layer_types" not in changes and getattr(text, "layer_types", None):
        text.layer_types = (text.layer_types * text.num_hidden_layers)[: text.num_hidden_layers]
    vars(config).pop("quantization_config", None)
    config.name_or_path = ""  # No weight comes from that model, so no card may name it as the base.
    return config


def random_model(config: Any, args: Any, **options: Any) -> Any:
    """Text would leave a multimodal model's towers random, so they are left out if the family has a class for that."""
    set_seed(args.seed)
    loader = AutoModelForCausalLM if has_text_class(config) else AutoLanguageModel
    return loader.from_config(config, trust_remote_code=args.trust_remote_code, **options)


def model_for_trainer(model: Any, args: Any, others: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Also puts the tokenizer into `kwargs`, as TRL would look for it under the new model's name."""
    tokenizer = others[3] if len(others) > 3 else kwargs.get("processing_class")
    if tokenizer is None:
        name = args.tokenizer_name_or_path or (model if isinstance(model, str) else model.name_or_path)
        if not name:
            raise InputError("A model from a config needs a tokenizer: pass processing_class.")
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=args.trust_remote_code)
        kwargs["processing_class"] = tokenizer
    dtype = (args.model_init_kwargs or {}).get("dtype", "float32")
    if isinstance(model, str):
        model = scratch_config(model, tokenizer, args, trust_remote_code=args.trust_remote_code)
    if (size := model.get_text_config().vocab_size) < len(tokenizer):
        raise InputError(f"The config's vocab_size is {size:,}, and the tokenizer has {len(tokenizer):,} tokens.")
    return random_model(model, args, dtype=dtype)
