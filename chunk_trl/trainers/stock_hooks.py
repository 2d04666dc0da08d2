"""The private methods of transformers' `Trainer` that the mixin extends, all in this one place."""

from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from chunk_trl.chunking.slots import MODULE_NAME
from chunk_trl.models.split_weights import is_partitioned, whole


def freeze_unsaved(model: Any) -> None:
    """Loading thaws Marian's fixed table of positions, which saving leaves out: what it learned would be lost."""
    if unsaved := getattr(model, "_keys_to_ignore_on_save", None):
        for name, weight in model.named_parameters():
            weight.requires_grad_(weight.requires_grad and name not in unsaved)


class StockHooks:
    """Turns private methods into four plain events, which a subclass handles."""

    model: Any

    def _before_optimizer(self, steps: int, checkpoint: Path | None) -> None:
        """The run's length is known and a checkpoint's weights are loaded, but nothing is built or wrapped yet."""

    def _after_optimizer(self) -> None:
        """The optimizer exists, with a checkpoint's state, and the model is wrapped."""

    def _while_saving(self, checkpoint: Path) -> None:
        """A checkpoint is being written, and `trainer_state.json`, which marks it as whole, is still to come."""

    def _after_last_step(self) -> None:
        """Comes before the best model is loaded, and before callbacks hear that training has ended."""

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if prefix := getattr(getattr(self.model, "base_model", None), "prefix", None):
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
        super()._save(output_dir, state_dict)  # type: ignore[misc]

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        self._before_optimizer(max_steps, None if resume_from_checkpoint is None else Path(resume_from_checkpoint))
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)  # type: ignore[misc]
        self._after_optimizer()
        return prepared

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        # transformers saves some families (Mixtral's experts, for one) under the names they were published with, but
        # resumes by their names in memory, and so would go on from untrained weights.
        renames = isinstance(self.model, PreTrainedModel) and "save_pretrained" not in vars(self.model)
        if renames:
            self.model.save_pretrained = partial(self.model.save_pretrained, save_original_format=False)
        try:
            super()._save_checkpoint(*args, **kwargs)  # type: ignore[misc]
        finally:
            if renames:
                del self.model.save_pretrained

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)  # type: ignore[misc]
        self._while_saving(Path(output_dir))

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._after_last_step()
        return super()._finalize_training(*args, **kwargs)  # type: ignore[misc]
