"""The reference of DPO as a table of scores, and the pass over the pairs that fills it."""

import hashlib
import json
import math
import os
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice, repeat
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from accelerate.utils import broadcast_object_list, gather_object
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import TrainingArguments

from chunk_trl.data.image_batches import SHOWN, Shown
from chunk_trl.data.readers.pictures import Picture
from chunk_trl.errors import RunError
from chunk_trl.models.adapters.internals import prevent_repacking
from chunk_trl.models.precision import fp32_products
from chunk_trl.models.vision import Vision

FORMAT_VERSION = 1
CACHE_FOLDER = ".reference"
_BATCHES_PER_ROUND = 64  # sorted by length, to save padding
_SECONDS_BETWEEN_SAVES = 60


class Pair(NamedTuple):
    """Each side has two rows: its tokens as the model gets them, and 1 where a token is scored."""

    chosen: np.ndarray
    rejected: np.ndarray
    pictures: tuple[Picture, ...] = ()

    @property
    def key(self) -> int:
        digest = hashlib.blake2b(self.chosen.shape[1].to_bytes(8), digest_size=8)
        digest.update(self.chosen.tobytes() + self.rejected.tobytes())
        digest.update("".join(picture.digest for picture in self.pictures).encode())
        return int.from_bytes(digest.digest())


def pairs_in(batch: dict[str, Any]) -> list[Pair]:
    """The pairs of a batch from TRL's collator, without their padding."""
    rows = torch.stack([batch["input_ids"], batch["completion_mask"]], 1).cpu().numpy().astype("<i4")
    sides = [row[:, kept] for row, kept in zip(rows, batch["attention_mask"].bool().cpu().numpy(), strict=True)]
    pictures = map(tuple, batch[SHOWN].pictures) if SHOWN in batch else repeat(())
    return list(map(Pair, sides[: len(sides) // 2], sides[len(sides) // 2 :], pictures))


def score(
    model: Any, pairs: list[Pair], pad_id: int, multiple: int, device: torch.device, vision: Vision | None = None
) -> list[list[float]]:
    """For the table: each answer's summed log-probabilities up to the shorter one's length, and beyond it."""
    sides = [pair.chosen for pair in pairs] + [pair.rejected for pair in pairs]
    width = -(-max(side.shape[1] for side in sides) // multiple) * multiple
    padded = np.zeros((3, len(sides), width), np.int64)
    padded[0] = pad_id
    for row, side in enumerate(sides):
        padded[:2, row, : side.shape[1]], padded[2, row, : side.shape[1]] = side, 1
    ids, scored, attended = torch.from_numpy(padded).to(device)
    labels = ids.masked_fill(scored == 0, -100)
    images = Shown(vision, [pair.pictures for pair in pairs] * 2).inputs(ids) if vision else {}
    outputs = model(
        input_ids=ids, attention_mask=attended, labels=labels, use_cache=False, fused_lm_head=True, **images
    )
    log_probs = outputs.log_probs[:, 1 - width :].cpu().double()  # a prompt-learning adapter puts its tokens first
    counts = scored[:, 1:].cumsum(1).cpu()
    beyond = counts > torch.minimum(*counts[:, -1:].chunk(2)).repeat(2, 1)
    sums = torch.stack([(log_probs * ~beyond).sum(1), (log_probs * beyond).sum(1)], 1)
    return torch.cat(sums.chunk(2), 1).tolist()


@dataclass
class Reference:
    """`weights` is the digest of the model that gave the scores. A pair is found by its tokens and images."""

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


def digest_everywhere(model: nn.Module) -> str:
    """The same in every process, and for any number of processes that each hold the whole model."""
    return "".join(dict.fromkeys(gather_object([digest_weights(model)])))


@contextmanager
def scoring(model: nn.Module) -> Iterator[None]:
    """No gradient and no dropout, and afterwards every mode as it was."""
    modes = {module: module.training for module in model.modules()}
    prevent_repacking(model)
    model.eval()
    try:
        with torch.no_grad(), fp32_products(model):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class ReferencePass:
    """Every process makes the same calls and ends with the same table. Only those that save touch the cache."""

    def __init__(
        self, model: Any, args: TrainingArguments, accelerator: Any, pad_id: int, vision: Vision | None = None
    ) -> None:
        self.args, self.accelerator, self.pad_id, self.vision = args, accelerator, pad_id, vision
        self.own_weights = digest_everywhere(model)
        name = cache_name(self.own_weights, model, accelerator.mixed_precision, args.device)
        self.cache = Path(args.output_dir, CACHE_FOLDER, name)
        cached = broadcast_object_list([Reference.read(self.cache) if accelerator.is_main_process else None])[0]
        self.table: Reference = cached or Reference(self.own_weights)

    def adopt(self, saved: Reference) -> None:
        """Go on with a checkpoint's table. Ours may add to it only if the same weights gave both."""
        if saved.weights == self.table.weights:
            saved.scores = self.table.scores | saved.scores
        self.table = saved

    def cover(
        self,
        batches: Iterable[dict[str, Tensor]],
        starting_model: Callable[[], AbstractContextManager[Any]],
        *,
        name: str,
        total: int | None,
        batch_size: int,
        sharded: bool = False,
    ) -> None:
        """Score the pairs that the table lacks. With `sharded`, each process has its own `batches`, equally many."""
        batches, model, seen, saved_at = iter(batches), None, 0, time.monotonic()
        with ExitStack() as stack:
            per_round = _BATCHES_PER_ROUND * (1 if sharded else self.accelerator.num_processes)
            while pairs := [pair for batch in islice(batches, per_round) for pair in pairs_in(batch)]:
                pairs = gather_object(pairs) if sharded else pairs
                missing = {key: pair for pair in pairs if (key := pair.key) not in self.table.scores}
                seen += len(pairs)
                if not missing:
                    continue
                if model is None:
                    model = stack.enter_context(starting_model())
                    quiet = self.args.disable_tqdm or not self.accelerator.is_main_process
                    bar = stack.enter_context(tqdm(desc=f"Reference, {name}", total=total, unit="pair", disable=quiet))
                bar.update(seen - len(missing) - bar.n)
                self._score(model, list(missing.values()), batch_size, bar)
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    saved_at = time.monotonic()
                    self._save()
            if model is not None:
                bar.update(seen - bar.n)
                self._save()

    def _score(self, model: Any, pairs: list[Pair], batch_size: int, bar: Any) -> None:
        pairs.sort(key=lambda pair: -pair.chosen.size - pair.rejected.size)
        multiple = self.args.pad_to_multiple_of or 1
        found: list[Any] = []
        processes, rank = self.accelerator.num_processes, self.accelerator.process_index
        for start in range(0, len(pairs), batch_size * processes):
            turn = pairs[start : start + batch_size * processes]
            mine = turn[rank::processes]
            # A process with no pair left runs one too: a sharded model's forward pass needs them all.
            with self.accelerator.autocast():
                scores = score(model, mine or turn[-1:], self.pad_id, multiple, self.args.device, self.vision)
            found += zip((pair.key for pair in mine), scores, strict=False)
            bar.update(len(turn))
        found = gather_object(found)
        if not all(math.isfinite(value) for _, values in found for value in values):
            raise RunError(
                "the starting model gives NaN or infinite log-probabilities, so it cannot be DPO's reference. Most "
                "likely it overflows in fp16 (use bfloat16 or float32), or its weights are damaged (`chunk-trl check`)."
            )
        self.table.scores.update(found)

    def _save(self) -> None:
        if self.args.should_save:
            self.table.save(self.cache)
