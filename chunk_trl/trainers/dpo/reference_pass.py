"""Fills DPO's reference table from the starting weights, with the work spread over the processes."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, gather_object
from torch import Tensor, nn
from tqdm.auto import tqdm

from chunk_trl.errors import RunError
from chunk_trl.models.adapters.bitsandbytes_internals import prevent_repacking
from chunk_trl.models.widening import fp32_products
from chunk_trl.trainers.dpo.reference import Pair, Reference, cache_name, digest_weights, pairs_in, score

CACHE_FOLDER = ".reference"
_BATCHES_PER_ROUND = 64  # sorted by length, to save padding
_SECONDS_BETWEEN_SAVES = 60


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

    def __init__(self, model: Any, args: Any, accelerator: Any, pad_id: int) -> None:
        self.args, self.accelerator, self.pad_id = args, accelerator, pad_id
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
                scores = score(model, mine or turn[-1:], self.pad_id, multiple, self.args.device)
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
