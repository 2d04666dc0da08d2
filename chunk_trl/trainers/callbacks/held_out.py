"""How often a recipe measures the held-out loss, when the user has not said."""

import math
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

_MOST_CHECKS = 10
_MOST_CHECKS_BY_EPOCH = 5
# Scoring a row costs about 0.4 of training on it, so this keeps the checks near 15% of the run's time.
_ROWS_SCORED_PER_ROW_TRAINED = 0.4


def held_out_interval(steps: int, rows_per_step: int, epochs: int, held_out_rows: int) -> int:
    """Steps between checks: as often as is cheap, and more where several epochs make overfitting likely."""
    affordable = int(_ROWS_SCORED_PER_ROW_TRAINED * steps * rows_per_step / held_out_rows)
    checks = max(1, min(affordable, _MOST_CHECKS), min(epochs, _MOST_CHECKS_BY_EPOCH))
    return math.ceil(steps / checks)


class HeldOutChecks(TrainerCallback):
    """Asks for the checks between the first and the last, which the run makes itself."""

    def __init__(self, held_out_rows: int) -> None:
        self._rows = held_out_rows

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        rows_per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        # A stream has no length, and Trainer then counts its epochs as endless.
        epochs = state.num_train_epochs if state.num_train_epochs <= state.max_steps else 1
        interval = held_out_interval(state.max_steps, rows_per_step, epochs, self._rows)
        if state.global_step % interval == 0 and state.max_steps - state.global_step > interval // 4:
            control.should_evaluate = True
