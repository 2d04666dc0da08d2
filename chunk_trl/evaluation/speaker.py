"""How each of two models is addressed: with which tokens and template, and what ends its answer."""

from dataclasses import dataclass
from typing import Any

from chunk_trl.hub.saved import SavedModel


@dataclass(frozen=True)
class Speaker:
    saved: SavedModel
    tokenizer: Any
    stops: list[int]
    positions: int


def tuned_speaker(saved: SavedModel) -> Speaker:
    positions, tokenizer = saved.positions(), saved.tokenizer()
    return Speaker(saved, tokenizer, saved.stops(tokenizer), positions)


def base_speaker(saved: SavedModel, tuned: Speaker) -> Speaker:
    """A base with the tuned model's vocabulary gets that model's template too, so that only the weights differ."""
    own = tuned_speaker(saved)
    if own.tokenizer.get_vocab() != tuned.tokenizer.get_vocab():
        return own
    return Speaker(saved, tuned.tokenizer, list(dict.fromkeys([*tuned.stops, *own.stops])), own.positions)
