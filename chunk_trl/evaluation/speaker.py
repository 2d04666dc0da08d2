"""How each of two models is addressed: with which tokens and template, and what ends its answer."""

from dataclasses import dataclass, replace
from typing import Any

from chunk_trl.artifacts.saved import SavedModel
from chunk_trl.evaluation.run_record import require_same_answers, require_same_files


@dataclass(frozen=True)
class Speaker:
    saved: SavedModel
    tokenizer: Any
    stops: list[int]
    positions: int
    base_of: SavedModel | None = None  # the tuned model whose run recorded this one as its base

    def load(self) -> Any:
        model = self.saved.load()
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
