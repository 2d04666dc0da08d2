"""What may be said in public about a run: its base, method, settings and data sets, and no local path."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub.repocard import metadata_load

from chunk_trl.errors import InputError
from chunk_trl.model_folder import files
from chunk_trl.model_folder.source import is_hub_id

_SETTINGS = (
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "optim",
    "weight_decay",
    "num_train_epochs",
    "max_steps",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "max_length",
    "packing",
    "beta",
    "seed",
)
_CHUNK_SETTINGS = (
    "chunk_num",
    "chunk_update_interval",
    "chunk_order",
    "chunk_state",
    "chunk_assist_rank",
    "chunk_depth",
)
_ADAPTER_SETTINGS = ("r", "alpha", "lora_alpha", "use_dora", "use_rslora")
_DATA_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".txt", ".gz", ".arrow")
_METHODS = {"CURLORA": "CURLoRA", "LORA": "LoRA"}
_PRIVATE_KEYS = re.compile(r"_?name_or_path|token|use_auth_token|hub_token|hf_token|cache_dir")
_PATH_KEYS = re.compile(r".*_(file|path|dir|folder)")


def scrub(value: Any) -> Any:
    """A config without the paths and credentials that loaders pass through into it."""
    if not isinstance(value, dict):
        return value

    def private(key: str, entry: Any) -> bool:
        if not isinstance(entry, str):
            return False
        if (windows := PureWindowsPath(entry)).is_absolute() and windows.name and "\n" not in entry:
            return True  # a drive or a share, which no other kind of value starts with
        a_path = entry.replace("\\", "/").startswith(("/", "~/", "./", "../")) and len(entry) > 1
        return bool(_PRIVATE_KEYS.fullmatch(key) or (a_path and (_PATH_KEYS.fullmatch(key) or os.path.exists(entry))))

    return {key: scrub(entry) for key, entry in value.items() if not private(key, entry)}


def method_name(peft_type: Any) -> str:
    name = str(getattr(peft_type, "value", peft_type))
    return _METHODS.get(name, name)


def adapter_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {name: config[name] for name in _ADAPTER_SETTINGS if config.get(name)}


def public_datasets(names: Iterable[Any]) -> list[str]:
    return list(dict.fromkeys(n for n in names if is_hub_id(n) and not n.lower().endswith(_DATA_SUFFIXES)))


def describe_run(
    adapter_config: Any, args: Any, objective: str | None, datasets: Iterable[str | None]
) -> dict[str, Any]:
    chunked = adapter_config is None and getattr(args, "chunk_tuning", False)
    settings = {} if adapter_config is None else adapter_settings(vars(adapter_config))
    if objective:
        settings = {"objective": objective, **settings}
    for name in _SETTINGS + (_CHUNK_SETTINGS if chunked else ()):
        value = getattr(args, name, None)
        if isinstance(value, Enum):
            value = value.value
        if isinstance(value, str | int | float):
            settings[name] = value
    if is_hub_id(teacher := getattr(args, "teacher_model_name_or_path", None)):  # its licence may bind the student
        settings["teacher"] = teacher
    settings.pop("num_train_epochs" if settings.get("max_steps", 0) > 0 else "max_steps", None)
    if adapter_config is not None:
        method = method_name(adapter_config.peft_type)
    else:
        method = "full fine-tuning, one chunk at a time" if chunked else "full fine-tuning"
    return {"method": method, "settings": settings, "datasets": public_datasets(datasets)}


def card_metadata(card: str | os.PathLike[str] | None) -> dict[str, Any]:
    """The YAML header of a model card; empty where there is none to be read."""
    try:
        return (metadata_load(Path(card)) or {}) if card else {}
    except Exception:  # A stranger's card with broken YAML must not stop a run.
        return {}


def licence_in(card: str | os.PathLike[str] | None) -> dict[str, Any]:
    metadata = card_metadata(card)
    licence = {key: metadata[key] for key in ("license", "license_name", "license_link") if metadata.get(key)}
    if not str(licence.get("license_link", "")).startswith("https://"):
        licence.pop("license_link", None)
    return licence


def _ancestor(folder: Path) -> dict[str, Any] | None:
    """The Hub model that an earlier run's output was tuned from."""
    for name in (files.FINGERPRINT, files.MERGE_RECORD):
        with suppress(InputError, KeyError):  # A damaged record costs the card a name, and must not stop a run.
            base = (files.read_record(folder / name) or {})["base"]
            if found := ({key: base[key] for key in ("name", "revision")} if base["name"] else base["ancestor"]):
                return found
    return None


def describe_base(name: str, commit: str | None) -> dict[str, Any]:
    """A base from the Hub is named. Of a local one, only its licence and its ancestor on the Hub are kept.

    A model built from a config has no name.
    """
    if commit is not None:
        return {"name": name, "revision": commit, "licence": {}}
    if not name:
        return {"name": None, "revision": None, "licence": {}, "from_scratch": True}
    folder = Path(name)
    return {"name": None, "revision": None, "licence": licence_in(folder / files.CARD), "ancestor": _ancestor(folder)}
