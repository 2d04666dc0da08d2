"""A checkpoint on disk: how it appears and disappears in one step, and what proves it whole.

`checkpoint.json` holds the sizes and checksums of its files, and the record of its run."""

import json
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from peft import PeftModel
from safetensors import SafetensorError, safe_open

from chunk_trl.errors import InputError
from chunk_trl.model_folder.checksums import checksum, checksum_to_store, recent_checksum
from chunk_trl.model_folder.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CARD, CONFIG, INDEX, MANIFEST
from chunk_trl.model_folder.shards import weight_files
from chunk_trl.trainers.checkpoints.digests import digest_value

STAGING = ".checkpoint"  # in output_dir; matches no tool's pattern for checkpoints
_DISCARDED = ".discarded"
_ABANDONED = "abandoned.txt"
FORMAT_VERSION = 1
_STATE = "trainer_state.json"
_WITHOUT_CHECKSUMS = {"format_version", "settings", "files"}  # all that the first release wrote
_NOT_READ_BY_A_RESUME = ("training_args.bin", CARD)
# `Trainer` takes these from the checkpoint whatever its arguments say, so people edit them there.
_EDITABLE_STATE = ("save_steps", "eval_steps", "logging_steps", "best_model_checkpoint")


def list_checkpoints(folder: Path) -> list[Path]:
    """The `checkpoint-N` folders, newest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(filter(Path.is_dir, found), key=step_of, reverse=True)


def commit(staged: Path, target: Path, settings: Mapping[str, Any], run: Mapping[str, Any]) -> None:
    """Give a finished folder its name, once its bytes are on the disk, so that even a power cut leaves it whole."""
    paths = sorted(staged.rglob("*"))
    with ThreadPoolExecutor(1) as hashing:  # while the syncs wait for the disk
        checksums = {path: hashing.submit(checksum_to_store, path) for path in paths if path.is_file()}
        for path in paths:
            _sync(path)
    write_manifest(staged, {path: done.result() for path, done in checksums.items()}, settings, run)
    for path in (staged / MANIFEST, staged):
        _sync(path)
    if target.exists():
        discard(target)
    staged.rename(target)
    _sync(target.parent)


def discard(checkpoint: Path) -> None:
    """Delete a checkpoint without ever leaving part of it under its name."""
    heap = checkpoint.with_name(_DISCARDED)
    shutil.rmtree(heap, ignore_errors=True)
    if checkpoint.is_symlink():
        checkpoint.unlink()
    else:
        shutil.rmtree(checkpoint.rename(heap), ignore_errors=True)


def sweep(output_dir: Path) -> None:
    """Remove what a run that was killed while saving or deleting has left."""
    for name in (STAGING, _DISCARDED):
        shutil.rmtree(output_dir / name, ignore_errors=True)


def saved_settings(checkpoint: Path) -> dict[str, Any]:
    """The settings that a plan chose and the engine's own state does not hold. Ask only of a whole checkpoint."""
    return read_manifest(checkpoint).get("settings", {})


def abandon_after(resumed: Path, step: int, output_dir: Path) -> list[Path]:
    """Mark the checkpoints that a run leaves behind by going on from `step`, and return those that are newly marked."""
    marked = []
    for checkpoint in list_checkpoints(output_dir):
        if checkpoint.samefile(resumed):
            (checkpoint / _ABANDONED).unlink(missing_ok=True)
        elif step_of(checkpoint) >= step and not is_abandoned(checkpoint):
            text = f"The run went back to {resumed.name}. Resume from this folder by its path, or delete this file.\n"
            (checkpoint / _ABANDONED).write_text(text, encoding="utf-8")
            _sync(checkpoint)
            marked.append(checkpoint)
    return marked


def is_abandoned(checkpoint: Path) -> bool:
    return (checkpoint / _ABANDONED).exists()


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def _sync(path: Path) -> None:
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder; a file's error may be a late "disk full"
            raise
    finally:
        os.close(descriptor)


def write_manifest(
    folder: Path, checksums: Mapping[Path, str], settings: Mapping[str, Any], run: Mapping[str, Any]
) -> None:
    names = {path: path.relative_to(folder).as_posix() for path in checksums}
    state = folder / _STATE  # only the first machine's folder has one
    manifest = {
        "format_version": FORMAT_VERSION,
        "settings": settings,
        "files": {name: path.stat().st_size for path, name in names.items()},
        "checksums": {name: checksums[path] for path, name in names.items()},
        "progress": _progress(state) if state.exists() else None,
        "run": run,
    }
    text = json.dumps(manifest | {"checksum": digest_value(manifest)}, indent=2)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")


def find_damage(checkpoint: Path) -> str | None:
    """What differs from the checkpoint as it was written, other than what `find_edits` lists."""
    try:
        manifest = read_manifest(checkpoint)
        if manifest.keys() - _WITHOUT_CHECKSUMS and manifest.pop("checksum") != digest_value(manifest):
            return f"{MANIFEST} does not match its checksum"
        sizes = {name: size for name, size in manifest.get("files", {}).items() if name not in _NOT_READ_BY_A_RESUME}
        for name, size in sizes.items():
            if damage := _length_damage(checkpoint / name, size):
                return f"{name} {damage}"
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return f"{MANIFEST} is cut short or unreadable"
    for name in sizes if "checksums" in manifest else sorted(path.name for path in checkpoint.glob("*.pt*")):
        try:
            if not _is_intact(checkpoint / name, name, manifest):
                return f"{name}{_stated_format(checkpoint / name)} does not match its checksum"
        except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
            return f"{name} is cut short or unreadable"
    return None


def find_edits(checkpoint: Path) -> list[str]:
    """The files of a whole checkpoint that were changed where a change does no harm."""
    checksums = read_manifest(checkpoint).get("checksums", {})
    editable = (name for name in checksums if name == _STATE or _is_editable(name))
    return [name for name in editable if checksum(checkpoint / name) != checksums[name]]


def saved_run(checkpoint: Path) -> dict[str, Any] | None:
    """What the run was made of. None for a checkpoint of the first release or of a stock trainer."""
    return read_manifest(checkpoint).get("run")


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    if not (checkpoint / MANIFEST).exists():
        return {}
    manifest = json.loads((checkpoint / MANIFEST).read_bytes())
    if manifest["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{checkpoint} has format {manifest['format_version']}, and this release reads format {FORMAT_VERSION}; "
            "upgrade chunk-trl to resume it."
        )
    return manifest


def _length_damage(path: Path, size: int) -> str | None:
    if not path.is_file():
        return "is missing"
    found = path.stat().st_size
    if path.suffix in (".json", ".jinja"):  # an edit changes the length
        try:
            return None if path.suffix == ".jinja" or json.loads(path.read_bytes()) is not None else "is empty"
        except ValueError:
            return "is cut short" if found < size else "is no longer JSON"
    return None if found == size else f"is {'cut short' if found < size else 'too long'}: {found:,} of {size:,} bytes"


def _is_intact(path: Path, name: str, manifest: Mapping[str, Any]) -> bool:
    if "checksums" not in manifest:  # what torch.save writes is a zip, which has checksums of its own
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    if name == _STATE:
        return _progress(path) == manifest["progress"]
    return _is_editable(name) or recent_checksum(path) == manifest["checksums"][name]


def _is_editable(name: str) -> bool:
    """The configs and the tokenizer, which a resume takes from the run's own model."""
    return name.endswith((".json", ".jinja")) and "/" not in name and name != _STATE and ".index." not in name


def _progress(state_file: Path) -> str:
    state = json.loads(state_file.read_bytes())
    return digest_value([sorted(state), {name: state[name] for name in state if name not in _EDITABLE_STATE}])


def _stated_format(path: Path) -> str:
    content = json.loads(path.read_bytes()) if path.suffix == ".json" else None
    return f" (format {content['format_version']})" if isinstance(content, dict) and "format_version" in content else ""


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
