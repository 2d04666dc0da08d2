"""Pick the files that may go to the Hub. The check runs on this selection, so what is proved is what is sent."""

import os
import re
import shutil
from pathlib import Path, PureWindowsPath
from typing import Any

from chunk_trl.errors import InputError
from chunk_trl.model_folder import files, shards

_SCRUBBED = (files.CONFIG, files.GENERATION_CONFIG, "tokenizer_config.json", *files.PROCESSOR)
_PRIVATE_KEYS = re.compile(r"_?name_or_path|token|use_auth_token|hub_token|hf_token|cache_dir")
_PATH_KEYS = re.compile(r".*_(file|path|dir|folder)")


def _scrub(value: Any) -> Any:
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

    return {key: _scrub(entry) for key, entry in value.items() if not private(key, entry)}


def _link(source: Path, target: Path) -> None:
    try:
        target.symlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, target)


def stage(folder: Path, target: Path) -> None:
    """Fill `target` with links to the model's files in `folder`, by a list of what is allowed."""
    weights = shards.weight_files(folder)
    if not weights and files.has_weights(folder):
        raise InputError(
            f"{folder} has its weights only as pickles, which are never pushed; load the model with transformers and "
            "call save_pretrained, which writes safetensors."
        )
    if (folder / files.ADAPTER_CONFIG).is_file():
        raise InputError(
            f"{folder} holds both an adapter and whole weights; move away the one that is not to be pushed."
        )
    target.mkdir()
    for name in (*weights, files.INDEX, files.CONFIG, *files.companions_in(folder), *files.records_in(folder)):
        if not (folder / name).is_file():
            continue
        (target / name).parent.mkdir(exist_ok=True)
        if name in _SCRUBBED and (clean := _scrub(content := files.read_json(folder / name))) != content:
            files.write_json(target / name, clean)
        else:
            _link(folder / name, target / name)


def staged_files(target: Path) -> dict[str, Path]:
    """By their path in the repo."""
    return {path.relative_to(target).as_posix(): path for path in sorted(target.rglob("*")) if path.is_file()}
