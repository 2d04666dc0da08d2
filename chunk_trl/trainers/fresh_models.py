"""`FreshModels`: a trainer with `model_init`, as in `hyperparameter_search`, gets a new model at each `train()`."""

from typing import Any

from transformers import enable_full_determinism, set_seed

from chunk_trl.model_folder.working_copies import leave_files

_Trainer: Any = object  # stands for the trainer that follows
_WORDS_OR_NUMBERS = ("chunk_num", "chunk_update_interval", "chunk_assist_rank", "chunk_depth", "chunk_batch_tokens")


class FreshModels(_Trainer):
    """The stock trainer builds that model too late for the other mixins, which this one must therefore precede."""

    model: Any
    model_wrapped: Any
    model_init: Any
    optimizer: Any
    lr_scheduler: Any
    _own_optimizer: Any

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self.model_init is None:
            return super().train(resume_from_checkpoint, trial, *args, **kwargs)
        (enable_full_determinism if self.args.full_determinism else set_seed)(self.args.seed)
        self.model = self.model_wrapped = None  # so that two models are never held at once
        self.optimizer = self.lr_scheduler = self._own_optimizer = None
        self.model = self.model_wrapped = self.call_model_init(trial)
        self._apply_trial(trial)
        if self.place_model_on_device:
            self.model.to(self.args.device)
        leave_files(self.model)
        self.state.global_step = 0
        self.fingerprinter.baseline = None
        for of_the_last_model in ("_record", "_has_trained"):
            self.__dict__.pop(of_the_last_model, None)
        self._set_up_model()
        self._suit_model_to_engine()
        self._derive_learning_rate()
        model_init, self.model_init = self.model_init, None
        try:
            return super().train(resume_from_checkpoint, trial, *args, **kwargs)
        finally:
            self.model_init = model_init

    def _apply_trial(self, trial: Any) -> None:
        """`Trainer` casts a trial's value to the type of the one before it, so after `auto`, 8 would become text."""
        before = {name: getattr(self.args, name) for name in _WORDS_OR_NUMBERS}
        for name in before:
            setattr(self.args, name, None)
        try:
            self._take_settings_of(trial)
        finally:
            for name, value in before.items():
                if getattr(self.args, name) is None:
                    setattr(self.args, name, value)
