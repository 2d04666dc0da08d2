"""Tell a whole checkpoint from one that a crash cut short, and from one of another model."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import SafetensorError, safe_open

from chunk_trl.errors import InputError
from chunk_trl.model_folder.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, INDEX
from chunk_trl.model_folder.shards import weight_files
from chunk_trl.trainers.checkpoints.files import is_abandoned, list_checkpoints
from chunk_trl.trainers.checkpoints.manifest import find_damage


def find_flaw(checkpoint: Path) -> str | None:
    """Why a run cannot resume from this folder, or None if it can."""
    if "global_step" not in read_json(checkpoint / "trainer_state.json"):
        return "its trainer_state.json is missing or cut short"
    if damage := find_damage(checkpoint):
        return damage
    if any(checkpoint.glob("global_step*")) or any(checkpoint.glob("pytorch_model_fsdp*")):
        return None  # DeepSpeed and FSDP keep layouts of their own, and check them when they load
    if flaw := find_weights_flaw(checkpoint):
        return flaw
    return next(
        (f"it has no {name}" for name in ("optimizer.pt", "scheduler.pt") if not (checkpoint / name).is_file()), None
    )


def newest_whole(folder: Path, fault: Callable[[Path], str | None] = find_flaw) -> tuple[Path | None, list[str]]:
    """The checkpoint that a resume takes if none is named, and a note on each newer one."""
    notes: list[str] = []
    for checkpoint in list_checkpoints(folder):
        if not (why := "the run went back to an earlier one" if is_abandoned(checkpoint) else fault(checkpoint)):
            return checkpoint, notes
        notes.append(f"{checkpoint} is skipped: {why}.")
    return None, notes


def find_weights_flaw(folder: Path) -> str | None:
    try:
        shards = weight_files(folder)
    except InputError:
        return f"{INDEX} is cut short"
    if not shards and not (folder / ADAPTER_WEIGHTS).is_file():
        return "it has no weights"
    for name in sorted({*shards, *(path.name for path in folder.glob("*.safetensors"))}):
        try:
            with safe_open(folder / name, "pt"):
                pass
        except (OSError, SafetensorError):
            return f"{name} is missing or cut short"
    return None


def require_same_model(checkpoint: Path, model: Any) -> None:
    """Trainer loads a checkpoint with `strict=False`, so one of another model could load as nothing at all."""
    adapter = read_json(checkpoint / ADAPTER_CONFIG)
    keys: tuple[str, ...]
    if isinstance(model, PeftModel):
        saved, live, keys = adapter, model.active_peft_config.to_dict(), ("peft_type", "r")
    else:
        saved, live = read_json(checkpoint / CONFIG), model.config.to_dict()
        keys = ("model_type", "hidden_size", "num_hidden_layers", "n_embd", "n_layer", "vocab_size")
    fix = "Resume with the model and adapter flags that it was started with."
    if bool(adapter) != isinstance(model, PeftModel):
        kinds = ("an adapter", "the whole model") if adapter else ("a whole model", "an adapter")
        raise InputError(f"{checkpoint} holds {kinds[0]}, but this run trains {kinds[1]}. {fix}")
    for key in keys:
        if key in saved and saved[key] != live.get(key):
            now = getattr(live.get(key), "value", live.get(key))
            raise InputError(f"{checkpoint} has {key} {saved[key]}, but this run has {now}. {fix}")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if the file is missing or cut short."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}
