"""Describes a run to the planner: its arguments and tokenized data as a `Job`, and this machine as a `Machine`."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from chunk_trl.chunking.assist.choice import FULL, LEAST_DEPTH, depth_with
from chunk_trl.chunking.streaming.tensor import Streamed
from chunk_trl.chunking.streaming.units import DEVICE
from chunk_trl.errors import InputError
from chunk_trl.models.precision import autocast_dtype
from chunk_trl.planner.host import card_memory, host_memory
from chunk_trl.planner.job import Job, Machine
from chunk_trl.planner.objective import objective_of
from chunk_trl.trainers.arguments import AUTO
from chunk_trl.trainers.batches import Lengths, column_names, largest_batch, read_lengths, usual_batch
from chunk_trl.trainers.callbacks.held_out import held_out_interval


def describe_machine(args: Any, *loaded: Any) -> Machine:
    """With several processes, all must ask, and all get the least that any has: they need the same plan.

    `loaded` are the run's models, where they may be on the card already.
    """
    weights = (weight for model in loaded if model is not None for weight in model.parameters())
    on_card = sum(weight.nbytes for weight in weights if weight.is_cuda and not isinstance(weight, Streamed))
    card = card_memory(args.device, on_card) if args.device.type == "cuda" else 0
    sizes = torch.tensor([host_memory(), card])
    if args.world_size > 1 and torch.distributed.is_initialized():
        torch.distributed.all_reduce(sizes := sizes.to(args.device), torch.distributed.ReduceOp.MIN)
    return Machine(
        host_bytes=int(sizes[0]),
        gpu_bytes=int(sizes[1]) or None,
        engine=asked_engine(args, args.world_size),
        devices=args.world_size,
        device=str(args.device),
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
    objective = objective_of(args, column_names(train))
    lengths = read_lengths(args, objective, train)
    steps = steps or _steps(args, lengths.count, devices)
    rows = args.per_device_train_batch_size * args.gradient_accumulation_steps
    held_out = next(iter(held_out.values()), None) if isinstance(held_out, Mapping) else held_out
    held_lengths = read_lengths(args, objective, held_out) if held_out is not None or train is None else None
    batch = largest_batch(args, lengths, args.per_device_train_batch_size, attention)
    shares_prompts = objective.shares_prompts and _shares_prompts(args, config, attention)
    job = Job(
        config=config,
        batch=batch,
        usual=usual_batch(args, lengths, batch, attention, shares_prompts),
        steps=steps,
        tokens_per_step=max(1, int(rows * lengths.tokens.mean() * objective.sequences)),
        held_out=largest_batch(args, held_lengths, args.per_device_eval_batch_size, attention)
        if held_lengths
        else None,
        objective=objective,
        dropout=not getattr(args, "disable_dropout", False),
        autocast=autocast_dtype(args),
        attention=attention,
        optimizer=optimizer_name(args),
        accumulation=args.gradient_accumulation_steps,
        checkpoints=_checkpoints(args, steps),
        chunked=args.chunk_tuning,
        chunk_num=None if args.chunk_num == AUTO else args.chunk_num,
        interval=None if args.chunk_update_interval == AUTO else args.chunk_update_interval,
        state=None if args.chunk_state == AUTO else args.chunk_state,
        strategy=args.chunk_strategy,
        assist_rank=args.chunk_assist_rank,
        suits_full_assist=suits_full_assist(args),
        depth=depth_with(FULL, args.chunk_depth),
        batch_tokens=0
        if not objective.regroups
        else None
        if args.chunk_batch_tokens == AUTO
        else args.chunk_batch_tokens,
        checkpointing=bool(args.activation_checkpointing),
        checkpointing_options=args.activation_checkpointing_kwargs or {},
        weights=DEVICE if args.chunk_weights == AUTO else args.chunk_weights,
        kept_bytes=args.kept_weight_bytes,
    )
    return replace(job, scored_batches=float(_scored_batches(args, job, lengths, held_lengths, devices)))


def optimizer_name(args: Any) -> str:
    return getattr(args.optim, "value", args.optim)


def suits_full_assist(args: Any, optimizer_cls_and_kwargs: Any = None) -> bool:
    """The full-rank assist takes steps of the size that Adam's have at the same rate."""
    optimizer = optimizer_cls_and_kwargs[0].__name__ if optimizer_cls_and_kwargs else optimizer_name(args)
    is_asked = args.chunk_depth not in (AUTO, LEAST_DEPTH)
    return is_asked or (objective_of(args).full_rank_assist and "adam" in optimizer.lower())


def _scored_batches(args: Any, job: Job, train: Lengths, held_out: Lengths | None, devices: int) -> float:
    """How many of the training's batches the reference pass and the evaluations come to, on one device."""
    rows = args.per_device_train_batch_size * devices
    trained = job.steps * job.accumulation
    is_once = job.chunked or getattr(args, "precompute_ref_log_probs", False)
    reference = (train.count / rows if train.count else trained) if job.objective.has_reference and is_once else 0
    if not (held_out and held_out.count):
        return reference
    epochs = math.ceil(trained * rows / train.count) if train.count else 1
    checks = {"epoch": epochs, "steps": job.steps // _every(args.eval_steps or 1, job.steps)}.get(args.eval_strategy)
    if checks is None:  # as a recipe spaces them
        checks = round(job.steps / held_out_interval(job.steps, rows * job.accumulation, epochs, held_out.count))
    passes = 1 + max(1, checks) + bool(reference)
    return reference + passes * held_out.count * held_out.tokens.mean() / train.tokens.mean() / rows


def _shares_prompts(args: Any, config: Any, attention: str | None) -> bool:
    from chunk_trl.trainers.dpo.shared_prompt import FAMILIES  # that package imports this module

    return args.chunk_tuning and attention in (None, "sdpa") and getattr(config, "model_type", None) in FAMILIES


def _every(setting: float, steps: int) -> int:
    """`eval_steps` and `save_steps` are a count, or a share of the run."""
    return max(1, int(setting) if setting >= 1 else math.ceil(setting * steps))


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
        count = math.ceil(steps / _every(args.save_steps, steps))
    # The oldest is deleted only once the newest is whole.
    return min(count, args.save_total_limit + 1) if args.save_total_limit else count
