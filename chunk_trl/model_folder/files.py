"""The files of a model folder: what they are called, which belong to the model, and how the JSON ones are read."""

import json
import os
import zlib
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..errors import InputError  # relative, for the check's fresh process

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
CARD = "README.md"
PLOT = "training_loss.png"
REPORT = "report.json"
FINGERPRINT = "fingerprint.json"
MERGE_RECORD = "merge.json"
CHECK_RECORD = "check.json"
TRAINED_ROWS = "_trained_rows.npz"  # never pushed; `Trainer.push_to_hub` too leaves out a name that starts so
OBJECTIONS = "objections.json"
TRAINER_STATE = "trainer_state.json"
ANSWERS = "answers.jsonl"  # holds some of the data, and is never pushed
MANIFEST = "checkpoint.json"
RUN_RECORD = ".run.json"
MODEL = "the model"  # the key of the base's checksum among that record's inputs
FORMAT_VERSION = 1
FINGERPRINT_VERSION = 2

VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "source.spm",
)
TOKENIZER = (
    *VOCABULARIES,
    "target.spm",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
PROCESSOR = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
MORE_TEMPLATES = "additional_chat_templates"
LICENCES = (
    *("LICENSE", "LICENSE.txt", "LICENSE.md", "LICENCE", "LICENSE-MODEL"),
    *("NOTICE", "NOTICE.txt", "NOTICE.md", "Notice", "USE_POLICY.md"),
)

_COMPANIONS = (*TOKENIZER, *PROCESSOR, f"{MORE_TEMPLATES}/*.jinja", GENERATION_CONFIG)
RECORDS = (FINGERPRINT, MERGE_RECORD, OBJECTIONS, PLOT)
# What could be loaded with a new model, or instead of it.
_OF_A_MODEL = (
    *(CONFIG, "model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*.bin*"),
    *(ADAPTER_CONFIG, "adapter_model.*", "ref/adapter_*", "training_args.bin"),
    *_COMPANIONS,
    *RECORDS,
)
_OF_A_RUN = (REPORT, TRAINER_STATE, CHECK_RECORD, TRAINED_ROWS, "predictions.jsonl", CARD, *_OF_A_MODEL)
# A repo keeps its history, so more may go from it than from a folder.
_IN_A_REPO = (*_OF_A_MODEL, "model*.safetensors*", "tf_model*.h5*", "flax_model*.msgpack*", "adapter_*")


def _present(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    found = (path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file())
    return list(dict.fromkeys(path.relative_to(folder).as_posix() for path in found))


def companions_in(folder: Path) -> list[str]:
    """The files that travel with a model's weights and config: tokenizer, processor, generation config, licence."""
    return _present(folder, (*_COMPANIONS, *LICENCES))


def records_in(folder: Path) -> list[str]:
    """Our own files that may be published."""
    return _present(folder, RECORDS)


def config_and_weights(folder: Path) -> tuple[Path, ...]:
    others = {*companions_in(folder), *records_in(folder)}
    found = (file for file in sorted(folder.glob("*")) if file.is_file() and belongs_to_a_model(file.name))
    return tuple(file for file in found if file.name not in others)


def run_files(folder: Path) -> list[Path]:
    """What a run writes, or what would shadow it when the folder is loaded. Any other file is the user's."""
    inherited = {}
    with suppress(InputError):
        inherited = ((read_record(folder / FINGERPRINT) or {}).get("layout") or {}).get("licences", {})
    licences = [name for name, checksum in licence_checksums(folder).items() if inherited.get(name) == checksum]
    return [folder / name for name in (*_present(folder, _OF_A_RUN), *licences)]


def forget_earlier_model(folder: Path) -> None:
    """Remove our records of a model that another is saved over. Only in a recipe's folder is report.json ours."""
    for name in (FINGERPRINT, OBJECTIONS, *([REPORT] if (folder / RUN_RECORD).is_file() else [])):
        (folder / name).unlink(missing_ok=True)


def licence_checksums(folder: Path) -> dict[str, int]:
    """By these a copy of a base's licence is told from a licence that the user put in the folder."""
    return {name: zlib.crc32((folder / name).read_bytes()) for name in _present(folder, LICENCES)}


def belongs_to_a_model(path: str) -> bool:
    """Whether a file left in a repo by an earlier model could be loaded with, or instead of, the new one."""
    return any(fnmatchcase(path, pattern) and path.count("/") == pattern.count("/") for pattern in _IN_A_REPO)


def templates_in(folder: Path) -> list[str]:
    return sorted(f"{MORE_TEMPLATES}/{file.name}" for file in (folder / MORE_TEMPLATES).glob("*.jinja"))


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (*VOCABULARIES, "tokenizer_config.json"))


def has_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (WEIGHTS, INDEX, *PICKLES))


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not has_weights(folder)


def model_folder(path: str | os.PathLike[str]) -> Path:
    """`path`, once it is known to hold a model or an adapter."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise InputError(f"{path} is not a folder; give the output folder of a run or of a merge.")
    if not (has_weights(folder) or (folder / CONFIG).is_file() or (folder / ADAPTER_CONFIG).is_file()):
        inside = sorted(file.parent.name for name in (CONFIG, ADAPTER_CONFIG) for file in folder.glob(f"*/{name}"))
        hint = f"These folders in it do: {', '.join(inside)}." if inside else "Did the run finish?"
        raise InputError(f"{path} holds no model: it has neither {CONFIG} nor {ADAPTER_CONFIG}. {hint}")
    return folder


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON ({error}); restore it from the run's output.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object; restore it from the run's output.")
    return content


def read_record(path: Path) -> dict[str, Any] | None:
    """One of our own files, or None if it is absent."""
    if not path.is_file():
        return None
    record = read_json(path)
    newest = FINGERPRINT_VERSION if path.name == FINGERPRINT else FORMAT_VERSION
    if record.get("format_version") not in range(1, newest + 1):
        raise InputError(
            f"{path} has format version {record.get('format_version')}, and this chunk-trl reads up to version "
            f"{newest}; upgrade chunk-trl, or move the file away if another tool wrote it."
        )
    return record


def write_json(path: Path, content: dict[str, Any], *, indent: int | None = 2) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps(content, indent=indent) + "\n")
    partial.replace(path)
