"""`Fingerprinting`: a model that is saved from Python gets a fingerprint, so the check can hold it to what trained."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from chunk_trl.artifacts.fingerprint.record import Baseline, record_fingerprint, take_baseline
from chunk_trl.artifacts.fingerprint.taught_stop import taught_stop
from chunk_trl.model_folder.files import FINGERPRINT, forget_earlier_model
from chunk_trl.models.adapted import unwrapped
from chunk_trl.models.carry_over import cache_restored
from chunk_trl.models.widening import fp32_products
from chunk_trl.trainers.distributed.parallel import splits_weights
from chunk_trl.trainers.float_base import losses_on_both_bases

_Trainer: Any = object  # stands for the trainer that follows


class Fingerprinting(_Trainer):
    """It must come before every class that writes to the saved folder."""

    _leaves_fingerprint = True  # a recipe knows more than the trainer does, and takes the fingerprint itself
    _probed_base: Baseline | None = None
    _base_losses: dict[str, float] | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # No checkpoint is loaded yet, so this is the base. Sharded weights cannot be probed before the engine is up.
        untouched = self._probed_base is None and self.state.global_step == 0
        if untouched and self._can_probe() and not splits_weights(self):
            with self._probing("The base could not be probed, so `chunk-trl check` will not compare with it"):
                self._probed_base = take_baseline(self.model, self.processing_class, revision=self._base_revision())
        output = super().train(*args, **kwargs)
        self._base_losses = losses_on_both_bases(self, self._base_revision())
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with cache_restored(self.model):
            super().save_model(output_dir, _internal_call)
        folder = Path(output_dir or self.args.output_dir)
        if self.args.should_save:
            forget_earlier_model(folder)
        if not _internal_call and self._can_probe():
            with self._probing(f"The model is saved without a {FINGERPRINT}, so `chunk-trl check` can prove less"):
                record_fingerprint(
                    self.model,
                    self.processing_class,
                    folder,
                    self._probed_base,
                    args=self.args,
                    stop_token_ids=taught_stop(self.train_dataset, self.processing_class),
                    revision=self._base_revision(),
                    base_losses=self._base_losses,
                    write=self.args.should_save,
                )

    def _base_revision(self) -> str | None:
        asked = (getattr(self.args, "model_init_kwargs", None) or {}).get("revision")
        return asked or getattr(unwrapped(self.model), "loaded_revision", None)

    def _can_probe(self) -> bool:
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        known = hasattr(tokenizer, "get_vocab") and isinstance(unwrapped(self.model), PreTrainedModel)
        return self._leaves_fingerprint and known and (self.args.should_save or splits_weights(self))

    @contextmanager
    def _probing(self, if_it_fails: str) -> Iterator[None]:
        try:
            with fp32_products(self.model):
                yield
        except Exception as error:  # Any model may sit in a trainer, and one that takes no plain text must still train.
            warnings.warn(f"{if_it_fails} ({type(error).__name__}: {error}).", stacklevel=1)
