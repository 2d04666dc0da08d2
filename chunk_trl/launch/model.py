"""Load the model to train: whole, quantized under an adapter, or with the adapter of an earlier run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, load_peft_weights
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase, set_seed
from trl import get_quantization_config

from chunk_trl.chunking.streaming.units import CPU, DISK
from chunk_trl.errors import InputError
from chunk_trl.launch.adapter import method_name
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.source import MODEL_FLAG, Source
from chunk_trl.model_folder.source import loading
from chunk_trl.models import own_class
from chunk_trl.models.adapters.internals import prevent_repacking
from chunk_trl.models.new_tokens import new_tokens, start_rows
from chunk_trl.models.precision import autocast_dtype
from chunk_trl.models.towers import freeze_towers, towers
from chunk_trl.models.unasked import without_hub_kernels
from chunk_trl.trainers.checkpoints.trained_parts import is_of_text_class
from chunk_trl.trainers.weight_streaming import building_for


def load_model(
    flags: Flags,
    tokenizer: PreTrainedTokenizerBase,
    auto_class: Any = AutoModelForCausalLM,
    *,
    config: Any = None,
    settle_head: Callable[[Any, list[str]], list[str]] | None = None,
    unquantized: Sequence[str] = (),
) -> Any:
    """The model of `--model_name_or_path`. If that is an adapter: its base, with the adapter ready to train on.

    With `AutoModelForCausalLM`, a multimodal model is loaded whole, and its towers are frozen.
    `config` takes the place of the model's own. `settle_head(model, names)` gets the tensors that the checkpoint lacks
    or has in another shape, and returns those of them that a new task head does not account for. The modules in
    `unquantized` stay floats on a quantized base.
    """
    source = Source(flags)
    name, adapter, trains = source.named.name, source.adapter, flags.trains
    if adapter and trains and adapter.get("num_virtual_tokens"):
        raise InputError(
            f"--model_name_or_path {name} holds virtual tokens, which PEFT cannot train further. Give its base model, "
            "with the first run's flags and --resume_from_checkpoint; or score it with --do_train false."
        )
    if adapter and method_name(flags):
        raise InputError(
            f"--model_name_or_path {name} is an adapter already. Drop --peft_type and --use_peft to train it further, "
            "or run `chunk-trl merge` on it first to start a new one."
        )
    quantization = _quantization(flags, bool(adapter or method_name(flags)), unquantized)
    options = {**source.options, "dtype": flags.dtype, **quantization}
    if flags.model.attn_implementation:
        options["attn_implementation"] = flags.model.attn_implementation
    place = flags.training.chunk_weights
    sharded = flags.training.deepspeed_plugin or flags.training.fsdp
    if flags.training.device.type == "cuda" and not sharded and place not in (CPU, DISK):
        options["device_map"] = {"": flags.training.device}  # straight to the card, never whole in host memory
    options |= getattr(flags.training, "model_init_kwargs", None) or {}
    options |= {"config": config} if config else {}
    options |= {"ignore_mismatched_sizes": True} if settle_head else {}
    flags.training.model_init_kwargs = None  # or TRL warns that it ignored them

    set_seed(flags.training.seed)  # new embedding rows are drawn at random
    with loading(source.name, source.what), without_hub_kernels(options):
        config = options.get("config") or own_class.read_config(source.name, **options)
        if auto_class is AutoModelForCausalLM:
            auto_class = _language_class(flags, config, name if adapter else None)
        if "quantization_config" in options:
            _spare_towers(options, config, auto_class)
        options = own_class.dequantizing(config) | options
        with building_for(place, flags.training) as built:
            model, report = auto_class.from_pretrained(source.name, output_loading_info=True, **options)
            built(model)
    model.loaded_revision = options["revision"]  # transformers keeps only the name
    freeze_towers(model)
    prevent_repacking(model)
    missing = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
    if missing := settle_head(model, missing) if settle_head else missing:
        raise InputError(
            f"{source.what} {source.name} lacks {len(missing)} of the tensors of a {type(model).__name__}, such as "
            f"{missing[0]}, and they would start as random numbers. Give a complete model of that kind."
        )
    _fit_embedding(model, tokenizer, flags, bool(adapter))
    if adapter:
        with loading(name, MODEL_FLAG):
            return PeftModel.from_pretrained(model, name, revision=source.revision, is_trainable=trains)
    return model


def _language_class(flags: Flags, config: Any, adapter: str | None) -> Any:
    if adapter and own_class.has_text_class(config):
        return own_class.auto_class(config, load_peft_weights(adapter, "cpu", revision=flags.model.model_revision))
    if is_of_text_class(config, flags.training.resume_from_checkpoint, Path(flags.training.output_dir)):
        return AutoModelForCausalLM
    return own_class.auto_class(config)


def _spare_towers(options: dict[str, Any], config: Any, auto_class: Any) -> None:
    settings = options["quantization_config"]
    if not (config.sub_configs and hasattr(settings, "llm_int8_skip_modules")):
        return
    model = own_class.on_meta(config, auto_class, trust_remote_code=options["trust_remote_code"])
    if parts := towers(model):
        head = [name for name, module in model.named_modules() if module is model.get_output_embeddings()]
        settings.llm_int8_skip_modules = [*(settings.llm_int8_skip_modules or head), *parts]


def _quantization(flags: Flags, has_adapter: bool, unquantized: Sequence[str]) -> dict[str, Any]:
    if not (flags.model.load_in_4bit or flags.model.load_in_8bit):
        return {}
    flag = "--load_in_4bit" if flags.model.load_in_4bit else "--load_in_8bit"
    if not has_adapter:
        raise InputError(f"{flag} freezes the weights, which leaves nothing to train. Add --peft_type curlora or lora.")
    if find_spec("bitsandbytes") is None:
        raise InputError(f"{flag} needs bitsandbytes: run `pip install bitsandbytes`.")
    compute = flags.dtype
    if compute == "auto":
        compute = str(autocast_dtype(flags.training) or torch.float32).removeprefix("torch.")
    config = get_quantization_config(replace(flags.model, dtype=compute))
    config.llm_int8_skip_modules = list(unquantized) or None  # for 4 bits too; None spares the output layer
    return {"quantization_config": config, "device_map": {"": flags.training.device}}


def _fit_embedding(model: Any, tokenizer: PreTrainedTokenizerBase, flags: Flags, continues_adapter: bool) -> None:
    """Give each new token its rows. Those of an adapter that goes on come with its weights."""
    pieces, embedding = new_tokens(tokenizer), model.get_input_embeddings()
    if pieces and continues_adapter:
        raise InputError(
            f"The flags add {len(pieces):,} tokens, which an adapter that is trained further has no rows for. "
            "Run `chunk-trl merge` on it first."
        )
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    if pieces and method_name(flags) and not (is_causal or flags.model.lora_modules_to_save):
        name = next(name for name, module in model.named_modules() if module is embedding).rpartition(".")[2]
        raise InputError(
            f"The flags add {len(pieces):,} tokens, and on this model an adapter alone cannot learn their embeddings. "
            f"Add --lora_modules_to_save {name}, or train the whole model."
        )
    if (pieces or continues_adapter) and len(tokenizer) > embedding.num_embeddings:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    if pieces:
        start_rows(model, pieces)
