"""A checkpoint on disk: how it appears and disappears in one step, and how it is marked as abandoned."""

import os
import re
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from chunk_trl.model_folder.checksums import checksum_to_store
from chunk_trl.trainers.checkpoints.manifest import MANIFEST, read_manifest, write_manifest

STAGING = ".checkpoint"  # in output_dir; matches no tool's pattern for checkpoints
_DISCARDED = ".discarded"
_ABANDONED = "abandoned.txt"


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
