"""Where a model comes from: a folder or the Hub, whole or as an adapter, and plain words when it is not there."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError
from transformers.utils import cached_file

from chunk_trl.errors import InputError
from chunk_trl.launch.flags import Flags
from chunk_trl.model_folder.files import ADAPTER_CONFIG, CONFIG


def locate(name: str, flag: str = "--model_name_or_path") -> str:
    """`name` as transformers wants it. What can only be a path is never looked up on the Hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        return str(path)
    if path.exists():
        raise InputError(f"{flag} {name} is a file. Give the folder that holds the model and its config.json.")
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise InputError(f"{flag} {name}: there is no such folder, and that is not a Hub id (owner/name).") from None
    return name


def hub_options(flags: Flags) -> dict[str, Any]:
    trusted = getattr(flags.training, "trust_remote_code", False)
    return {"revision": flags.model.model_revision, "trust_remote_code": trusted}


def read_adapter_config(name: str, revision: str | None) -> dict[str, Any] | None:
    """The adapter's config if `name` holds an adapter, and None if it holds a whole model."""
    with loading(name):
        try:
            cached_file(name, CONFIG, revision=revision)
            if not Path(name).is_dir() or not (Path(name) / ADAPTER_CONFIG).is_file():
                return None
        except OSError as no_model:
            try:
                cached_file(name, ADAPTER_CONFIG, revision=revision)
            except OSError:
                raise no_model from no_model.__cause__
        return json.loads(Path(str(cached_file(name, ADAPTER_CONFIG, revision=revision))).read_bytes())


@contextmanager
def loading(name: str, flag: str = "--model_name_or_path") -> Iterator[None]:
    """Turn the many ways in which `from_pretrained` fails into one paragraph."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError, ImportError, SafetensorError) as error:
        raise InputError(f"{flag} {name} cannot be loaded: {_reason(name, error)}") from error


def _reason(name: str, error: BaseException) -> str:
    cause = error.__cause__ or error
    text = " ".join(str(error).split())
    if isinstance(cause, GatedRepoError):
        return "it is gated. Accept its terms on the Hub, then log in with `hf auth login`."
    if isinstance(cause, RepositoryNotFoundError):
        return "it is neither a folder nor a model on the Hub. Check the name; for a private model, `hf auth login`."
    if isinstance(cause, RevisionNotFoundError):
        return "it has no such revision. Check --model_revision."
    if isinstance(error, SafetensorError):
        return f"a weights file is damaged ({text}). Copy or download it again."
    if "trust_remote_code" in text:
        return "it comes with its own Python code. If you trust that code, pass --trust_remote_code."
    if Path(name).is_dir() and not any((Path(name) / f).is_file() for f in (CONFIG, ADAPTER_CONFIG)):
        return "the folder has no config.json. Give the folder that save_pretrained or a recipe wrote."
    return text if len(text) < 500 else text[:500] + " ..."
