"""`BestModel`: `load_best_model_at_end` and `early_stopping_patience`, whenever the checks and the saves are due."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from chunk_trl.errors import InputError
from chunk_trl.trainers.callbacks.held_out import HeldOutChecks
from chunk_trl.trainers.checkpoints.crash_safety import CrashSafety
from chunk_trl.trainers.checkpoints.files import discard


class BestModel(CrashSafety):
    """The stock trainer finds the best model only among the checks that fall on a save. Here each new best is saved."""

    stopped_early = False
    _best_seen: float | None = None
    _saved_as_best: Path | None = None  # a checkpoint that no schedule asked for

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.stopped_early, self._best_seen, self._saved_as_best = False, None, None
        if not self.args.load_best_model_at_end:
            return super().train(*args, **kwargs)
        if self.eval_dataset is None:
            raise InputError(
                "load_best_model_at_end and early_stopping_patience go by held-out data, and this run has none. Give "
                "--eval_dataset_name (eval_dataset in Python), or drop them."
            )
        self.pop_callback(HeldOutChecks)
        if self.args.eval_strategy == "no":
            self.add_callback(HeldOutChecks(self.eval_dataset))
        return super().train(*args, **kwargs)

    def _after_resuming(self, checkpoint: Path) -> None:
        super()._after_resuming(checkpoint)
        state = self.state
        if self.args.load_best_model_at_end:
            # The folder may have moved since. A best model that is gone must not outscore those to come.
            beside = checkpoint.with_name(f"checkpoint-{state.best_global_step}")
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = str(checkpoint)
            elif state.best_model_checkpoint is None and beside.is_dir():
                state.best_model_checkpoint = str(beside)
            if state.best_model_checkpoint is None:
                state.best_metric = state.best_global_step = None
        self._best_seen = state.best_metric

    def _between_steps(self, checkpoint: Path, save: Callable[[], None]) -> None:
        if self.args.load_best_model_at_end:
            self._save_if_best(checkpoint, save)
            patience = self.args.early_stopping_patience
            if patience and self._checks_without_gain() >= patience and self.state.global_step < self.state.max_steps:
                self.stopped_early = self.control.should_training_stop = True
        super()._between_steps(checkpoint, save)

    def _save_if_best(self, checkpoint: Path, save: Callable[[], None]) -> None:
        state = self.state
        if state.best_metric == self._best_seen or not math.isfinite(state.best_metric):
            return
        self._best_seen, state.best_global_step = state.best_metric, state.global_step
        beaten, self._saved_as_best = self._saved_as_best, None
        if self._saved_step != state.global_step:
            save()
            self._saved_as_best = checkpoint
        if beaten and self.args.should_save and beaten.is_dir():
            discard(beaten)

    def _checks_without_gain(self) -> int:
        metric = "eval_" + self.args.metric_for_best_model.removeprefix("eval_")
        scored = {entry["step"] for entry in self.state.log_history if metric in entry}
        return sum(step > (self.state.best_global_step or 0) for step in scored)
