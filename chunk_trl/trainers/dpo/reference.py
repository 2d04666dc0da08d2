"""DPO's reference as a table: what the starting weights gave each pair, in memory and on disk."""

import hashlib
import json
import os
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

FORMAT_VERSION = 1


class Pair(NamedTuple):
    """Each side has two rows: its tokens as the model gets them, and 1 where a token is scored."""

    chosen: np.ndarray
    rejected: np.ndarray

    @property
    def key(self) -> int:
        digest = hashlib.blake2b(self.chosen.shape[1].to_bytes(8), digest_size=8)
        digest.update(self.chosen.tobytes() + self.rejected.tobytes())
        return int.from_bytes(digest.digest())


def pairs_in(batch: dict[str, Tensor]) -> list[Pair]:
    """The pairs of a batch from TRL's collator, without their padding."""
    rows = torch.stack([batch["input_ids"], batch["completion_mask"]], 1).cpu().numpy().astype("<i4")
    sides = [row[:, kept] for row, kept in zip(rows, batch["attention_mask"].bool().cpu().numpy(), strict=True)]
    return list(map(Pair, sides[: len(sides) // 2], sides[len(sides) // 2 :]))


def score(model: Any, pairs: list[Pair], pad_id: int, multiple: int, device: torch.device) -> list[list[float]]:
    """For the table: each answer's summed log-probabilities up to the shorter one's length, and beyond it."""
    sides = [side for half in zip(*pairs, strict=True) for side in half]
    width = -(-max(side.shape[1] for side in sides) // multiple) * multiple
    padded = np.zeros((3, len(sides), width), np.int64)
    padded[0] = pad_id
    for row, side in enumerate(sides):
        padded[:2, row, : side.shape[1]], padded[2, row, : side.shape[1]] = side, 1
    ids, scored, attended = torch.from_numpy(padded).to(device)
    labels = ids.masked_fill(scored == 0, -100)
    outputs = model(input_ids=ids, attention_mask=attended, labels=labels, use_cache=False, fused_lm_head=True)
    log_probs = outputs.log_probs[:, 1 - width :].cpu().double()  # a prompt-learning adapter puts its tokens first
    counts = scored[:, 1:].cumsum(1).cpu()
    beyond = counts > torch.minimum(*counts[:, -1:].chunk(2)).repeat(2, 1)
    sums = torch.stack([(log_probs * ~beyond).sum(1), (log_probs * beyond).sum(1)], 1)
    return torch.cat(sums.chunk(2), 1).tolist()


@dataclass
class Reference:
    """`weights` is the digest of the model that gave the scores. A pair is found by its tokens."""

    weights: str
    scores: dict[int, list[float]] = field(default_factory=dict)

    def log_probs(self, pairs: list[Pair], ld_alpha: float | None) -> Tensor:
        """[pairs, 2]: chosen and rejected. Raises `KeyError` for a pair that was never scored."""
        parts = torch.tensor([self.scores[pair.key] for pair in pairs], dtype=torch.float64).view(-1, 2, 2)
        return (parts[..., 0] + (1 if ld_alpha is None else ld_alpha) * parts[..., 1]).float()

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{os.getpid()}.part")
        keys, scores = np.fromiter(self.scores, np.uint64), np.array(list(self.scores.values()))
        try:
            with draft.open("wb") as file:
                np.savez(file, format_version=FORMAT_VERSION, weights=self.weights, keys=keys, scores=scores)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None for a file that is missing, damaged or of another version."""
        try:
            with path.open("rb") as file, np.load(file) as saved:
                if saved["format_version"] != FORMAT_VERSION:
                    return None
                scores = dict(zip(saved["keys"].tolist(), saved["scores"].tolist(), strict=True))
                return cls(str(saved["weights"]), scores)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None


def digest_weights(model: nn.Module) -> str:
    """Of every weight, or of this process's shards under ZeRO-3 and FSDP."""
    digest = hashlib.sha256()
    for tensor in model.state_dict(keep_vars=True).values():
        tensor = getattr(tensor, "ds_tensor", tensor)
        if isinstance(tensor, Tensor):
            local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            digest.update(local.data.reshape(-1).view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


def cache_name(weights: str, model: Any, precision: str, device: torch.device) -> str:
    """A file name that changes with anything but the tokens that could change a score."""
    config = {name: value for name, value in model.config.to_dict().items() if name != "_name_or_path"}
    adapters = {name: adapter.to_dict() for name, adapter in getattr(model, "peft_config", {}).items()}
    facts = [weights, config, adapters, model.config._attn_implementation, precision, device.type]
    text = json.dumps(facts, default=lambda value: sorted(value) if isinstance(value, set) else str(value))
    return hashlib.sha256(text.encode()).hexdigest()[:32] + ".npz"
