"""What a trainer does for the kind of model that it has, before training and on saving, and for each fresh one.

A trainer with `model_init`, as in `hyperparameter_search`, gets a new model at each `train()`."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, enable_full_determinism, set_seed

from chunk_trl.model_folder import files
from chunk_trl.model_folder.source import loaded_base
from chunk_trl.model_folder.working_copies import leave_files
from chunk_trl.models.adapted import active_config, unwrapped
from chunk_trl.models.adapters.internals import make_head_readable
from chunk_trl.models.adapters.targets import aim_adapter
from chunk_trl.models.adapters.untrained_tokens import train_untrained
from chunk_trl.models.carry_over import carry_over, fetch_companions
from chunk_trl.models.own_class import on_meta, read_config
from chunk_trl.models.packed_rows import require_rows_apart
from chunk_trl.models.towers import expose_backbone, freeze_towers, resting_towers, spare_encoder_a_graph, tower_weights
from chunk_trl.models.vision import takes_images
from chunk_trl.trainers.checkpoints.trained_parts import train_same_parts
from chunk_trl.trainers.distributed.parallel import splits_weights
from chunk_trl.trainers.images import take_images

_Trainer: Any = object  # stands for the trainer that follows
_MEDIA = ("image", "pixel", "video", "audio", "input_features")
_SAMPLED_ROWS = 256
_TURNS = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "."}]
_WORDS_OR_NUMBERS = (
    *("chunk_num", "chunk_update_interval", "chunk_assist_rank", "chunk_depth", "chunk_batch_tokens"),
    "replay_share",
)


class ModelSetup(_Trainer):
    """The rows decide which towers train, an adapter gets targets that fit, and a saved model is a whole one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = (*args, *kwargs.values())
        options: dict[str, Any] = next(filter(None, (getattr(value, "model_init_kwargs", None) for value in given)), {})
        asked = next((value.train_towers for value in given if hasattr(value, "train_towers")), "all")
        self.train_towers = "none" if (text_only := _is_text(given, kwargs)) else asked
        model = kwargs.get("model", args and args[0])
        _suit_fused_head(model)  # DPO runs the model in its constructor
        if kwargs.get("peft_config") and (model := _modules_of(model, given, options)):
            kwargs["peft_config"] = aim_adapter(kwargs["peft_config"], model, self.train_towers)
        super().__init__(*args, **kwargs)
        self._text_only, self._asked_revision = text_only, options.get("revision")
        self.vision = take_images(self)
        self._set_up_model()

    def _set_up_model(self) -> None:
        self._loaded_base = None
        if not isinstance(inner := unwrapped(self.model), PreTrainedModel):
            return
        _suit_fused_head(inner)
        self._choose_towers(inner)
        if self.args.should_save and self.model is inner:
            revision = self._asked_revision or getattr(inner, "loaded_revision", None)
            self._loaded_base = loaded_base(inner.name_or_path, revision)
            if self._loaded_base:
                fetch_companions(self._loaded_base)  # now, since the Hub may be out of reach when training ends
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        if active_config(self.model) and inner.can_generate() and isinstance(tokenizer, PreTrainedTokenizerBase):
            train_untrained(self.model, tokenizer, _special_tokens(self.train_dataset, tokenizer))
        packs = getattr(self.args, "packing", False) and self.args.packing_strategy != "wrapped"
        if (packs or getattr(self.args, "padding_free", False)) and not splits_weights(self):
            with self.accelerator.autocast():
                require_rows_apart(inner, self.data_collator)

    def _choose_towers(self, inner: PreTrainedModel) -> None:
        if active_config(self.model) is None:
            for weight in tower_weights(inner).values() if self.vision else ():
                weight.requires_grad_(True)  # `load_model` froze them, not knowing the rows
            may_hear = not (self._text_only or self.vision)
            resting = resting_towers(inner, self.train_towers)
            freeze_towers(inner, [part for part in resting if not (may_hear and "audio" in part)])
        if not self._text_only and takes_images(inner.config):
            spare_encoder_a_graph(inner)
            if self.args.activation_checkpointing:  # TRL has done this already for an adapter, encoder included
                inner.disable_input_require_grads()
                inner.enable_input_require_grads()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint and isinstance(unwrapped(self.model), PreTrainedModel):
            train_same_parts(self.model, resume_from_checkpoint, Path(self.args.output_dir))
            _suit_fused_head(self.model)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        base, folder = self._loaded_base, Path(output_dir or self.args.output_dir)
        if self.vision and self.args.should_save and folder.is_dir():
            self.vision.save(folder)
        # A checkpoint holds the tensors as they are in memory, which is how a resume takes them.
        if base and not _internal_call and all((place / files.CONFIG).is_file() for place in (base.folder, folder)):
            carry_over(self.model, base, folder)


def _suit_fused_head(model: Any) -> None:
    if isinstance(model := unwrapped(model), PreTrainedModel):
        expose_backbone(model)
        make_head_readable(model)


def _is_text(given: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether no image or sound can reach the model. With a processor, a user's collator might load some."""
    rows = kwargs.get("train_dataset", next((value for value in given if hasattr(value, "column_names")), None))
    columns = getattr(rows, "column_names", None) or ()
    has_tokenizer = any(isinstance(value, PreTrainedTokenizerBase) for value in given)
    plain = has_tokenizer or (bool(columns) and kwargs.get("data_collator") is None)
    return plain and not any(word in name for name in columns for word in _MEDIA)


def _modules_of(model: Any, given: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """None for what TRL will refuse, or load in a way of its own."""
    if isinstance(model, str):
        trusted = any(getattr(value, "trust_remote_code", False) for value in given)
        with suppress(OSError, ValueError):
            options = {"trust_remote_code": trusted} | options
            return on_meta(read_config(model, **options), trust_remote_code=options["trust_remote_code"])
    return model if isinstance(model, PreTrainedModel) else None


def _special_tokens(rows: Any, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The added tokens in the first rows. Of rows that are tokenized later, those that a chat or its end would hold."""
    found: set[Any] = set()
    if hasattr(rows, "column_names"):  # any other stream might be used up by a look
        for row in islice(rows, _SAMPLED_ROWS):
            ids = [value for name, value in row.items() if name.endswith("_ids") and name != "position_ids"]
            found.update(map(int, chain(*ids) if ids else _tokens_to_come(row, tokenizer)))
            if not ids:
                break
    return found & {tokenizer.eos_token_id, *tokenizer.added_tokens_decoder}


def _tokens_to_come(row: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> Iterator[int]:
    if tokenizer.chat_template and any(isinstance(value, list) for value in row.values()):
        yield from tokenizer.apply_chat_template(_TURNS, return_dict=False)
    elif tokenizer.eos_token_id is not None:
        yield tokenizer.eos_token_id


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
        for of_the_last_model in ("_record", "_has_trained", "_surprise"):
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
        before = {name: getattr(self.args, name) for name in _WORDS_OR_NUMBERS if hasattr(self.args, name)}
        for name in before:
            setattr(self.args, name, None)
        try:
            self._take_settings_of(trial)
        finally:
            for name, value in before.items():
                if getattr(self.args, name) is None:
                    setattr(self.args, name, value)
