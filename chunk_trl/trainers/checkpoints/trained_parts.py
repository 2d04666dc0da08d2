"""A resumed run trains the parts of the model that its checkpoint trained, whatever a new run would choose.

The first release loaded some multimodal models as their text part, trained the towers of others, and put no adapter
on fused experts or on untrained tokens. Before 0.3.0, LoRA's default was PEFT's few layers. A stock trainer trains the
towers too.
"""

import copy
import pickle
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, get_peft_model_state_dict
from safetensors import SafetensorError, safe_open
from transformers import AutoModelForCausalLM

from chunk_trl.chunking.snapshot import read_snapshot
from chunk_trl.errors import InputError
from chunk_trl.model_folder import files
from chunk_trl.models.adapted import PREFIX, active_config, plain_name, unwrapped
from chunk_trl.models.adapters.targets import expert_modules
from chunk_trl.models.own_class import auto_class, has_text_class
from chunk_trl.models.towers import lies_in, tower_weights, towers
from chunk_trl.trainers.checkpoints.files import list_checkpoints, read_json

_TARGETS = ("target_modules", "target_parameters", "exclude_modules", "trainable_token_indices")
_WITH_EXPERTS = ("rank_pattern", "alpha_pattern", "lora_dropout")
# The resume itself names a damaged checkpoint, or passes it over.
_DAMAGE = (OSError, RuntimeError, EOFError, KeyError, ValueError, InputError, SafetensorError, pickle.UnpicklingError)


def is_of_text_class(config: Any, asked: Any, output_dir: Path) -> bool:
    """Whether the run to resume, of a multimodal model with this config, holds its text part under other names."""
    for checkpoint in _candidates(asked, output_dir) if has_text_class(config) else ():
        with suppress(*_DAMAGE):
            if saved := read_json(checkpoint / files.CONFIG):
                return saved["model_type"] == config.get_text_config().model_type
            return auto_class(config, _adapter_keys(checkpoint)) is AutoModelForCausalLM
    return False


def train_same_parts(model: Any, asked: Any, output_dir: Path) -> None:
    """`asked` is the value of `resume_from_checkpoint`."""
    for checkpoint in _candidates(asked, output_dir):
        with suppress(*_DAMAGE):
            if active_config(model) is None:
                return _thaw_towers(model, checkpoint)
            keys = _adapter_keys(checkpoint)
            saved = PeftConfig.from_pretrained(str(checkpoint))
            break
    else:
        return None
    if saved.peft_type == active_config(model).peft_type and _differs_in_defaults(model, keys):
        _retarget(model, saved)
        warnings.warn(f"The adapter goes on with the layers and tokens that {checkpoint.name} trained.", stacklevel=1)


def _candidates(asked: Any, output_dir: Path) -> list[Path]:
    """All checkpoints of one run are alike in this, so any that can be read will do."""
    if isinstance(asked, str | Path) and Path(asked).expanduser().is_dir():
        return [Path(asked).expanduser()]
    return list_checkpoints(output_dir) if asked else []


def _adapter_keys(checkpoint: Path) -> set[str]:
    with safe_open(checkpoint / files.ADAPTER_WEIGHTS, "pt") as saved:
        return set(saved.keys())


def _thaw_towers(model: Any, checkpoint: Path) -> None:
    frozen = {name: weight for name, weight in tower_weights(model).items() if not weight.requires_grad}
    if not frozen:
        return
    if snapshot := read_snapshot(checkpoint):
        trained = frozen.keys() & snapshot.shapes.keys()
    else:
        groups = torch.load(checkpoint / "optimizer.pt", "meta", weights_only=True, mmap=True)["param_groups"]
        more = sum(len(group["params"]) for group in groups) - sum(w.requires_grad for w in model.parameters())
        trained = set(frozen) if more == len(frozen) else set()
    for name in trained:
        frozen[name].requires_grad_(True)


def _differs_in_defaults(model: Any, keys: set[str]) -> bool:
    if active_config(model).is_prompt_learning or len(model.peft_config) > 1:
        return False
    live = get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
    if getattr(active_config(model), "has_default_targets", False) and any(".lora_" in k for k in keys ^ live.keys()):
        return True
    parts = [*towers(model), *map(plain_name, expert_modules(unwrapped(model)))]
    return any(".trainable_tokens_" in key or lies_in(key.removeprefix(PREFIX), parts) for key in keys ^ live.keys())


def _retarget(model: Any, saved: Any) -> None:
    name, config = model.active_adapter, copy.deepcopy(active_config(model))
    for field in (*_TARGETS, *(_WITH_EXPERTS if getattr(config, "target_parameters", None) else ())):
        if hasattr(config, field):
            setattr(config, field, getattr(saved, field))
    model.base_model.unload()
    del model.peft_config[name]
    model.add_adapter(name, config)
    model.set_adapter(name)
