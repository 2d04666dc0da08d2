"""Gives a saved model the files of its base that transformers does not save again: processor, licence, vocabulary."""

import shutil
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from chunk_trl.model_folder import files
from chunk_trl.model_folder.source import Base

PROCESSOR_TEMPLATE = "chat_template.json"
_ROLES = "special_tokens_map.json"
# Other runtimes read these, where transformers now writes tokenizer.json alone.
_VOCABULARY = [name for name in files.TOKENIZER if not name.startswith(("chat_template", "tokenizer_config"))]


def fetch_companions(base: Base) -> dict[str, Path]:
    """The ones that the base has. Those of a Hub model are downloaded, once."""
    names = (*files.PROCESSOR, PROCESSOR_TEMPLATE, *_VOCABULARY, *files.LICENCES)
    return {name: path for name in names if (path := base.file(name))}


def add_companions(base: Base, folder: Path) -> None:
    """No file in `folder` is replaced, and none is added that would undo a change to its tokenizer."""
    lacking = {name: path for name, path in fetch_companions(base).items() if not (folder / name).exists()}
    of_tokenizer = {name: lacking.pop(name) for name in (*_VOCABULARY, PROCESSOR_TEMPLATE) if name in lacking}
    for name, path in lacking.items():
        shutil.copyfile(path, folder / name)
    if of_tokenizer and files.has_tokenizer(folder):
        _complete_tokenizer(base, folder, of_tokenizer)


def _complete_tokenizer(base: Base, folder: Path, lacking: dict[str, Path]) -> None:
    try:
        ours, theirs = (AutoTokenizer.from_pretrained(path, trust_remote_code=False) for path in (folder, base.folder))
    except (OSError, ValueError):  # A tokenizer with its own code has saved its own files.
        return
    if path := lacking.pop(PROCESSOR_TEMPLATE, None):
        changed = isinstance(ours.chat_template, str) and ours.chat_template != theirs.chat_template
        _copy_with(path, folder, {"chat_template": ours.chat_template} if changed else {})
    if ours.get_vocab() != theirs.get_vocab():
        return
    # On loading, that file's roles win over tokenizer_config.json's.
    roles = {role: token for role, token in ours.special_tokens_map.items() if getattr(theirs, role, None) != token}
    for name, path in lacking.items():
        _copy_with(path, folder, roles if name == _ROLES else {}, name)


def _copy_with(source: Path, folder: Path, changes: dict[str, Any], name: str = PROCESSOR_TEMPLATE) -> None:
    if changes:
        files.write_json(folder / name, files.read_json(source) | changes)
    else:
        shutil.copyfile(source, folder / name)
