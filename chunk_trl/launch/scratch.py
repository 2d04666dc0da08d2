"""`--from_scratch`: the config of `--model_name_or_path`, and a model with random weights."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from chunk_trl.errors import InputError
from chunk_trl.launch.adapter import method_name
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.source import MODEL_FLAG, hub_options
from chunk_trl.model_folder.source import loading, pretrained_name
from chunk_trl.models.own_class import random_model, require_context, scratch_config
from chunk_trl.trainers.weight_streaming import building_for


def load_config(flags: Flags, tokenizer: PreTrainedTokenizerBase) -> Any:
    """From a Hub id, a folder or a config's own file."""
    if method_name(flags) or flags.model.load_in_4bit or flags.model.load_in_8bit:
        raise InputError(
            "--from_scratch gives random weights, which an adapter or quantization would freeze. Keep one."
        )
    name = str(flags.model.model_name_or_path)
    name = str(Path(name).expanduser()) if Path(name).expanduser().is_file() else pretrained_name(name, MODEL_FLAG)
    with loading(name, MODEL_FLAG):
        config = scratch_config(name, tokenizer, flags.training, **hub_options(flags))
    flags.training.model_init_kwargs = None  # or TRL warns that it ignored them
    require_context(config, flags.training.max_length)
    return config


def new_model(flags: Flags, config: Any) -> Any:
    options = {"dtype": "float32" if flags.dtype == "auto" else flags.dtype}
    if flags.model.attn_implementation:
        options["attn_implementation"] = flags.model.attn_implementation
    with building_for(flags.training.chunk_weights, flags.training) as built:
        built(model := random_model(config, flags.training, **options))
    return model
