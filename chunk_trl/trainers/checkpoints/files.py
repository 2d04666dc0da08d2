"""A checkpoint on disk: how it appears and disappears in one step, and the list of files that proves it whole."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chunk_trl.errors import InputError

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
STAGING = ".checkpoint"  # in output_dir; matches no tool's pattern for checkpoints
_DISCARDED = ".discarded"
_NOT_READ_BY_A_RESUME = ("training_args.bin", "README.md")


def commit(staged: Path, target: Path, settings: Mapping[str, Any]) -> None:
    """Give a finished folder its name, once its bytes are on the disk, so that even a power cut leaves it whole."""
    paths = sorted(staged.rglob("*"))
    sizes = {path.relative_to(staged).as_posix(): path.stat().st_size for path in paths if path.is_file()}
    record = {"format_version": FORMAT_VERSION, "settings": settings, "files": sizes}
    (staged / MANIFEST).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    for path in (*paths, staged / MANIFEST, staged):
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


def find_damage(checkpoint: Path) -> str | None:
    """What differs from the checkpoint as it was written. One from a stock trainer has no list, and passes."""
    try:
        for name, size in _manifest(checkpoint).get("files", {}).items():
            if name not in _NOT_READ_BY_A_RESUME and (damage := _file_damage(checkpoint / name, size)):
                return f"{name} {damage}"
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return f"{MANIFEST} is cut short or unreadable"
    return None


def saved_settings(checkpoint: Path) -> dict[str, Any]:
    """The settings that a plan chose and the engine's own state does not hold. Ask only of a whole checkpoint."""
    return _manifest(checkpoint).get("settings", {})


def _manifest(checkpoint: Path) -> dict[str, Any]:
    if not (checkpoint / MANIFEST).exists():
        return {}
    record = json.loads((checkpoint / MANIFEST).read_bytes())
    if record["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{checkpoint} has format {record['format_version']}, and this release reads format {FORMAT_VERSION}; "
            "upgrade chunk-trl to resume it."
        )
    return record


def _file_damage(path: Path, size: int) -> str | None:
    if not path.is_file():
        return "is missing"
    if path.suffix in (".json", ".jinja"):  # people edit these on purpose
        try:
            return None if path.suffix == ".jinja" or json.loads(path.read_bytes()) is not None else "is empty"
        except ValueError:
            return "is cut short"
    found = path.stat().st_size
    return None if found == size else f"is {'cut short' if found < size else 'too long'}: {found:,} of {size:,} bytes"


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
