"""The chunk fields, to mix into any `TrainingArguments`."""

import math
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

import torch
from transformers import TrainingArguments

from chunk_trl.chunking.assist.choice import AUTO, FULL, LEAST_DEPTH
from chunk_trl.chunking.offload.stores import STORES
from chunk_trl.chunking.schedule import ORDERS, STRATEGIES
from chunk_trl.chunking.streaming.units import PLACES
from chunk_trl.errors import InputError
from chunk_trl.flag import flag
from chunk_trl.models.precision import card_has_bf16
from chunk_trl.trainers.callbacks.held_out import any_schedule_for_best
from chunk_trl.trainers.distributed.deepspeed_config import join_processes, require_deepspeed

_CHOICES = {
    "chunk_strategy": STRATEGIES,
    "chunk_order": ORDERS,
    "chunk_state": (AUTO, *STORES),
    "chunk_weights": (AUTO, *PLACES),
}
_COUNTS = {
    "chunk_num": (1, [AUTO]),
    "chunk_update_interval": (1, [AUTO]),
    "chunk_assist_rank": (0, [AUTO, FULL]),
    "chunk_batch_tokens": (0, [AUTO]),
}


@dataclass
class ChunkArguments:
    """Settings for chunk updates. List it before the arguments class that it extends.

    ```python
    @dataclass
    class MyArguments(ChunkArguments, TrainingArguments): ...
    ```
    """

    learning_rate: float | None = flag("Peak learning rate. Unset, it is derived from the model and the job.")
    chunk_tuning: bool = flag("Train one chunk of the weights at a time. False gives the stock trainer.", True)
    # With None in the union, transformers' parser hands over the text, so a flag can be `auto` or a number.
    chunk_num: int | str | None = flag("Number of chunks. `auto` fits the memory, and is 1 for an adapter.", AUTO)
    chunk_update_interval: int | str | None = flag("Optimizer steps per visit. `auto` completes a cycle.", AUTO)
    chunk_strategy: str = flag("Which way a tensor is cut: `row` or `column`.", "row")
    chunk_order: str = flag("Order of visits in a cycle: `ascending`, `descending` or `random`.", "random")
    chunk_state: str = flag("A resting chunk's optimizer state: `reset` drops it, `cpu` and `disk` keep it.", AUTO)
    chunk_assist_rank: int | str | None = flag(
        "How resting weights train: `full` rank, rank N, or not at all (0). `auto` suits the job.", AUTO
    )
    enable_chunk_prefetch: bool = flag("Move a kept state while the device computes, not while it waits.", True)
    resume_anyway: bool = flag("Resume although the data or a setting differs from the checkpoint's.", False)
    chunk_weights: str = flag("Where weights wait while their layer is not running: `device`, `cpu` or `disk`.", AUTO)
    early_stopping_patience: int | None = flag("Stop after N held-out checks with no gain, and keep the best.")
    chunk_depth: float | str | None = flag(
        "The mean share of the weights that backward crosses and trains in a step, from 0.5 to 1.", AUTO
    )
    chunk_batch_tokens: int | str | None = flag(
        "The most tokens in one pass through the model. `auto` fits the memory; 0 keeps the micro-batches.", AUTO
    )

    checkpointing_is_unset = False  # then only as many layers are recomputed as a card's memory demands
    kept_layers = None  # what a plan has found room for: the top layers that are not recomputed
    kept_weight_bytes = 0  # of streamed weights, what a plan has found room for on the device
    learning_rate_is_derived = False  # true while the rate is unset, or is one that `use_derived_rate` has set

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "learning_rate":
            super().__setattr__("learning_rate_is_derived", value is None)
        super().__setattr__(name, value)

    def use_derived_rate(self, rate: float) -> None:
        """Such a rate is not handed on to another trainer's model, and does not replace a checkpoint's."""
        self.learning_rate, self.learning_rate_is_derived = rate, True

    def __post_init__(self) -> None:
        for name, (least, words) in _COUNTS.items():
            setattr(self, name, _count(name, getattr(self, name), least, *words))
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} is {getattr(self, name)!r}; use one of {', '.join(choices)}.")
        for name in ("chunk_tuning", "enable_chunk_prefetch", "resume_anyway"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} is {getattr(self, name)!r}; use true or false.")
        self.chunk_depth = _depth(self.chunk_depth, self.chunk_assist_rank)
        switches = (getattr(self, f"{kind}_checkpointing", None) for kind in ("activation", "gradient"))
        self.checkpointing_is_unset = all(switch is None for switch in switches)
        require_deepspeed(self)
        if self.learning_rate is not None:
            self.learning_rate = _rate(self.learning_rate)
        # TRL takes an unset `bf16` as true, which raises on a CPU, or crawls with `use_cpu`.
        if getattr(self, "bf16", False) is None and (getattr(self, "use_cpu", False) or not _accelerator_has_bf16()):
            self.bf16 = False
        with any_schedule_for_best(self):
            getattr(super(), "__post_init__", lambda: None)()
        join_processes(self)


def as_config(args: TrainingArguments | None, kind: Any, model: Any, suffix: str, **changes: Any) -> Any:
    """A config of our `kind` with the values of a stock one. Without any, its folder is named as TRL would name it."""
    if args is None:
        name = model if isinstance(model, str) else getattr(model, "config", model).name_or_path
        return kind(f"{name.split('/')[-1] or 'model'}-{suffix}")
    return kind(**shared_settings(args, kind) | changes)


def shared_settings(args: TrainingArguments, kind: Any) -> dict[str, Any]:
    return {each.name: getattr(args, each.name) for each in fields(kind) if each.init and hasattr(args, each.name)}


def _accelerator_has_bf16() -> bool:
    return card_has_bf16() if torch.cuda.is_available() else torch.accelerator.is_available()


def _count(name: str, value: Any, least: int, *words: str) -> int | str:
    if value is None or value in words:
        return value or AUTO
    if str(value).isdecimal() and int(value) >= least:
        return int(value)
    raise InputError(f"{name} is {value!r}; use a whole number from {least} up, or {' or '.join(words)}.")


def _depth(value: Any, assist_rank: int | str | None) -> float | str:
    if value in (None, AUTO):
        return AUTO
    depth = math.nan
    with suppress(TypeError, ValueError):
        depth = float(value)
    if not LEAST_DEPTH <= depth <= 1:
        raise InputError(f"chunk_depth is {value!r}; use a number from {LEAST_DEPTH} to 1, or {AUTO}.")
    if depth > LEAST_DEPTH and assist_rank not in (AUTO, FULL):
        problem = f"chunk_depth={value} needs the full-rank assist, and chunk_assist_rank is {assist_rank}"
        raise InputError(f"{problem}. Drop one of the two.")
    return depth


def _rate(value: Any) -> float:
    try:
        if 0 <= float(value) < math.inf:  # YAML reads 1e-4 as text
            return float(value)
    except (TypeError, ValueError):
        pass
    raise InputError(f"learning_rate is {value!r}; use a positive number such as 1e-5, or leave it unset.")
