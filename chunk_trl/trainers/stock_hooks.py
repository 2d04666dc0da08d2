"""The private methods of transformers' `Trainer` that the mixin extends, all in this one place."""

from pathlib import Path
from typing import Any


class StockHooks:
    """Turns three private methods into four plain events, which a subclass handles."""

    def _before_optimizer(self, steps: int, checkpoint: Path | None) -> None:
        """The run's length is known and a checkpoint's weights are loaded, but nothing is built or wrapped yet."""

    def _after_optimizer(self) -> None:
        """The optimizer exists, with a checkpoint's state, and the model is wrapped."""

    def _while_saving(self, checkpoint: Path) -> None:
        """A checkpoint is being written, and `trainer_state.json`, which marks it as whole, is still to come."""

    def _after_last_step(self) -> None:
        """Comes before the best model is loaded, and before callbacks hear that training has ended."""

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        self._before_optimizer(max_steps, None if resume_from_checkpoint is None else Path(resume_from_checkpoint))
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)  # type: ignore[misc]
        self._after_optimizer()
        return prepared

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)  # type: ignore[misc]
        self._while_saving(Path(output_dir))

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._after_last_step()
        return super()._finalize_training(*args, **kwargs)  # type: ignore[misc]
