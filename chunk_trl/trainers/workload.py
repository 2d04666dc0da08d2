"""Describes a run to the planner: its arguments and tokenized data as a `Job`, and this machine as a `Machine`."""

import math
import os
from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from datasets import Dataset

from chunk_trl.errors import InputError
from chunk_trl.planner.job import Batch, Job, Machine, host_memory
from chunk_trl.planner.objective import Objective, objective_of
from chunk_trl.trainers.arguments import AUTO

_USUAL_LENGTH = 1024  # of a stream's rows, when no max_length bounds them
_ROWS_SAMPLED = 256
_CUDNN_MULTIPLE = 128


@dataclass(frozen=True)
class _Lengths:
    count: int | None
    tokens: np.ndarray  # of every row, or of a sample
    longest_target: int


def describe_machine(args: Any) -> Machine:
    """With several processes, all must ask, and all get the least that any has: they need the same plan."""
    card = torch.cuda.get_device_properties(args.device).total_memory if args.device.type == "cuda" else 0
    sizes = torch.tensor([host_memory(), card])
    if args.world_size > 1 and torch.distributed.is_initialized():
        torch.distributed.all_reduce(sizes := sizes.to(args.device), torch.distributed.ReduceOp.MIN)
    return Machine(
        host_bytes=int(sizes[0]),
        gpu_bytes=int(sizes[1]) or None,
        engine=asked_engine(args, args.world_size),
        devices=args.world_size,
        devices_per_host=int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if args.world_size > 1 else 1,
    )


def asked_engine(args: Any, devices: int) -> str:
    """What the arguments or the launcher ask for, which a plan needs before there is a trainer to run it."""
    if stage := getattr(args.deepspeed_plugin, "zero_stage", None):
        return f"zero{stage}"
    if args.fsdp or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
        return "fsdp2"
    return "ddp" if devices > 1 else "single"


def describe_job(
    args: Any,
    config: Any,
    train: Any,
    held_out: Any,
    devices: int,
    steps: int | None = None,
    attention: str | None = None,
) -> Job:
    """All that the arguments and the data decide. Without data, every row is taken to have `max_length` tokens."""
    objective = objective_of(args, _column_names(train))
    lengths = _lengths(args, objective, train)
    steps = steps or _steps(args, lengths.count, devices)
    rows = args.per_device_train_batch_size * args.gradient_accumulation_steps
    held_out = next(iter(held_out.values()), None) if isinstance(held_out, Mapping) else held_out
    scores = held_out is not None or train is None
    return Job(
        config=config,
        batch=_batch(args, lengths, args.per_device_train_batch_size, attention),
        steps=steps,
        tokens_per_step=max(1, int(rows * lengths.tokens.mean() * objective.sequences)),
        held_out=_batch(args, _lengths(args, objective, held_out), args.per_device_eval_batch_size, attention)
        if scores
        else None,
        objective=objective,
        dropout=not getattr(args, "disable_dropout", False),
        autocast=torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None,
        attention=attention,
        optimizer=getattr(args.optim, "value", args.optim),
        accumulation=args.gradient_accumulation_steps,
        checkpoints=_checkpoints(args, steps),
        chunked=args.chunk_tuning,
        chunk_num=None if args.chunk_num == AUTO else args.chunk_num,
        interval=None if args.chunk_update_interval == AUTO else args.chunk_update_interval,
        state=None if args.chunk_state == AUTO else args.chunk_state,
        strategy=args.chunk_strategy,
        assist_rank=args.chunk_assist_rank,
        checkpointing=bool(args.activation_checkpointing),
        checkpointing_options=args.activation_checkpointing_kwargs or {},
    )


def _batch(args: Any, lengths: _Lengths, rows: int, attention: str | None) -> Batch:
    packs_whole_rows = getattr(args, "packing", False) and args.packing_strategy.startswith("bfd")
    flattened = bool(getattr(args, "padding_free", False) or packs_whole_rows)
    longest = np.sort(lengths.tokens)[-rows:]
    length = longest.mean() if flattened else longest.max()  # padding makes every row as long as the longest
    multiple = getattr(args, "pad_to_multiple_of", None) or 1
    if multiple == AUTO:  # on an H100 or a B200, TRL's configs leave it to the trainer, which comes after the plan
        multiple = _CUDNN_MULTIPLE if attention in (None, "sdpa") else 1
    length = max(2, math.ceil(length / multiple) * multiple)
    return Batch(min(rows, lengths.count or rows), length, lengths.longest_target or length, flattened)


def _lengths(args: Any, objective: Objective, data: Any) -> _Lengths:
    limit = getattr(args, "max_length", None)
    count = len(data) if isinstance(data, Sized) else None
    sequences = [[_column(data, name) for name in names] for names in objective.columns]
    if any(part is None for parts in sequences for part in parts):
        return _Lengths(count, np.array([limit or _USUAL_LENGTH]), 0)
    tokens = np.array(sequences).sum(1).max(0)
    if limit and count and getattr(args, "packing", False):
        return _Lengths(math.ceil(count * tokens.mean() / limit), np.array([min(limit, tokens.sum())]), 0)
    targets = _column(data, "labels")
    return _Lengths(count, tokens.clip(max=limit or tokens.max()), 0 if targets is None else int(targets.max()))


def _column_names(data: Any) -> Collection[str]:
    if isinstance(data, Sequence) and data and isinstance(data[0], Mapping):
        return data[0].keys()
    return getattr(data, "column_names", None) or ()


def _column(data: Any, name: str) -> np.ndarray | None:
    """The lengths of one column's lists, or None if that cannot be told without reading a stream."""
    try:
        if isinstance(data, Dataset) and name in data.column_names:
            batches = data.select_columns(name).with_format("arrow").iter(batch_size=10_000)
            return np.concatenate([pc.list_value_length(batch[name]).to_numpy() for batch in batches])
        if isinstance(data, Sized) and not isinstance(data, torch.utils.data.IterableDataset):
            places = range(0, len(data), max(1, len(data) // _ROWS_SAMPLED))
            return np.array([len(data[place][name]) for place in places]) if places else None  # type: ignore[index]
    except (LookupError, TypeError, ValueError, NotImplementedError):
        pass
    return None


def _steps(args: Any, rows: int | None, devices: int) -> int:
    if args.max_steps > 0:
        return args.max_steps
    if rows is None:
        raise InputError("the data is a stream, which has no length, so the run needs --max_steps.")
    batches = rows / (args.per_device_train_batch_size * devices)
    batches = math.floor(batches) if args.dataloader_drop_last else math.ceil(batches)
    return math.ceil(args.num_train_epochs * max(1, math.ceil(batches / args.gradient_accumulation_steps)))


def _checkpoints(args: Any, steps: int) -> int:
    if args.save_strategy == "no":
        return 0
    count = math.ceil(args.num_train_epochs)
    if args.save_strategy == "steps":
        count = math.ceil(
            steps / max(1, args.save_steps if args.save_steps >= 1 else math.ceil(args.save_steps * steps))
        )
    # The oldest is deleted only once the newest is whole.
    return min(count, args.save_total_limit + 1) if args.save_total_limit else count
