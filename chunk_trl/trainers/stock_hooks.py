"""The private methods of transformers' `Trainer` that we extend, all in this one place.

tests/trainers/test_stock_hooks.py holds each to its signature, and keeps such names out of the other files.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from chunk_trl.chunking.slots import MODULE_NAME
from chunk_trl.models.adapted import tuner_prefix
from chunk_trl.models.split_weights import is_partitioned, whole

_Trainer: Any = object  # stands for the trainer that follows this class


def freeze_unsaved(model: Any) -> None:
    """Loading thaws Marian's fixed table of positions, which saving leaves out: what it learned would be lost."""
    if unsaved := getattr(model, "_keys_to_ignore_on_save", None):
        for name, weight in model.named_parameters():
            weight.requires_grad_(weight.requires_grad and name not in unsaved)


class StockHooks(_Trainer):
    """Turns private methods into plain events, which a subclass handles. They are listed in the order of a run."""

    model: Any
    control: Any
    _staging: Path | None = None

    def _before_placing(self, model: Any) -> None:
        """The model is loaded, has its adapter, and is about to go to the device."""

    def _load_weights(self, checkpoint: Path) -> bool:
        """A chance to load a checkpoint into a model that is not wrapped. False leaves that to the stock trainer."""
        return False

    def _after_stock_loading(self, checkpoint: Path) -> None:
        """The stock trainer has loaded a checkpoint's weights, to resume from or as the best ones."""

    def _before_optimizer(self, steps: int, checkpoint: Path | None) -> None:
        """The run's length is known and a checkpoint's weights are loaded, but nothing is built or wrapped yet."""

    def _loading_optimizer(self, checkpoint: Path) -> AbstractContextManager[None]:
        """Encloses the loading of the optimizer's and the scheduler's state."""
        return nullcontext()

    def _after_optimizer(self) -> None:
        """The optimizer exists, with a checkpoint's state, and the model is wrapped."""

    def _after_resuming(self, checkpoint: Path) -> None:
        """All of a checkpoint's state is loaded."""

    def _between_steps(self, checkpoint: Path, save: Callable[[], None]) -> None:
        """A step is logged, scored and saved as far as that was due. `save` would write it to `checkpoint`."""

    def _make_checkpoint(self, checkpoint: Path, write: Callable[[Path], None]) -> None:
        """A checkpoint is due. `write(folder)` makes one of that name in any folder."""
        write(checkpoint.parent)

    def _while_saving(self, checkpoint: Path) -> None:
        """A checkpoint is being written, and `trainer_state.json`, which marks it as whole, is still to come."""

    def _after_last_step(self) -> None:
        """Comes before the best model is loaded, and before callbacks hear that training has ended."""

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        self._before_placing(model)
        super()._move_model_to_device(model, device)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if model is not None or not self._load_weights(Path(resume_from_checkpoint)):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            self._after_stock_loading(Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        if not self._load_weights(best := Path(self.state.best_model_checkpoint)):
            super()._load_best_model()
            self._after_stock_loading(best)

    def _take_settings_of(self, trial: Any) -> None:
        """Write a search's trial into the arguments, before the stock `train()` would."""
        self._hp_search_setup(trial)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        self._before_optimizer(max_steps, None if resume_from_checkpoint is None else Path(resume_from_checkpoint))
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        self._after_optimizer()
        if resume_from_checkpoint is not None:
            self._after_resuming(Path(resume_from_checkpoint))
        return prepared

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Resumed from its last step, the stock trainer would take one more.
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with self._loading_optimizer(Path(checkpoint)) if checkpoint else nullcontext():
            super()._load_optimizer_and_scheduler(checkpoint)

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        def save() -> None:
            self._save_checkpoint(model, trial)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)

        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        self._between_steps(self._due_checkpoint(trial), save)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        stock, checkpoint = super()._save_checkpoint, self._due_checkpoint(trial)

        def write(folder: Path) -> None:
            self._staging = folder
            try:
                with _under_names_in_memory(self.model):
                    stock(model, trial)
            finally:
                self._staging = None

        self._make_checkpoint(checkpoint, write)
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(checkpoint))

    def _due_checkpoint(self, trial: Any) -> Path:
        return Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging) if self._staging else super()._get_output_dir(trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._staging:
            super()._push_from_checkpoint(checkpoint_folder)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if prefix := tuner_prefix(self.model):
            # ZeRO-3 gathers only an adapter's trainable weights, and CURLoRA's C and R are frozen.
            for name, weight in self.model.named_parameters():
                if prefix in name and is_partitioned(weight) and not weight.requires_grad:
                    with whole(weight) as values:
                        state_dict = state_dict and {**state_dict, name: values.to("cpu", copy=True)}
        # A sharding engine has gathered these. It may have added the slots, and made two tensors of a tied one.
        if state_dict:
            state_dict = {name: value for name, value in state_dict.items() if MODULE_NAME not in name.split(".")}
            first_names: dict[int, str] = {}
            for name, weight in self.model.named_parameters(remove_duplicate=False):
                if name in state_dict:
                    state_dict[name] = state_dict[first_names.setdefault(id(weight), name)]
        super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        self._while_saving(Path(output_dir))

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._after_last_step()
        return super()._finalize_training(*args, **kwargs)


@contextmanager
def _under_names_in_memory(model: Any) -> Iterator[None]:
    """transformers saves some families (Mixtral's experts, for one) under the names they were published with, but
    resumes by their names in memory, and so would go on from untrained weights."""
    renames = isinstance(model, PreTrainedModel) and "save_pretrained" not in vars(model)
    if renames:
        model.save_pretrained = partial(model.save_pretrained, save_original_format=False)
    try:
        yield
    finally:
        if renames:
            del model.save_pretrained
