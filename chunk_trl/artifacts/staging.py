"""Pick the files that may go to the Hub. The check runs on this selection, so what is proved is what is sent."""

import shutil
from pathlib import Path

from chunk_trl.artifacts.fingerprint.provenance import scrub
from chunk_trl.errors import InputError
from chunk_trl.model_folder import files, shards

_SCRUBBED = (files.CONFIG, files.GENERATION_CONFIG, "tokenizer_config.json", *files.PROCESSOR)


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
        if name in _SCRUBBED and (clean := scrub(content := files.read_json(folder / name))) != content:
            files.write_json(target / name, clean)
        else:
            _link(folder / name, target / name)


def staged_files(target: Path) -> dict[str, Path]:
    """By their path in the repo."""
    return {path.relative_to(target).as_posix(): path for path in sorted(target.rglob("*")) if path.is_file()}
