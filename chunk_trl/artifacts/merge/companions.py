"""What travels with merged weights: tokenizer, chat template, generation config, and the record of the run."""

import shutil
from pathlib import Path

import transformers

from chunk_trl.artifacts.fingerprint.probe import as_list, end_of_turn
from chunk_trl.artifacts.objections import leave_objections, objections_to
from chunk_trl.model_folder import files
from chunk_trl.model_folder.companions import add_companions
from chunk_trl.model_folder.source import Base

_OF_THE_RUN = (files.FINGERPRINT, files.REPORT, files.PLOT, files.TRAINED_ROWS)


def _copy(source: Path | None, target: Path) -> None:
    if source is not None and source.is_file():
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(source, target)


def copy_from_adapter(adapter: Path, folder: Path) -> None:
    names = (*files.TOKENIZER, *files.PROCESSOR, *files.templates_in(adapter), files.GENERATION_CONFIG, *_OF_THE_RUN)
    for name in names:
        _copy(adapter / name, folder / name)
    leave_objections(folder, objections_to(adapter))


def _stop_on_end_of_turn(folder: Path) -> list[str]:
    """PEFT saves no generation config, so a token that training taught may be unknown to the base's."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        stop = end_of_turn(tokenizer)
    except Exception:  # A tokenizer or template that does not work is for the check to report.
        return []
    path = folder / files.GENERATION_CONFIG
    if path.is_file():
        settings = files.read_json(path)
    else:
        config = files.read_json(folder / files.CONFIG)
        settings = {name: config.get(name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    stops = as_list(settings.get("eos_token_id"))
    if stop is None or stop in stops:
        return []
    settings.pop("_from_model_config", None)
    files.write_json(path, {**settings, "eos_token_id": [stop, *stops]})
    return [f"Generation now also stops on {tokenizer.decode([stop])!r}, which ends an answer in the chat template."]


def copy_companions(adapter: Path, base: Base, folder: Path, *, generates: bool) -> list[str]:
    """The adapter's files win over the base's. Returns notes for the user."""
    own_tokenizer = files.has_tokenizer(adapter)
    inherited = [] if own_tokenizer else [*files.TOKENIZER, *files.templates_in(base.folder)]
    for name in (*inherited, files.GENERATION_CONFIG):
        _copy(base.file(name), folder / name)
    copy_from_adapter(adapter, folder)
    add_companions(base, folder)
    if not generates:
        (folder / files.GENERATION_CONFIG).unlink(missing_ok=True)
    if not own_tokenizer:
        found = "the base's is used" if files.has_tokenizer(folder) else "neither has the base, so the result has none"
        return [f"The adapter has no tokenizer; {found}."]
    return _stop_on_end_of_turn(folder) if generates and not (adapter / files.GENERATION_CONFIG).is_file() else []
