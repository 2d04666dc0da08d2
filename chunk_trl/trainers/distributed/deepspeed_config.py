"""Makes a stock DeepSpeed JSON agree with a derived learning rate, and with the slots' parameter groups."""

import os
from importlib.util import find_spec
from typing import Any

from chunk_trl.errors import InputError

_RATES = ("optimizer.params.lr", "scheduler.params.warmup_max_lr")


def require_deepspeed(args: Any) -> None:
    asked = getattr(args, "deepspeed", None) or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
    if asked and find_spec("deepspeed") is None:
        raise InputError("DeepSpeed is asked for, but not installed. Install it: pip install 'chunk-trl[deepspeed]'.")


def join_processes(args: Any) -> None:
    """On a CPU accelerate leaves DeepSpeed unaware of the other processes, and a model then fails to load in shards."""
    if getattr(args, "deepspeed_plugin", None) and args.device.type == "cpu" and args.world_size > 1:
        import deepspeed

        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def gather_when_saving(trainer: Any) -> None:
    """Without this, ZeRO-3 saves a model folder that has no weights."""
    if (config := _config(trainer)) and config.is_zero3():
        config.config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True


def allow_released_weights(trainer: Any) -> None:
    """ZeRO-3 may empty a frozen weight between its recomputation and its use, which checkpointing takes for a fault."""
    options = trainer.args.activation_checkpointing_kwargs or {}
    if (config := _config(trainer)) and config.is_zero3() and not options.get("use_reentrant"):
        trainer.args.activation_checkpointing_kwargs = {"use_reentrant": False, "determinism_check": "none", **options}


def adopt_learning_rate(trainer: Any) -> None:
    """A rate written in the JSON is one that the user gave."""
    config = _config(trainer)
    if config is None or trainer.args.learning_rate is not None:
        return
    if given := {rate for rate in map(config.get_value, _RATES) if isinstance(rate, int | float)}:
        trainer.args.learning_rate = max(given)
        if len(given) == 1:
            config.mismatches = [line for line in config.mismatches if "learning_rate" not in line]


def fill_learning_rate(trainer: Any) -> None:
    """transformers filled each `auto` before the rate was derived."""
    if config := _config(trainer):
        for section, key in map(config.find_config_node, _RATES):
            if section is not None and key in section:
                section[key] = trainer.args.learning_rate


def hand_optimizer_to_trainer(trainer: Any) -> None:
    """DeepSpeed would build its optimizer with one parameter group, and each slot needs its own.

    Nothing is lost: transformers refuses a JSON whose optimizer settings differ from the training arguments.
    """
    if (config := _config(trainer)) is None:
        return
    optimizer = config.config.pop("optimizer", {"type": "AdamW"})
    settings = optimizer.get("params", {})
    decoupled = settings.get("adam_w_mode", True) or not settings.get("weight_decay")
    if optimizer["type"].lower() not in ("adam", "adamw") or not decoupled:
        raise InputError(
            f"The DeepSpeed JSON's optimizer {optimizer['type']} does not work with chunk updates. Use AdamW there, "
            'or remove its "optimizer" section and pass optim=.'
        )
    config.config["zero_force_ds_cpu_optimizer"] = False
    if config.get_value("scheduler.type", "WarmupLR") not in ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR"):
        raise InputError(
            f"The DeepSpeed JSON's scheduler {config.get_value('scheduler.type')} does not work with chunk updates. "
            'Use WarmupLR, WarmupDecayLR or WarmupCosineLR, or remove its "scheduler" section.'
        )


def schedule_each_group(trainer: Any) -> None:
    """These schedulers set every group to one rate, unless given a list, and the assist has a rate of its own."""
    config = _config(trainer)
    if config and config.get_value("scheduler.type") in ("WarmupLR", "WarmupDecayLR"):
        settings, peak = config.config["scheduler"].setdefault("params", {}), trainer.args.learning_rate
        rates = [group["lr"] for group in trainer.optimizer.param_groups]
        settings["warmup_max_lr"] = rates
        settings["warmup_min_lr"] = [settings.get("warmup_min_lr", 0) * rate / (peak or 1) for rate in rates]


def _config(trainer: Any) -> Any:
    return trainer.accelerator.state.deepspeed_plugin.hf_ds_config if trainer.is_deepspeed_enabled else None
