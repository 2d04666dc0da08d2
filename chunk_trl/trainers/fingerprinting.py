"""The one driver of a run's fingerprint, for the chunk trainers, the recipes and `MergeAndPushCallback`."""

import copy
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset
from torch.utils.data import Subset
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainingArguments

from chunk_trl.artifacts.fingerprint.record import Baseline, record_fingerprint, take_baseline
from chunk_trl.artifacts.fingerprint.unquantized import float_weights, quantized_layers, unquantized
from chunk_trl.errors import InputError
from chunk_trl.model_folder.files import FINGERPRINT
from chunk_trl.models.adapted import active_config, unwrapped
from chunk_trl.models.precision import fp32_products
from chunk_trl.planner.objective import objective_of
from chunk_trl.trainers.callbacks.engine_steps import samples_answers
from chunk_trl.trainers.distributed.parallel import splits_weights

_ROWS = 32  # each batch reads all the float weights from disk


@dataclass
class Fingerprinter:
    """Probes the base before training, and the model once it is saved. Every process must make the same calls.

    Args:
        required: a model that cannot be probed is an error. If not, it trains and is saved with a warning, since any
            model may sit in a trainer.
        revision: the base's, for a model that does not say at which it was loaded.
        datasets: the names of the training data. Those of the Hub go on the card.
        stop_token_ids: the tokens that end an answer in training. Unset, they are read off the rows.
    """

    required: bool = False
    revision: str | None = None
    datasets: Sequence[str | None] = ()
    stop_token_ids: Sequence[int] | None = None
    baseline: Baseline | None = None
    _base_losses: dict[str, float] | None = None

    def probe_base(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        args: TrainingArguments,
        untrained: bool = True,
    ) -> None:
        """Before a checkpoint's weights are loaded. Sharded weights can be probed only once their engine is up."""
        if self.baseline is None and (self.required or (args.should_save and _takes_text(model, tokenizer))):
            with self._probing(model, "The base could not be probed, so `chunk-trl check` will not compare with it"):
                self.baseline = take_baseline(
                    model, tokenizer, revision=self._revision(model, args), untrained=untrained
                )

    def after_training(self, trainer: Trainer) -> None:
        self._base_losses = losses_on_both_bases(trainer, self._revision(trainer.model, trainer.args))

    def record(self, trainer: Trainer, folder: Path) -> None:
        """Once the weights are in `folder`."""
        model, tokenizer, args = trainer.model, trainer.processing_class, trainer.args
        if not (args.should_save or splits_weights(trainer)) or not (self.required or _takes_text(model, tokenizer)):
            return
        with self._probing(model, f"The model is saved without a {FINGERPRINT}, so `chunk-trl check` can prove less"):
            stops = self.stop_token_ids
            record_fingerprint(
                model,
                tokenizer,
                folder,
                self.baseline,
                args=args,
                objective=objective_of(args).title,
                stop_token_ids=taught_stop(trainer.train_dataset, tokenizer) if stops is None else stops,
                datasets=self.datasets,
                revision=self._revision(model, args),
                base_losses=self._base_losses,
                vision=getattr(trainer, "vision", None),
                write=args.should_save,
            )

    def _revision(self, model: PreTrainedModel, args: TrainingArguments) -> str | None:
        asked = (getattr(args, "model_init_kwargs", None) or {}).get("revision")
        return asked or getattr(unwrapped(model), "loaded_revision", self.revision)

    @contextmanager
    def _probing(self, model: PreTrainedModel, if_it_fails: str) -> Iterator[None]:
        try:
            with fp32_products(model):
                yield
        except Exception as error:
            if self.required:
                raise
            warnings.warn(f"{if_it_fails} ({type(error).__name__}: {error}).", stacklevel=1)


def _takes_text(model: PreTrainedModel, processor: Any) -> bool:
    tokenizer = getattr(processor, "tokenizer", processor)
    return hasattr(tokenizer, "get_vocab") and isinstance(unwrapped(model), PreTrainedModel)


def losses_on_both_bases(trainer: Trainer, revision: str | None) -> dict[str, float] | None:
    """An adapter's loss on its quantized base and on the float one, for the merge to go by.

    On the first held-out rows or, without any, on training rows, which favour the base that they were learnt on.
    None if the base is not quantized, or the losses cannot be had.
    """
    model, held_out = trainer.model, trainer.eval_dataset
    if active_config(model) is None or splits_weights(trainer) or samples_answers(trainer.args):
        return None
    held_out = next(iter(held_out.values())) if isinstance(held_out, Mapping) else held_out
    rows = _first_rows(trainer.train_dataset if held_out is None else held_out)
    if rows is None or not quantized_layers(model) or not (floats := float_weights(unwrapped(model), revision, {})):
        return None
    # DPO has no reference for pairs that it did not meet, and a model may give no loss.
    with suppress(InputError, KeyError):
        quantized = _loss(trainer, rows)
        with unquantized(floats):
            return {"quantized": quantized, "float": _loss(trainer, rows)}
    return None


def _first_rows(rows: Any) -> Any:
    if isinstance(rows, IterableDataset):
        return rows.take(_ROWS)
    if not isinstance(rows, Sized):
        return None
    first = range(min(_ROWS, len(rows)))
    return rows.select(first) if isinstance(rows, Dataset) else Subset(rows, first)  # type: ignore[arg-type]


def _loss(trainer: Trainer, rows: Any) -> float:
    """Not by `evaluate`, which would log it as the run's held-out loss."""
    gathered = copy.deepcopy(getattr(trainer, "_metrics", None))  # TRL adds each batch's figures to its next log
    try:
        metrics = trainer.evaluation_loop(trainer.get_eval_dataloader(rows), "Evaluation", True).metrics
    finally:
        if gathered is not None:
            trainer._metrics = gathered
    trainer.callback_handler.on_predict(trainer.args, trainer.state, trainer.control, metrics)  # ends the progress bar
    return metrics["eval_loss"]


def taught_stop(dataset: Any, processor: Any) -> list[int]:
    """The special token that most training rows end in, if they can be read without using them up."""
    if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
        return []
    tokenizer = getattr(processor, "tokenizer", processor)
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    special -= {tokenizer.pad_token_id, tokenizer.bos_token_id} - {tokenizer.eos_token_id}
    endings: Counter[int] = Counter()
    for index in range(min(len(dataset), 32)):
        tail = [int(token) for token in dataset[index].get("input_ids", [])[-3:]]
        endings.update([token for token in tail if token in special][:1])
    return [token for token, _ in endings.most_common(1)]
