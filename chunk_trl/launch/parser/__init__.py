"""From a command line and YAML files to the settings that the user gave. Only `strict` imports TRL."""

import difflib
from collections.abc import Iterable

# Names from other tools and older releases, whose counterpart here is not the nearest in spelling.
_RENAMED = {
    "model": "model_name_or_path",
    "dataset": "dataset_name",
    "data": "dataset_name",
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "batch_size": "per_device_train_batch_size",
    "model_max_length": "max_length",
    "dataset_config_name": "dataset_config",
    "torch_dtype": "dtype",
    "resume": "resume_from_checkpoint",
}


def suggestion(name: str, known: Iterable[str], prefix: str = "") -> str:
    """' Did you mean X?' for the nearest of `known`, or nothing."""
    known = list(known)
    name = name.replace("-", "_").lower()
    nearest = [_RENAMED[name]] if _RENAMED.get(name) in known else difflib.get_close_matches(name, known, n=1)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""
