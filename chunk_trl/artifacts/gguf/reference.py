"""What the trained model does in transformers, for a GGUF file to be compared with."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from chunk_trl.artifacts.fingerprint.distance import base_answers
from chunk_trl.artifacts.fingerprint.probe import chat_ids, score
from chunk_trl.artifacts.fingerprint.record import read_fingerprint, take_baseline
from chunk_trl.artifacts.saved import SavedModel
from chunk_trl.errors import InputError
from chunk_trl.model_folder import files

QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


@dataclass(frozen=True)
class Reference:
    tokenizer: Any
    taught_stops: list[int]
    stops: list[int]
    probes: list[list[int]]
    log_probs: torch.Tensor
    """[positions of all probes, vocabulary]"""
    base: list[dict[int, float]] | None
    """At each position, the base's log-probabilities of a few tokens, its likeliest among them."""

    @property
    def adds_bos(self) -> bool:
        return self.tokenizer("a")["input_ids"][0] == self.tokenizer.bos_token_id

    @property
    def opens_with_bos(self) -> bool:
        """Whether a prompt did in training. A chat template is taken as it is, whatever the tokenizer would add."""
        if not self.tokenizer.chat_template:
            return self.adds_bos
        return self.adds_bos and chat_ids(self.tokenizer, QUESTION, prompt=True)[0] == self.tokenizer.bos_token_id


def take_reference(whole: SavedModel, source: SavedModel, base: str | None = None) -> Reference:
    """`whole` is `source`, merged if need be. The base is loaded only if the run did not record its answers."""
    tokenizer, fingerprint = whole.tokenizer(), read_fingerprint(whole.folder)
    probes = columns = values = None
    if fingerprint:
        probes, columns = fingerprint["probes"], fingerprint["columns"]
        values = base_answers(fingerprint, files.read_record(whole.folder / files.MERGE_RECORD))
    # Of another tool's whole model, the base is worth a download only if the user names it.
    if values is None and (base or source.under or fingerprint):
        with suppress(*(() if base else (InputError,))):
            baseline = take_baseline(source.base(base).load(), tokenizer)
            probes, columns, values = baseline.probes, baseline.columns, baseline.values
    model = whole.load()
    probes = probes or take_baseline(model, tokenizer, untrained=False).probes
    of_base = None
    if values is not None and columns is not None:
        flat = iter(values)
        of_base = [{token: next(flat) for token in tokens} for probe in columns for tokens in probe]
    log_probs = torch.cat(score(model, probes))
    return Reference(tokenizer, whole.taught_stops(tokenizer), whole.stops(tokenizer), probes, log_probs, of_base)
