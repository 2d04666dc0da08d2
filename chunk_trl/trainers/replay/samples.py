"""Samples of the starting model with its scores for them, and their file."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from chunk_trl.errors import InputError

FORMAT_VERSION = 1
_TENSORS = ("input_ids", "scored", "lengths", "tokens", "log_probs")


@dataclass(frozen=True)
class Samples:
    """The samples lie end to end. `tokens` and `log_probs` have a row for each place that is `scored`."""

    input_ids: Tensor
    scored: Tensor  # whether the base's prediction of this token is kept
    lengths: Tensor
    tokens: Tensor
    log_probs: Tensor

    def __len__(self) -> int:
        return len(self.lengths)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(torch.cat([getattr(part, name) for part in parts]) for name in _TENSORS))

    def rows(self) -> list[tuple[Tensor, Tensor]]:
        """Each sample's tokens, and for each token its row of scores, or -1."""
        places, lengths = self.scored.cumsum(0) * self.scored - 1, self.lengths.tolist()
        return list(zip(self.input_ids.long().split(lengths), places.split(lengths), strict=True))

    def save(self, path: Path, others: Mapping[str, Tensor] | None = None, **notes: Any) -> None:
        """It appears whole, or not at all."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft, notes = path.with_suffix(".part"), {"format_version": FORMAT_VERSION, **notes}
        save_file(
            {**(others or {}), **{name: getattr(self, name) for name in _TENSORS}}, draft, {"notes": json.dumps(notes)}
        )
        draft.replace(path)

    @classmethod
    def read(cls, path: Path) -> tuple[Self, dict[str, Tensor], dict[str, Any]]:
        """With the other tensors and the notes that were saved beside them."""
        with suppress(OSError, SafetensorError, KeyError, ValueError), safe_open(path, "pt") as file:
            notes = json.loads((file.metadata() or {})["notes"])
            if notes.pop("format_version") == FORMAT_VERSION:
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
                return cls(*map(tensors.pop, _TENSORS)), tensors, notes
        raise InputError(f"{path} is damaged or from a newer release. Resume from another checkpoint.")
