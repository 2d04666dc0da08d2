"""From `--peft_type` and the `--lora_*` flags to a PEFT config, and what must wait until a trainer has applied it."""

import warnings
from dataclasses import fields
from typing import Any

from peft import PEFT_TYPE_TO_CONFIG_MAPPING, PeftConfig, PeftModel, PeftType, PromptLearningConfig
from transformers import Trainer
from trl import ModelConfig

from chunk_trl.errors import InputError
from chunk_trl.launch.flags import Flags
from chunk_trl.launch.parser import suggestion
from chunk_trl.models.towers import freeze_layers
from chunk_trl.trainers.callbacks.adalora import adalora_settings, keep_penalty_out_of_loss, schedule_ranks

# Flag -> the names that PEFT's methods give that setting.
_FIELDS = {
    "lora_r": ("r",),
    "lora_alpha": ("alpha", "{method}_alpha", "lora_alpha"),
    "lora_dropout": ("dropout", "{method}_dropout", "lora_dropout", "module_dropout"),
    "lora_target_modules": ("target_modules",),
    "lora_target_parameters": ("target_parameters",),
    "lora_modules_to_save": ("modules_to_save",),
    "use_rslora": ("use_rslora",),
    "use_dora": ("use_dora",),
}
# So that a command written for TRL trains the same adapter here.
_LORA_DEFAULTS = {name: getattr(ModelConfig, name) for name in ("lora_r", "lora_alpha", "lora_dropout")}
_VIRTUAL_TOKENS = 20
# ChunkFT's commands give a rank to these too.
_RANKLESS = ("ia3", "p_tuning", "prefix_tuning", "prompt_tuning")


def method_name(flags: Flags) -> str | None:
    """The PEFT method that was asked for, in lower case, or None for the whole model."""
    if flags.model.peft_type and flags.given.get("use_peft") is False:
        raise InputError(f"--peft_type {flags.model.peft_type} asks for an adapter, but use_peft is false. Keep one.")
    return flags.model.peft_type.lower() if flags.model.peft_type else "lora" if flags.model.use_peft else None


def adapter_config(flags: Flags) -> PeftConfig | None:
    """The config of the new adapter, or None. A flag left unset takes the method's own default."""
    method = method_name(flags)
    chosen = {name: value for name in _FIELDS if (value := getattr(flags.model, name)) not in (None, [])}
    chosen = {name: value for name, value in chosen.items() if value is not False}
    if method is None:
        stray = [*chosen, *(["peft_kwargs"] if flags.model.peft_kwargs else [])]
        if stray and "use_peft" not in flags.given:
            raise InputError(
                f"--{stray[0]} sets up an adapter, but none is asked for. Add --peft_type curlora or lora."
            )
        return None

    methods = {kind.value.lower(): cls for kind, cls in PEFT_TYPE_TO_CONFIG_MAPPING.items()}
    if method not in methods:
        hint = suggestion(method, methods) or " It takes curlora, lora, or another of PEFT's methods."
        raise InputError(f"--peft_type {method} is not a PEFT method.{hint}")
    known = [field.name for field in fields(methods[method]) if field.init]

    settings: dict[str, Any] = {"task_type": flags.model.lora_task_type}
    if method in _RANKLESS and chosen.pop("lora_r", None):
        warnings.warn(f"{method} has no rank, so --lora_r is not used.", stacklevel=1)
    if issubclass(methods[method], PromptLearningConfig):
        settings["num_virtual_tokens"] = _VIRTUAL_TOKENS
    if method == "adalora":
        settings |= adalora_settings(chosen.pop("lora_r", None))
    for flag, value in {**(_LORA_DEFAULTS if method == "lora" else {}), **chosen}.items():
        name = next((name for name in (n.format(method=method) for n in _FIELDS[flag]) if name in known), None)
        if name is None:
            raise InputError(f"--{flag} means nothing to {method}. Remove it.")
        # LoRA's alpha is read back by tools that expect a whole number.
        settings[name] = int(value) if name == "lora_alpha" and value == int(value) else value
    if "seed" in flags.given and "seed" in known:
        settings["seed"] = flags.training.seed
    for name, value in (flags.model.peft_kwargs or {}).items():
        if name not in known:
            raise InputError(f"--peft_kwargs: {method} has no setting {name!r}.{suggestion(name, known)}")
        settings[name] = value
    try:
        return methods[method](**settings)
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"--peft_type {method} refused its settings: {error}") from error


def adjust_trainer(trainer: Trainer, flags: Flags) -> None:
    freeze_layers(trainer.model, flags.model.freeze_layers)
    if flags.given.get("do_eval") is False:
        trainer.eval_dataset = None
    if not isinstance(trainer.model, PeftModel):
        return
    method = trainer.model.active_peft_config.peft_type
    if method == PeftType.PREFIX_TUNING and trainer.args.activation_checkpointing:
        raise InputError(
            "A prefix is a key-value cache, which checkpointing drops. Set --activation_checkpointing false "
            "(GRADIENT_CHECKPOINTING=0 in the launcher), or use p_tuning, prompt_tuning or lora."
        )
    adjust_loss(trainer)
    if method == PeftType.ADALORA:
        schedule_ranks(trainer)


def adjust_loss(trainer: Trainer) -> None:
    """What scoring needs as well as training."""
    if not isinstance(trainer.model, PeftModel):
        return
    adapter = trainer.model.active_peft_config
    if adapter.is_prompt_learning and trainer.args.label_smoothing_factor:
        # Trainer would take the loss itself, and pair the labels with the wrong positions.
        raise InputError("--label_smoothing_factor does not work with virtual tokens. Remove it, or use lora.")
    if adapter.peft_type == PeftType.ADALORA:
        keep_penalty_out_of_loss(trainer.model)
