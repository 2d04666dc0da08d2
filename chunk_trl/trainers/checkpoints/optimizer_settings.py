"""Gives a resumed optimizer the run's own rate and settings. Loading its state has brought back the checkpoint's."""

import pickle
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

_GROUP_KEYS = {"weight_decay": "weight_decay", "adam_beta1": "betas", "adam_beta2": "betas", "adam_epsilon": "eps"}
Groups = list[dict[str, Any]]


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
