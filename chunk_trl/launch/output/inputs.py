"""The local files that a run reads: so that its output replaces none, and so that a change to one is seen."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chunk_trl.data.readers.files import CORPUS_KINDS, kind_by_name
from chunk_trl.data.sources.locate import InMemory, matching_files
from chunk_trl.errors import InputError
from chunk_trl.launch.flags import Flags
from chunk_trl.model_folder.checksums import joint_checksum
from chunk_trl.model_folder.files import ADAPTER_CONFIG, MODEL, companions_in, config_and_weights, run_files
from chunk_trl.model_folder.source import Base, loaded_base
from chunk_trl.trainers.checkpoints.files import list_checkpoints, read_json

BASE, DATA, IMAGES = "the adapter's base", "the training data", "the images"
_OTHER_DATA = {
    "eval_dataset_name": "the held-out data",
    "predict_dataset_name": "the data to predict",
    "replay_dataset_name": "the data to replay",
}
_LENDERS = {"tokenizer_name_or_path": "the tokenizer", "chat_template_path": "the chat template"}


@dataclass(frozen=True)
class Input:
    """`place` is the file or folder that was named, or a Hub model's folder in the cache."""

    role: str
    name: str
    place: Path | None
    files: tuple[Path, ...]
    may_change: bool = False  # unseen, as what is on the Hub may


def find_inputs(flags: Flags) -> list[Input]:
    """What is missing is left out: loading it gives the message."""
    given, output = flags.given, Path(flags.training.output_dir).resolve()
    found = list(_model(MODEL, str(flags.model.model_name_or_path), flags.model.model_revision))
    if found and found[0].place:
        adapter = read_json(found[0].place / ADAPTER_CONFIG)
        if base := adapter.get("base_model_name_or_path"):
            found += _model(BASE, str(base), adapter.get("revision"))
    teachers = given.get("teacher_model_name_or_path") or {}
    for key, name in (teachers if isinstance(teachers, dict) else {"": teachers}).items():
        found += _model(f"the teacher {key}".strip(), str(name), given.get("teacher_model_revision"))
    for flag, role in _LENDERS.items():
        if given.get(flag) and (place := Path(given[flag]).expanduser()).exists():
            found.append(Input(role, given[flag], place, _companions(place) if place.is_dir() else (place,)))
    for name in (*(flags.model.add_tokens or ()), *(flags.model.add_special_tokens or ())):
        if os.path.isfile(place := Path(name).expanduser()):
            found.append(Input(f"the new tokens of {place.name}", name, place, (place,)))
    for name in dict.fromkeys(reward.rpartition(":")[0] for reward in given.get("reward_funcs") or ()):
        if os.path.isfile(place := Path(name).expanduser()):
            found.append(Input(f"the rewards of {place.name}", name, place, (place,)))
    names = [flags.data.dataset_name, *(name for entry in flags.mixture.datasets for name in _named_in(entry))]
    for number, name in enumerate(filter(None, names)):
        found.append(_data(DATA + f", part {number + 1}" * bool(number), name, output))
    return found + [_data(role, given[flag], output) for flag, role in _OTHER_DATA.items() if given.get(flag)]


def images_as_input(files: list[str]) -> list[Input]:
    return [Input(IMAGES, f"{len(files):,} files", None, tuple(map(Path, files)))] if files else []


def checksums_of(inputs: list[Input]) -> dict[str, str]:
    """By role, of each input that is local."""
    checksums = {}
    for each in inputs:
        with suppress(OSError):  # loading it gives the message
            if each.files and not each.may_change:
                checksums[each.role] = joint_checksum(each.files)
    return checksums


def require_inputs_survive(inputs: list[Input], output_dir: Path) -> None:
    """A run deletes or replaces its folder's checkpoints and model files. A link there is removed, not followed."""
    doomed = {path.parent.resolve() / path.name for path in (*list_checkpoints(output_dir), *run_files(output_dir))}
    for each in inputs:
        is_output = each.place is not None and each.place.resolve() == output_dir.resolve()
        if is_output or any(doomed & {step, *step.parents} for file in each.files for step in _way_to(file)):
            raise InputError(
                f"--output_dir {output_dir} holds {each.role} that this run starts from ({each.name}), and the run "
                "would replace it. Name another folder."
            )


def _way_to(file: Path) -> Iterator[Path]:
    """A path as it is written, then each link on the way to the file, and the file itself."""
    yield from (part.parent.resolve() / part.name for part in (file, *file.parents) if part.name not in ("", ".."))
    if file.is_symlink():
        yield from _way_to(file.parent / os.readlink(file))


def _model(role: str, name: str, revision: str | None) -> Iterator[Input]:
    place = Path(name).expanduser()
    if place.is_file():  # a config, to pretrain from
        yield Input(role, name, place, (place,))
    elif base := Base(name, place, None) if place.is_dir() else loaded_base(name, revision):
        on_hub = base.commit is not None
        yield Input(role, name, base.folder, config_and_weights(base.folder), on_hub)
        yield Input(f"the tokenizer of {role}", name, base.folder, _companions(base.folder), on_hub)
    else:
        yield Input(role, name, None, (), may_change=True)


def _companions(folder: Path) -> tuple[Path, ...]:
    return tuple(folder / name for name in companions_in(folder))


def _data(role: str, name: str, output: Path) -> Input:
    if isinstance(name, InMemory):  # A Dataset's name changes with its rows; a stream's cannot.
        return Input(role, name, None, (), may_change=name.is_stream)
    place = Path(name).expanduser()
    if os.path.isdir(place):
        inside = (file for file in sorted(place.rglob("*")) if kind_by_name(file, CORPUS_KINDS) and file.is_file())
        files = (file for file in inside if not any(part.startswith(".") for part in file.relative_to(place).parts))
        own = output if output.is_relative_to(place.resolve()) else None
        return Input(role, name, place, tuple(file for file in files if own not in file.resolve().parents))
    try:
        return Input(role, name, None, tuple(matching_files(name)))
    except (ValueError, OSError):
        return Input(role, name, None, (), may_change=True)


def _named_in(entry: Any) -> list[str]:
    """The folder or the files of a mixture's entry. Its path may be a format's name, such as json."""
    folder, files = (
        os.path.join(entry.path if os.path.isdir(entry.path) else "", entry.data_dir or ""),
        entry.data_files,
    )
    if not files:
        return [folder or str(entry.path)]
    lists = files.values() if isinstance(files, dict) else [files]
    return [os.path.join(folder, name) for names in lists for name in ([names] if isinstance(names, str) else names)]
