"""Measures whether an adapter that trained on a quantized base is as good on the float one, for the merge to go by."""

import copy
from collections.abc import Mapping, Sized
from contextlib import suppress
from typing import Any

from datasets import Dataset, IterableDataset
from torch.utils.data import Subset

from chunk_trl.artifacts.fingerprint.unquantized import float_weights, quantized_layers, unquantized
from chunk_trl.errors import InputError
from chunk_trl.models.adapted import active_config, unwrapped
from chunk_trl.trainers.callbacks.engine_steps import samples_answers
from chunk_trl.trainers.distributed.parallel import splits_weights

_ROWS = 32  # each batch reads all the float weights from disk


def losses_on_both_bases(trainer: Any, revision: str | None) -> dict[str, float] | None:
    """On the first held-out rows or, without any, on training rows, which favour the base that they were learnt on.

    Every process must call it. None if the base is not quantized, or the losses cannot be had.
    """
    model, held_out = trainer.model, trainer.eval_dataset
    if active_config(model) is None or splits_weights(trainer) or samples_answers(trainer.args):
        return None
    held_out = next(iter(held_out.values())) if isinstance(held_out, Mapping) else held_out
    rows = _first_rows(trainer.train_dataset if held_out is None else held_out)
    if rows is None or not quantized_layers(model) or not (floats := float_weights(unwrapped(model), revision, {})):
        return None
    with suppress(
        InputError, KeyError
    ):  # DPO has no reference for pairs that it did not meet; a model may give no loss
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


def _loss(trainer: Any, rows: Any) -> float:
    """Not by `evaluate`, which would log it as the run's held-out loss."""
    gathered = copy.deepcopy(getattr(trainer, "_metrics", None))  # TRL adds each batch's figures to its next log
    try:
        metrics = trainer.evaluation_loop(trainer.get_eval_dataloader(rows), "Evaluation", True).metrics
    finally:
        if gathered is not None:
            trainer._metrics = gathered
    trainer.callback_handler.on_predict(trainer.args, trainer.state, trainer.control, metrics)  # ends the progress bar
    return metrics["eval_loss"]
