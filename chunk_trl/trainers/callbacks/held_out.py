"""How often a recipe scores the held-out data, when the user has not said."""

import math
from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from chunk_trl.errors import InputError
from chunk_trl.planner.objective import objective_of

_MOST_CHECKS = 10
_MOST_CHECKS_BY_EPOCH = 5
_LEAST_CHECKS_FOR_BEST = 5
_CHECKS_PER_PATIENCE = 3  # so that a run can stop well before its end
# Scoring a row costs about 0.4 of training on it, so this keeps the checks near 15% of the run's time.
_ROWS_SCORED_PER_ROW_TRAINED = 0.4


def held_out_interval(steps: int, rows_per_step: int, epochs: int, held_out_rows: int, least: int = 1) -> int:
    """Steps between checks: as often as is cheap, and more where several epochs make overfitting likely."""
    affordable = int(_ROWS_SCORED_PER_ROW_TRAINED * steps * rows_per_step / held_out_rows)
    checks = max(least, min(affordable, _MOST_CHECKS), min(epochs, _MOST_CHECKS_BY_EPOCH))
    return math.ceil(steps / checks)


class HeldOutChecks(TrainerCallback):
    """Asks for the checks after the first. A recipe makes the last itself, unless that may find the best model."""

    def __init__(self, held_out: object) -> None:
        parts = held_out.values() if isinstance(held_out, Mapping) else [held_out]
        self._rows = sum(len(part) if isinstance(part, Sized) else 1 for part in parts)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        rows_per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        # A stream has no length, and Trainer then counts its epochs as endless.
        epochs = state.num_train_epochs if state.num_train_epochs <= state.max_steps else 1
        least = 1
        if args.load_best_model_at_end:
            patience = getattr(args, "early_stopping_patience", None) or 0
            least = max(_LEAST_CHECKS_FOR_BEST, _CHECKS_PER_PATIENCE * patience)
        interval = held_out_interval(state.max_steps, rows_per_step, epochs, self._rows, least)
        steps_left = state.max_steps - state.global_step
        due = state.global_step % interval == 0 and steps_left > interval // 4
        if due or (args.load_best_model_at_end and not steps_left):
            control.should_evaluate = True


@contextmanager
def any_schedule_for_best(args: Any) -> Iterator[None]:
    """Run the stock arguments' checks inside this. They want a save at every check, which `BestModel` does not need."""
    patience = args.early_stopping_patience
    if patience is not None and not (isinstance(patience, int) and patience > 0):
        raise InputError(f"early_stopping_patience is {patience!r}; use a whole number from 1 up, or leave it unset.")
    if not (patience or getattr(args, "load_best_model_at_end", False)):
        yield
        return
    criterion = objective_of(args).criterion
    args.load_best_model_at_end, args.metric_for_best_model = False, args.metric_for_best_model or criterion.name
    if args.greater_is_better is None and args.metric_for_best_model in (criterion.name, criterion.held_out):
        args.greater_is_better = criterion.higher_is_better
    yield
    args.load_best_model_at_end = True
