"""The two models of a comparison: how each is addressed, whether the base has changed, and what they trained on."""

import ast
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from transformers import PreTrainedModel
from trl import DatasetMixtureConfig

from chunk_trl.artifacts.fingerprint.distance import compare
from chunk_trl.artifacts.fingerprint.probe import dtype_name, main_dtype, pick, score
from chunk_trl.artifacts.fingerprint.record import read_fingerprint
from chunk_trl.artifacts.placement import Room
from chunk_trl.artifacts.saved import SavedModel
from chunk_trl.data import DataArguments
from chunk_trl.data.layouts.reader import SampleReader
from chunk_trl.data.sources.selection import find_sources
from chunk_trl.data.trained_rows import TrainedRows, read_trained_rows
from chunk_trl.errors import InputError
from chunk_trl.model_folder import files
from chunk_trl.model_folder.checksums import joint_checksum


@dataclass(frozen=True)
class Speaker:
    saved: SavedModel
    tokenizer: Any
    stops: list[int]
    positions: int
    base_of: SavedModel | None = None  # the tuned model whose run recorded this one as its base

    def in_precision(self, load_in_4bit: bool | None, room: Room = ()) -> "Speaker":
        return replace(self, saved=self.saved.in_precision(load_in_4bit, room))

    def load(self, room: Room | None = None) -> Any:
        model = self.saved.load(room)
        if self.base_of:
            require_same_answers(self.base_of, self.saved, model)
        return model


def tuned_speaker(saved: SavedModel) -> Speaker:
    positions, tokenizer = saved.positions(), saved.tokenizer()
    return Speaker(saved, tokenizer, saved.stops(tokenizer), positions)


def base_speaker(tuned: Speaker, named: str | None) -> Speaker:
    """The model `named`, or the one that the run started from, if that is unchanged.

    A base with the tuned model's vocabulary gets that model's template too, so that only the weights differ.
    """
    own = tuned_speaker(tuned.saved.base(named))
    if not named:
        require_same_files(tuned.saved, own.saved)
        own = replace(own, base_of=tuned.saved)
    if own.tokenizer.get_vocab() != tuned.tokenizer.get_vocab():
        return own
    return replace(own, tokenizer=tuned.tokenizer, stops=list(dict.fromkeys([*tuned.stops, *own.stops])))


@dataclass(frozen=True)
class Trained:
    """The sorted digests of the rows that either model was trained on. `known` if the tuned one has its record."""

    digests: np.ndarray
    known: bool


def trained_rows(tuned: SavedModel, base: SavedModel) -> Trained:
    rows, known = TrainedRows(), read_trained_rows(tuned.folder) is not None
    for model in {tuned, tuned.whole, base, base.whole}:
        rows.add_saved(model.folder)
    if not known:
        with suppress(InputError):  # The files may have gone, or be in a task's layout.
            _add_named_data(rows, _run_record(tuned).get("flags", {}))
    return Trained(rows.digests(), known)


def _add_named_data(rows: TrainedRows, flags: dict[str, Any]) -> None:
    """A run without digests still names its data, which is taken as it is now. A stream may have no end."""
    flags = flags | {"datasets": [_mixture_entry(entry) for entry in flags.get("datasets") or ()]}
    data, mixture = (
        kind(**{each.name: flags[each.name] for each in fields(kind) if each.name in flags})
        for kind in (DataArguments, DatasetMixtureConfig)
    )
    if (data.dataset_name or mixture.datasets) and not (data.dataset_streaming or mixture.streaming):
        data.eval_dataset_name = None
        reader = SampleReader(data, text_column=flags.get("dataset_text_field", "text"))
        for source in find_sources(data, mixture, reader.reading).train:
            for part in source.parts:
                rows.add_part(reader, part)


def _mixture_entry(text: str) -> dict[str, Any]:
    """The run's record has each entry as the repr of TRL's `DatasetConfig`."""
    call = ast.parse(text, mode="eval").body
    return {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in getattr(call, "keywords", ())}


def require_same_files(tuned: SavedModel, base: SavedModel) -> None:
    """Refuse a local base whose weights or config are no longer those that the run read.

    An adapter's base is checked when the adapter is loaded, and one on the Hub is taken at the run's commit.
    """
    then = _base_checksum(tuned)
    if then and base.commit is None and then != joint_checksum(files.config_and_weights(base.folder)):
        raise _replaced(tuned, base)


def require_same_answers(tuned: SavedModel, base: SavedModel, model: PreTrainedModel) -> None:
    """Where the run has no checksum of a local base, hold the loaded base to what it answered before training."""
    fingerprint = read_fingerprint(tuned.folder)
    if tuned.under or base.commit or _base_checksum(tuned) or not (fingerprint and fingerprint["live"]["base"]):
        return
    if fingerprint["config"].get("vocab_size") != model.config.get_text_config().vocab_size:
        return  # The probes hold the tokens that training added.
    values = pick(score(model, fingerprint["probes"]), fingerprint["columns"])
    distance = compare(values, fingerprint, dtype_name(main_dtype(model)), quantized=bool(base.quantization))
    if (distance.to_base or 0) > distance.tolerance:
        raise _replaced(tuned, base)


def _base_checksum(tuned: SavedModel) -> str | None:
    return None if tuned.under else (_run_record(tuned).get("inputs") or {}).get(files.MODEL)


def _run_record(tuned: SavedModel) -> dict[str, Any]:
    path = tuned.folder / files.RUN_RECORD
    return files.read_json(path) if tuned.commit is None and path.is_file() else {}


def _replaced(tuned: SavedModel, base: SavedModel) -> InputError:
    return InputError(
        f"{base.name} has changed since {tuned.name} was tuned from it, so it is no longer that model's base. Name the "
        "base as it was then, or any model to compare with, with --base."
    )
