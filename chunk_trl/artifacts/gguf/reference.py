"""What the trained model does in transformers, for a GGUF file to be compared with."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from chunk_trl.artifacts.fingerprint.distance import base_answers
from chunk_trl.artifacts.fingerprint.probe import TOOL_USE, TOOLS, agent_text, chat_ids, positions, score
from chunk_trl.artifacts.fingerprint.record import read_fingerprint, take_baseline
from chunk_trl.artifacts.gguf.image_check import ImageReference, take_image_reference
from chunk_trl.artifacts.saved import SavedModel
from chunk_trl.errors import InputError
from chunk_trl.model_folder import files
from chunk_trl.models.precision import fp32_products
from chunk_trl.models.responses import parse_response

CALL_TOKENS = 256  # room for a call, and for some reasoning before it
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
    chat_features: list[str]
    """Which of "tools", "reasoning", "system" and "images" training had."""
    new_tokens: list[int]
    call: dict[str, Any] | None
    """The call of the sample tool that the model makes, if training had tools."""
    image: ImageReference | None = None
    """Its answer to the check's image, if it was trained on images."""

    @property
    def letter(self) -> int:
        """A token that is a whole character."""
        return self.tokenizer("a", add_special_tokens=False)["input_ids"][-1]

    @property
    def printed(self) -> list[int]:
        """The added tokens that an answer may hold: not those that end it, nor the template's own markers."""
        tokenizer = self.tokenizer
        roles = (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id)
        template, new = str(tokenizer.chat_template), set(self.new_tokens)
        return [
            id_
            for id_, token in tokenizer.added_tokens_decoder.items()
            if id_ not in (*self.stops, *roles) and (id_ in new or token.content not in template)
        ]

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
    trained, stops = fingerprint["tokenizer"] if fingerprint else {}, whole.stops(tokenizer)
    features = trained.get("chat_features", [])
    call = _sample_call(model, tokenizer, stops) if "tools" in features else None
    new = trained.get("new_tokens", [])
    image = take_image_reference(model, tokenizer, whole.vision()) if "images" in features else None
    taught = whole.taught_stops(tokenizer)
    return Reference(tokenizer, taught, stops, probes, log_probs, of_base, features, new, call, image)


def _sample_call(model: Any, tokenizer: Any, stops: list[int]) -> dict[str, Any] | None:
    prompt = agent_text(tokenizer, TOOL_USE[:1], TOOLS)
    inputs = tokenizer(prompt, add_special_tokens=False, return_token_type_ids=False, return_tensors="pt")
    width = inputs["input_ids"].shape[1]
    if (limit := min(CALL_TOKENS, (positions(model) or sys.maxsize) - width)) < 1:
        return None
    model.generation_config = GenerationConfig(max_new_tokens=limit, eos_token_id=stops, pad_token_id=stops[0])
    with fp32_products(model):
        tokens = model.generate(**inputs.to(model.device), use_cache=True)[0, width:].tolist()
    answer = tokenizer.decode([token for token in tokens if token not in stops])
    calls = parse_response(tokenizer, prompt, answer, TOOLS).calls
    # llama-server holds a model to the tools that it was given, so any other call would not come back.
    is_sound = tokens[-1] in stops and len(calls) == 1 and calls[0]["name"] == TOOLS[0]["function"]["name"]
    return calls[0] if is_sound else None
