"""`checkpoint.json`: the sizes and checksums that prove a checkpoint whole, and the record of its run."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chunk_trl.errors import InputError
from chunk_trl.model_folder.checksums import checksum, recent_checksum
from chunk_trl.model_folder.files import CARD
from chunk_trl.trainers.checkpoints.digests import digest_value

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
_STATE = "trainer_state.json"
_WITHOUT_CHECKSUMS = {"format_version", "settings", "files"}  # all that the first release wrote
_NOT_READ_BY_A_RESUME = ("training_args.bin", CARD)
# `Trainer` takes these from the checkpoint whatever its arguments say, so people edit them there.
_EDITABLE_STATE = ("save_steps", "eval_steps", "logging_steps", "best_model_checkpoint")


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
