"""What a resume restores otherwise than the stock trainer does.

Weights load one tensor at a time, where it holds a second copy of the model. The optimizer gets the run's own rate
and settings, where loading its state brings back the checkpoint's. And P-tuning's network is kept:
PEFT saves only what the network gives, and on a resume loads that as the network's input.
"""

import pickle
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from peft import set_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer

from chunk_trl.errors import InputError
from chunk_trl.model_folder.files import ADAPTER_WEIGHTS

_GROUP_KEYS = {"weight_decay": "weight_decay", "adam_beta1": "betas", "adam_beta2": "betas", "adam_epsilon": "eps"}
Groups = list[dict[str, Any]]
FORMAT_VERSION = "1"
FILE = "prompt_encoder.safetensors"


def require_same_weights(model: nn.Module, files: list[Path]) -> None:
    """The files must hold this model's tensors, all of them and no others."""
    targets = model.state_dict(keep_vars=True)
    shapes: dict[str, Any] = {}
    for file in files:
        with safe_open(file, "pt") as saved:
            shapes |= {name: saved.get_slice(name).get_shape() for name in saved.keys()}  # noqa: SIM118
    if difference := _difference(model, targets, shapes):
        raise InputError(
            f"{files[0].parent} was trained with other weights than this model's: {difference}. Resume with the model "
            "that it was started with, or start a new run with the checkpoint as its model."
        )


def load_weights(model: nn.Module, files: list[Path]) -> None:
    targets = model.state_dict(keep_vars=True)
    for file in files:
        with safe_open(file, "pt", backend="pread") as saved, torch.no_grad():
            for name in saved.keys():  # noqa: SIM118
                targets[name].copy_(saved.get_tensor(name))


def _difference(model: nn.Module, targets: dict[str, torch.Tensor], shapes: dict[str, list[int]]) -> str | None:
    for name, shape in shapes.items():
        if name not in targets:
            return f"the model has no {name}"
        if list(targets[name].shape) != shape:
            return f"{name} is {shape} there and {list(targets[name].shape)} here"
    covered = {id(targets[name]) for name in shapes}  # a tied weight is saved under one of its names
    missing = (name for name, weight in model.named_parameters() if weight.requires_grad and id(weight) not in covered)
    return next((f"it has no {name}" for name in missing), None)


def group_settings(optimizer: Any) -> Groups:
    """A copy of each group's settings. From here on a group knows its peak rate under every scheduler."""
    for group in optimizer.param_groups:
        group.setdefault("initial_lr", group["lr"])
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


def reapply(optimizer: Any, scheduler: Any, fresh: Groups, changed: Collection[str]) -> None:
    """Take the `changed` arguments from the `fresh` groups, and set the next step's rate by the run's own schedule."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # accelerate wraps DeepSpeed's
    groups = optimizer.param_groups
    for group, wanted in zip(groups, fresh, strict=True):
        group |= {key: wanted[key] for name, key in _GROUP_KEYS.items() if name in changed and key in wanted}
        if "learning_rate" in changed:
            peak, group["initial_lr"] = group.get("initial_lr"), wanted["initial_lr"]
            group["lr"] = group["lr"] * wanted["initial_lr"] / peak if peak else wanted["lr"]
    if "learning_rate" in changed and hasattr(scheduler, "base_lrs"):
        scheduler.base_lrs = [group["initial_lr"] for group in groups]
    # The saved rate is the old schedule's: 0, if that had run out. These two kinds compute it from the step alone.
    if isinstance(scheduler, LambdaLR) and scheduler.last_epoch > 0:
        scheduler.last_epoch -= 1
        scheduler.step()
    elif getattr(scheduler, "last_batch_iteration", -1) >= 0:
        scheduler.step(scheduler.last_batch_iteration)


def scheduled_peak(checkpoint: Path) -> float | None:
    """The rate of a checkpoint that has no record of its run, if its scheduler knows it."""
    try:
        return float(torch.load(checkpoint / "scheduler.pt", weights_only=True)["base_lrs"][0])
    except (OSError, KeyError, pickle.UnpicklingError):
        return None


def save_prompt_encoder(trainer: Trainer, checkpoint: Path) -> None:
    if (network := _network(trainer)) and trainer.args.should_save:
        save_file(network.state_dict(), checkpoint / FILE, {"format_version": FORMAT_VERSION})


def require_prompt_encoder(trainer: Trainer, checkpoint: Path) -> None:
    if _network(trainer) and not (checkpoint / FILE).is_file() and not trainer.args.resume_anyway:
        raise InputError(
            f"{checkpoint} has no {FILE}, so its virtual tokens would start untrained. Start a new run, or pass "
            "--resume_anyway (resume_anyway=True in Python) to go on regardless."
        )


def load_prompt_encoder(trainer: Trainer, checkpoint: Path) -> None:
    if not (network := _network(trainer)):
        return
    if not (checkpoint / FILE).is_file():
        warnings.warn(f"{checkpoint} has no {FILE}, so its virtual tokens start untrained.", stacklevel=1)
        return
    with safe_open(checkpoint / FILE, "pt") as saved:
        if (version := (saved.metadata() or {}).get("format_version")) != FORMAT_VERSION:
            raise InputError(f"{checkpoint / FILE} has format {version}; upgrade chunk-trl to resume it.")
    network.load_state_dict(load_file(checkpoint / FILE))


def load_projected_prefix(trainer: Trainer, checkpoint: Path) -> bool:
    """Whether the adapter is such a prefix. PEFT fails on one, as what it saved has another shape than the input."""
    if not ((network := _network(trainer)) and getattr(trainer.model.active_peft_config, "prefix_projection", False)):
        return False
    name, tensors = trainer.model.active_adapter, load_file(checkpoint / ADAPTER_WEIGHTS)
    inputs = network.get_parameter(f"{name}.embedding.weight").detach()
    set_peft_model_state_dict(trainer.model, tensors | {"prompt_embeddings": inputs}, name)
    load_prompt_encoder(trainer, checkpoint)
    return True


def _network(trainer: Trainer) -> nn.Module | None:
    """None for a plain table of embeddings, which PEFT restores, and where a sharding engine keeps the weights."""
    network = getattr(trainer.model, "prompt_encoder", None)
    if not isinstance(network, nn.ModuleDict) or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return None
    return network if len(network.state_dict()) > len(network) else None
