"""Makes a saved model its base with other values: the same tensor names, the same towers, the same files.

transformers saves only what it loaded, under the names and in the dtype that it chose.
"""

import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from chunk_trl.model_folder import files, naming, shards
from chunk_trl.model_folder.shards import Planned, Stored
from chunk_trl.model_folder.source import Base
from chunk_trl.models.adapted import unwrapped
from chunk_trl.models.towers import lies_in, towers

PROCESSOR_TEMPLATE = "chat_template.json"
_ROLES = "special_tokens_map.json"
# Other runtimes read these, where transformers now writes tokenizer.json alone.
_VOCABULARY = [name for name in files.TOKENIZER if not name.startswith(("chat_template", "tokenizer_config"))]


def carry_over(model: Any, base: Base, folder: Path) -> None:
    """Call it once `model`, which was loaded from `base`, and its tokenizer have been saved to `folder`."""
    if base.was_replaced():
        warnings.warn(
            f"The base {base} was written to during the run, which changed nothing of the training. But the saved "
            "model takes nothing over from its files, such as a licence or tensors that transformers does not load.",
            stacklevel=1,
        )
        return
    add_companions(base, folder)
    carry_weights(model, base, folder)


def carry_weights(model: Any, base: Base, folder: Path) -> None:
    """The weights are written again only if something would change, and replace the first ones when they are whole."""
    config = files.read_json(base.folder / files.CONFIG)
    if not is_same_model(config, files.read_json(folder / files.CONFIG)):
        return
    if not all((base.folder / name).is_file() for name in shards.weight_files(base.folder)):
        return
    original, saved = shards.read_checkpoint(base.folder), shards.read_checkpoint(folder)
    if not (original and saved):
        return
    quantized = bool(config.get("quantization_config"))
    wanted = _as_in_base(model, original, saved, quantized=quantized)
    if quantized and (lost := naming.never_loaded(model, original)):
        warnings.warn(
            f"The base is stored quantized, so {len(lost)} tensors that transformers never loads, such as "
            f"{lost[0]}, are not in the result. To keep them, start from the model's unquantized release.",
            stacklevel=1,
        )
    if wanted != saved:
        _rewrite(folder, wanted)


@contextmanager
def cache_restored(model: Any) -> Iterator[None]:
    """Save inside this. `Trainer` turns `use_cache` off, and a model that is saved so generates at a crawl."""
    config: Any = getattr(unwrapped(model), "config", None)
    if getattr(config, "__dict__", {}).get("use_cache") is not False:
        yield
        return
    if hasattr(type(config), "use_cache"):
        config.use_cache = type(config).use_cache
    else:
        del config.use_cache
    try:
        yield
    finally:
        config.use_cache = False


def is_same_model(base: dict[str, Any], ours: dict[str, Any]) -> bool:
    """For two configs. Under a task's head, or with fewer layers, the base's other tensors have no place."""
    depths = [(config.get("text_config") or config).get("num_hidden_layers") for config in (base, ours)]
    return base.get("architectures") == ours.get("architectures") and depths[0] in (None, depths[1])


def _as_in_base(
    model: Any, original: dict[str, Stored], saved: dict[str, Stored], *, quantized: bool
) -> dict[str, Stored]:
    weights, parts = model.state_dict(keep_vars=True), towers(model)
    theirs, ours = (naming.locate(model, checkpoint, weights) for checkpoint in (original, saved))
    by_weight = {id(weights[name]): saved[key] for name, key in ours.direct.items()}
    wanted = {key: saved[key] for key in (*ours.converted, *ours.unused)}
    wanted |= {key: saved[key] for name, key in ours.direct.items() if name not in theirs.direct}
    for name, key in theirs.direct.items():
        # A base may store a tied weight under both of its names, or a fixed table that saving leaves out.
        wanted[key] = (
            saved[ours.direct[name]] if name in ours.direct else by_weight.get(id(weights[name]), original[key])
        )
        if name in ours.made:
            del wanted[key]
    for key, name in ({key: name for name, key in theirs.direct.items()} | theirs.converted).items():
        if key in wanted and lies_in(name, parts) and _is_cast_of(wanted[key], original[key]):
            wanted[key] = original[key]
    # A quantized base's scales are used up, and what did not load cannot be read without them.
    return {key: original[key] for key in theirs.unused if not quantized} | wanted


def _is_cast_of(saved: Stored, original: Stored) -> bool:
    """Whether loading in another dtype is all that happened to the tensor."""
    if saved.dtype == original.dtype or saved.shape != original.shape:
        return False
    spans = [(first * width, end * width) for first, end, width in shards.row_blocks(saved.shape)]
    return all(torch.equal(saved.read(*span), original.read(*span).to(saved.dtype)) for span in spans)


def _rewrite(folder: Path, tensors: dict[str, Stored]) -> None:
    stale = {*shards.weight_files(folder), files.INDEX}
    with tempfile.TemporaryDirectory(dir=folder, prefix=".weights-") as scratch:
        shards.write_checkpoint(Path(scratch), [Planned.copy_of(key, tensors[key]) for key in sorted(tensors)])
        for path in sorted(Path(scratch).iterdir()):
            path.replace(folder / path.name)
            stale.discard(path.name)
    for name in stale:
        (folder / name).unlink(missing_ok=True)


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
