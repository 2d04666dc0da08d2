"""A table of scores in place of the reference model, for TRL's DPO and KTO trainers, which are built alike."""

import warnings
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from copy import copy, deepcopy
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint
from trl.models import prepare_deepspeed

from chunk_trl.chunking.gradients.trl_head import use_sliced_head
from chunk_trl.data.image_batches import SHOWN, without_pixels
from chunk_trl.errors import InputError
from chunk_trl.trainers.dpo.pairs import SharedPrompts, can_share_prompts
from chunk_trl.trainers.dpo.reference import (
    Reference,
    ReferencePass,
    digest_everywhere,
    digest_weights,
    pairs_in,
    scoring,
)
from chunk_trl.trainers.images import take_images

CHECKPOINT_FILE = "reference.npz"
FEW_PAIRS = 256  # so few are all scored, however short the run
_SCORES = {"ref_chosen_logps", "ref_logps"}  # a batch with one of these brings its own reference
_HOW_TO_SCORE_ALL = (
    "Build the trainer from the starting model, with all the data and precompute_ref_log_probs=True, or pass that "
    "model as ref_model."
)

_Trainer: Any = object  # stands for the trainer that follows


def require_reference_settings(args: Any) -> None:
    if args.precompute_ref_batch_size is not None and args.precompute_ref_batch_size < 1:
        raise InputError(f"precompute_ref_batch_size is {args.precompute_ref_batch_size}; use 1 or more.")
    if args.sync_ref_model and args.chunk_tuning:
        raise InputError(
            "sync_ref_model moves the reference during the run, so it needs a live second copy of the model, and "
            "here the reference is scored once. Drop it, or set chunk_tuning=false for TRL's trainer, at the cost "
            "of that copy and of optimizer state for every weight."
        )


class ScoredOnce(_Trainer):
    """Scores the rows once with the starting weights, so that no second model is needed.

    The table holds pairs: a prompt with two answers. A trainer says how its batch is read as pairs, and under which
    names its loss looks for their scores.
    """

    _pass: ReferencePass | None = None  # None with chunk_tuning=false, which keeps TRL's own reference
    ref_model: Any
    eval_dataset: Any

    def __init__(self, model: Any, ref_model: Any, args: TrainingArguments, *others: Any, **kwargs: Any) -> None:
        if not args.chunk_tuning:
            super().__init__(model, ref_model, args, *others, **kwargs)
            if ref_model is None and self.ref_model is not None:
                warnings.warn(
                    "chunk_tuning=false is TRL's trainer, which holds a second copy of the model as its reference. "
                    "precompute_ref_log_probs=true saves that memory, unless sync_ref_model is on.",
                    stacklevel=1,
                )
            return

        asked, args.precompute_ref_log_probs = args.precompute_ref_log_probs, True  # or TRL loads a second model
        lent = ref_model
        whole = isinstance(model, PreTrainedModel) and kwargs.get("peft_config") is None
        if lent is None and whole and (args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP")):
            lent = deepcopy(model)  # FSDP shards the model only in `train()`. TRL would load a copy from its path.
        try:
            with _without_reference_adapter(model if ref_model is None else None):
                super().__init__(model, lent, args, *others, **kwargs)
        except ValueError as error:
            if "vision datasets" not in str(error):
                raise
            raise InputError(
                "TRL's own collator for images needs a live reference, which chunk_tuning=false gives. For DPO with "
                'one model, give the pairs to `run_recipe("dpo", dataset_name=pairs, ...)`.'
            ) from None
        finally:
            args.precompute_ref_log_probs = asked

        self.ref_model = self.__dict__.pop("_loaded_reference")  # TRL has dropped its own copy for FSDP by now
        source = self.model if self.ref_model is None else self.ref_model
        use_sliced_head(source)
        pad_id = self._tokenizer.pad_token_id or 0
        self._pass = ReferencePass(self._unwrapped(source), args, self.accelerator, pad_id, take_images(self))
        self.checkpoint_files[CHECKPOINT_FILE] = self._save_reference
        self._covered: list[Any] = []
        self._starting_adapter: dict[str, torch.Tensor] = {}
        self._untouched = True
        self._cover_all()
        self._untouched = False
        if isinstance(source, PeftModel) and not (self.is_deepspeed_enabled or self.is_fsdp_enabled):
            trainable = ((name, weight) for name, weight in source.named_parameters() if weight.requires_grad)
            self._starting_adapter = {name: weight.data.to("cpu", copy=True) for name, weight in trainable}
        if ref_model is None:
            self.ref_model = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._pass:
            newest = resume_from_checkpoint is True
            if checkpoint := get_last_checkpoint(self.args.output_dir) if newest else resume_from_checkpoint:
                self._adopt(self._pass, Path(checkpoint, CHECKPOINT_FILE))
            self._cover_all()  # now, since a checkpoint's weights are about to replace the starting ones
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        if self._pass is None:
            return super().evaluate(eval_dataset, *args, **kwargs)
        own = self.eval_dataset
        if eval_dataset is not None and not isinstance(eval_dataset, str):
            # TRL refuses a data set after the first step, but its pairs may be in the table.
            self.eval_dataset, eval_dataset = self._prepare_held_out(eval_dataset), None
        try:
            self._cover_held_out()
            return super().evaluate(eval_dataset, *args, **kwargs)
        finally:
            self.eval_dataset = own

    def _as_pairs(self, batch: Any) -> Any:
        """The batch as DPO's collator would give it: the first answers' rows, then the second ones'."""
        return batch

    def _reference_columns(self, first: Tensor, second: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError

    def _prepare_inputs(self, inputs: Any) -> Any:
        """A subclass's own loss finds the reference's scores in its batch, as with TRL's precomputed ones."""
        return super()._prepare_inputs(self._with_reference(inputs))

    def _with_reference(self, inputs: Any) -> Any:
        if self._pass is None or not _SCORES.isdisjoint(inputs):
            return inputs
        try:
            known = self._pass.table.log_probs(pairs_in(self._as_pairs(inputs)), getattr(self, "ld_alpha", None))
        except KeyError:
            raise InputError(
                "A batch holds a row that the reference pass did not meet, so the data, the sampler or the "
                f"collator does not repeat itself. Seed it. {_HOW_TO_SCORE_ALL}"
            ) from None
        inputs = {name: value for name, value in inputs.items() if name != SHOWN}
        return {**inputs, **self._reference_columns(*known.to(inputs["input_ids"].device).unbind(1))}

    def _save_reference(self, path: Path) -> None:
        assert self._pass
        self._pass.table.save(path)

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        if not self.args.chunk_tuning:
            return super()._precompute_ref_logps(dataset, name, batch_size)
        self._loaded_reference = self.ref_model
        return dataset

    def _prepare_held_out(self, given: Any) -> Any:
        if isinstance(given, dict):
            return {name: self._prepare_held_out(dataset) for name, dataset in given.items()}
        return self._prepare_dataset(given, self.processing_class, self.args, "eval")

    def _adopt(self, reference: ReferencePass, path: Path) -> None:
        if not path.exists():  # Another trainer wrote the checkpoint.
            return
        saved = Reference.read(path)
        if saved is None:
            raise InputError(
                f"{path} is damaged or from a newer release. Resume from another checkpoint, or delete that file and "
                "resume with the starting model, which then gives the reference again."
            )
        if saved.weights != reference.table.weights:
            self._covered.clear()
            if self.ref_model is not None:
                warnings.warn(f"{path.parent} had another reference than ref_model, and keeps it.", stacklevel=1)
        reference.adopt(saved)

    def _cover_all(self) -> None:
        args, dataset = self.args, self.train_dataset
        assert self._pass
        batch_size, batches = args.train_batch_size, args.max_steps * args.gradient_accumulation_steps
        met = batches * batch_size * args.world_size
        repeatable = args.train_sampling_strategy == "sequential" or (
            args.train_sampling_strategy == "random" and self.accelerator.use_seedable_sampler
        )
        if isinstance(dataset, Sized) and (
            args.precompute_ref_log_probs or not (repeatable and 0 < met < len(dataset) and len(dataset) > FEW_PAIRS)
        ):
            self._cover(dataset, "training", batch_size)
        else:
            # Only the pairs that the run will meet. The loader draws a seed, and training must draw the same.
            with torch.random.fork_rng(devices=[]), self._endless():
                self._pass.cover(
                    map(self._as_pairs, islice(self.get_train_dataloader(), batches)),
                    self._starting_model,
                    name="training",
                    total=met,
                    batch_size=args.precompute_ref_batch_size or batch_size,
                    sharded=True,
                )
        self._cover_held_out()

    def _cover_held_out(self) -> None:
        for dataset in self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]:
            if dataset is not None:
                self._cover(dataset, "held-out", self.args.eval_batch_size)

    def _cover(self, dataset: Any, name: str, batch_size: int) -> None:
        assert self._pass
        if any(dataset is done for done in self._covered):
            return
        batch_size, rows = self.args.precompute_ref_batch_size or batch_size, iter(dataset)
        batches = map(without_pixels(self.data_collator), iter(lambda: list(islice(rows, batch_size)), []))
        total = len(dataset) if isinstance(dataset, Sized) else None
        pairs = map(self._as_pairs, batches)
        self._pass.cover(pairs, self._starting_model, name=name, total=total, batch_size=batch_size)
        self._covered.append(dataset)

    @contextmanager
    def _starting_model(self) -> Iterator[Any]:
        """What gives the reference, if that is still to be had."""
        assert self._pass
        weights, kept = self._pass.table.weights, self._untouched or self.ref_model is not None
        if weights != self._pass.own_weights or not (
            kept or self._starting_adapter or digest_everywhere(self.model) == weights
        ):
            raise InputError(
                "The data has pairs without a reference, and the starting weights that would give it have been "
                f"trained since. {_HOW_TO_SCORE_ALL}"
            )
        model = source = self.model if self.ref_model is None else self.ref_model
        # Until `train()` DeepSpeed's weights are on the host or in shards, so the pass needs an engine of its own.
        if borrowed := self.ref_model is None and self.is_deepspeed_enabled and self.deepspeed is None:
            model = prepare_deepspeed(source, self.accelerator)
        home = source.device if self.ref_model is None and self.is_fsdp_enabled and self._untouched else None
        if home is not None:  # An adapter's model is still whole, and on the host.
            if weights != digest_weights(source):
                raise InputError(
                    "The processes hold different weights, so they cannot give one reference. For an adapter "
                    "under FSDP, set fsdp_cpu_ram_efficient_loading to false."
                )
            source.to(self.args.device)
        with scoring(source), _swapped_in(source, self._starting_adapter):
            yield self._sharing(model, source)
        if home is not None:
            source.to(home)
        if borrowed:  # ZeRO-3 hangs with two engines' hooks on one model
            model.empty_partition_cache()
            model.destroy()

    def _sharing(self, wrapped: Any, model: Any) -> Any:
        model, parallel = self._unwrapped(model), self.accelerator.parallelism_config
        if getattr(parallel, "non_data_parallel_size", 1) > 1 or not can_share_prompts(model):
            return wrapped
        return SharedPrompts(wrapped, model.config, self.args.pad_to_multiple_of)

    def _unwrapped(self, model: Any) -> Any:
        return self.accelerator.unwrap_model(model, keep_torch_compile=False)


@contextmanager
def _without_reference_adapter(model: Any) -> Iterator[None]:
    """TRL gives a model that comes with an adapter a frozen copy of it, which would then be saved beside it."""
    if not isinstance(model, PeftModel) or "ref" in model.peft_config:
        yield
        return
    config = model.peft_config["default"]
    if isinstance(getattr(config, "init_lora_weights", None), str):
        # PiSSA and its kin would rewrite the base's weights once more for the copy.
        model.peft_config["default"] = copy(config)
        model.peft_config["default"].init_lora_weights = True
    trainable = {weight: weight.requires_grad for weight in model.parameters()}
    try:
        yield
    finally:
        model.peft_config["default"] = config
        if "ref" in model.peft_config:
            model.delete_adapter("ref")
        for weight, flag in trainable.items():
            weight.requires_grad_(flag)


@contextmanager
def _swapped_in(model: Any, weights: dict[str, torch.Tensor]) -> Iterator[None]:
    current = {name: model.get_parameter(name).data for name in weights}
    try:
        for name, value in weights.items():
            model.get_parameter(name).data = value.to(current[name])
        yield
    finally:
        for name, value in current.items():
            model.get_parameter(name).data = value
