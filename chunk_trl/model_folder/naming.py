"""What a checkpoint's keys are called inside a loaded model.

transformers renames, fuses and splits weights while it loads, and has no public way to ask how. This file is the
one use of its loader's tables; tests/artifacts/test_merge.py guards it on families that are renamed and fused.
"""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from chunk_trl.model_folder.shards import Stored


@dataclass(frozen=True)
class Layout:
    direct: dict[str, str]
    """The model's name of a weight → its key in the checkpoint."""
    converted: dict[str, str]
    """Keys that the loader fuses, splits or transposes, such as a mixture's experts → the name of a weight made."""
    made: set[str]
    """The model's names of the weights made from those."""
    unused: list[str]
    """Keys that the model has no use for, such as Qwen3.5's `mtp.*`."""


def locate(model: Any, checkpoint: dict[str, Stored], names: dict[str, Any]) -> Layout:
    """Match the checkpoint with `names`, a state dict of `model`."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    layout = Layout({}, {}, set(), [])
    for key in sorted(checkpoint):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name not in names and key in names:
            name, pattern = key, None
        if name not in names:
            layout.unused.append(key)
            continue
        if pattern is None:
            layout.direct[name] = key
            continue
        targets = next(rule.target_patterns for rule in converters if pattern in rule.source_patterns)
        layout.converted[key] = name
        layout.made.update(name.replace(targets[0], target) for target in targets)
    return layout


def as_stored(model: Any, name: str, values: Tensor) -> dict[str, Tensor]:
    """A tensor of the shape of the weight `name`, split and named as the family's checkpoints usually have it."""
    return revert_weight_conversion(model, {name: values})


def usual_key(model: Any, name: str) -> str:
    """What those checkpoints call a weight that they hold in one piece."""
    keys = list(as_stored(model, name, model.state_dict()[name]))
    return keys[0] if len(keys) == 1 else name


def never_loaded(model: Any, checkpoint: dict[str, Stored]) -> list[str]:
    """The keys that the model's class knows of and leaves on disk."""
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    return [key for key in sorted(checkpoint) if any(re.search(pattern, key) for pattern in patterns)]


def may_be_absent(model: Any) -> list[str]:
    """Patterns of the weights that the model builds for itself."""
    return list(model._keys_to_ignore_on_load_missing or ())
