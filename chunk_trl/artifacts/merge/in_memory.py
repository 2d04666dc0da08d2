"""Merge through PEFT itself, with the whole model in memory in fp32: for whatever is not a plain sum of products."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from chunk_trl.artifacts.fingerprint.probe import embeddings_are_equal
from chunk_trl.artifacts.merge.adapter import Adapter, weight_name
from chunk_trl.artifacts.merge.edits import DoesNotFit
from chunk_trl.artifacts.merge.streaming import Rounding, cast, squared_norm
from chunk_trl.artifacts.saving import mend_generation_config
from chunk_trl.errors import InputError
from chunk_trl.model_folder.shards import SHARD_BYTES
from chunk_trl.model_folder.source import Base
from chunk_trl.models.own_class import dequantizing

# Rounding is estimated on this many leading values of each weight, since a second copy would double the memory.
_SAMPLE = 2**16


def load_base(base: Base, skeleton: Any, adapter: Adapter) -> Any:
    """The base in fp32, dequantized if it is stored quantized, in the shape that the adapter expects."""
    source = base.name if base.commit else base.folder
    quantized = getattr(skeleton.config, "quantization_config", None) is not None
    options = dict(dtype=torch.float32, device_map="cpu", ignore_mismatched_sizes=True, output_loading_info=True)
    options["use_kernels"] = False  # or transformers looks on the Hub for them
    options |= dequantizing(skeleton.config)
    try:
        model, loading = type(skeleton).from_pretrained(source, revision=base.commit, config=skeleton.config, **options)
        if quantized and "quantization_config" not in options:
            model = model.dequantize(torch.float32)
    except (OSError, ImportError, NotImplementedError) as error:
        advice = "name its float original with --base" if quantized else "download or copy it again"
        raise InputError(f"The base {base} cannot be loaded ({str(error).splitlines()[0]}); {advice}.") from error
    weights = model.state_dict(keep_vars=True)
    supplied = {weights.get(weight_name(key)) for key in adapter.tensors}
    for name in sorted({*loading["missing_keys"], *(entry[0] for entry in loading["mismatched_keys"])}):
        if weights[name] not in supplied:
            raise DoesNotFit(f"neither it nor the adapter holds {name} in the shape that the trained model had")
    return model


def _attach(model: Any, adapter: Adapter) -> Any:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        adapter.save(Path(folder))
        warnings.filterwarnings("error", message=".*missing adapter keys")
        try:
            return PeftModel.from_pretrained(model, folder, torch_device="cpu")
        except (RuntimeError, ValueError, UserWarning) as error:
            raise DoesNotFit(" ".join(str(error).split())[:300].rstrip(".")) from error


def merge_in_memory(model: Any, adapter: Adapter, dtype: torch.dtype, folder: Path) -> Rounding:
    """Write the weights and the config to `folder`."""
    before = {name: weight.flatten()[:_SAMPLE].clone() for name, weight in model.state_dict().items()}
    tied = bool(getattr(model.config, "tie_word_embeddings", False))
    attached = _attach(model, adapter)
    for end in (model.get_input_embeddings(), model.get_output_embeddings()):
        # PEFT would add one end's update to the weight that both ends share.
        if tied and isinstance(end, BaseTunerLayer):
            end.get_base_layer().weight = nn.Parameter(end.get_base_layer().weight.detach().clone())
    try:
        model = attached.merge_and_unload(safe_merge=True)
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        raise InputError(
            f"PEFT cannot merge this {adapter.method} adapter ({error}); share it as an adapter."
        ) from error
    if tied and (equal := embeddings_are_equal(model)) is not None:
        model.config.tie_word_embeddings = equal
        model.tie_weights()

    rounding = Rounding()
    for name, weight in model.named_parameters():
        merged = weight.detach().flatten()[:_SAMPLE]
        if name in before and (change := squared_norm(merged - before[name])):
            rounding.update += change
            rounding.count_error(merged, merged.to(dtype))
        if weight.is_floating_point():
            weight.data = cast(name, weight.data, dtype)
    with warnings.catch_warnings(action="ignore"):  # the adapter's generation config, or the base's, replaces this one
        mend_generation_config(model)
    model.save_pretrained(folder, max_shard_size=SHARD_BYTES)
    return rounding
