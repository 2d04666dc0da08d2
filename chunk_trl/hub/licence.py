"""What the base's licence asks of a model made from it: that its files go along, and for some, a name."""

import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from chunk_trl.errors import InputError
from chunk_trl.model_folder import files
from chunk_trl.model_folder.source import find_base

_NAME_RULE = re.compile(r"""include\W+(\w[\w .]{0,20}?)\W+at the beginning of any such AI model name""")
# For a base whose card names its licence, and whose repo does not hold the text.
_NAME_PREFIXES = {"llama3": "Llama 3", **dict.fromkeys(("llama3.1", "llama3.2", "llama3.3", "llama4"), "Llama")}


def add_licence_files(base: dict[str, Any], staged: Path) -> None:
    """Fetch those of the base's that the model's folder lacks. `base` is as a fingerprint describes it."""
    if not base["name"]:
        return
    with suppress(InputError):  # A base that is out of reach leaves the card without a licence, which is warned of.
        source = find_base(base["name"], base["revision"])
        for name in files.LICENCES:
            if not (staged / name).exists() and (path := source.file(name)):
                shutil.copyfile(path, staged / name)


def name_prefix(base: dict[str, Any], staged: Path) -> str | None:
    """The words that the licence wants a derived model's name to begin with."""
    for path in (staged / name for name in files.LICENCES):
        if path.is_file() and (rule := _NAME_RULE.search(" ".join(path.read_text("utf-8", "replace").split()))):
            return rule[1]
    named = (str(base["licence"].get(key)) for key in ("license", "license_name"))
    return next((_NAME_PREFIXES[name] for name in named if name in _NAME_PREFIXES), None)


def name_warning(prefix: str | None, repo_id: str) -> str | None:
    name = repo_id.rpartition("/")[2]
    if prefix is None or _letters(name).startswith(_letters(prefix)):
        return None
    return (
        f'the licence of the base asks that the name of a model made from it begin with "{prefix}" if it is shared, '
        f"and {name} does not; {prefix.replace(' ', '-')}-{name} would."
    )


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
