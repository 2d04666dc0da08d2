"""Settles the `auto` chunk fields, and refuses what the engine cannot do right."""

import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from chunk_trl.chunking.schedule import ChunkPlan
from chunk_trl.chunking.snapshot import Snapshot
from chunk_trl.errors import InputError
from chunk_trl.trainers.arguments import AUTO

BYTES_PER_ACTIVE_WEIGHT = 16
SHARE_OF_SPARE_MEMORY = 0.3  # the rest is for activations, the head and the assist
GPU_RESERVE = 2 * 2**30
MOST_CHUNKS = 1024
LEAST_CYCLES, LONGEST_VISIT = 16, 32
_FIELDS = {
    "chunk_num": "chunk_num",
    "chunk_update_interval": "interval",
    "chunk_strategy": "strategy",
    "chunk_order": "order",
    "chunk_state": "state",
    "chunk_assist_rank": "assist_rank",
}


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad and weight.numel()}


def is_adapter(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def memory_bytes(device: torch.device, processes: int = 1) -> int:
    """What one process may use. Totals rather than what is free now, so that a command always gets the same plan."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory - GPU_RESERVE
    limit = Path("/sys/fs/cgroup/memory.max")
    container = limit.read_text().strip() if limit.is_file() else ""
    return min(psutil.virtual_memory().total, int(container) if container.isdecimal() else math.inf) // processes


def chunk_count(args: Any, model: nn.Module) -> int:
    if args.chunk_num != AUTO:
        return args.chunk_num
    if is_adapter(model):
        return 1
    spare = memory_bytes(args.device, args.world_size) - sum(weight.nbytes for weight in model.parameters())
    needed = BYTES_PER_ACTIVE_WEIGHT * sum(weight.numel() for weight in trainable(model).values())
    return max(1, min(MOST_CHUNKS, math.ceil(needed / max(1, spare * SHARE_OF_SPARE_MEMORY))))


def make_plan(args: Any, model: nn.Module, steps: int) -> ChunkPlan:
    weights = sum(weight.numel() for weight in trainable(model).values())
    chunk_num, interval = chunk_count(args, model), args.chunk_update_interval
    if chunk_num > weights:
        raise InputError(f"chunk_num is {chunk_num:,}, but only {weights:,} weights are trainable; lower it.")
    if steps < chunk_num and AUTO in (args.chunk_num, interval):
        source = "fit this memory" if args.chunk_num == AUTO else "were asked for"
        raise InputError(
            f"{chunk_num} chunks {source}, and each needs a step, but the run has only {steps}. Train for at least "
            f"{chunk_num} steps (max_steps, more epochs or a smaller batch), or set chunk_num to {steps} or less."
        )
    if interval == AUTO:
        interval = max(1, min(LONGEST_VISIT, steps // (LEAST_CYCLES * chunk_num))) if chunk_num > 1 else 1
    state = "reset" if args.chunk_state == AUTO else args.chunk_state
    rank = _assist_rank(args, model, chunk_num)
    return ChunkPlan(chunk_num, interval, args.chunk_strategy, args.chunk_order, state, rank, args.seed, steps, weights)


def resumed_plan(args: Any, model: nn.Module, steps: int, snapshot: Snapshot) -> ChunkPlan:
    """The checkpoint's own plan, whatever `auto` would mean on this machine."""
    shapes = {name: list(weight.shape) for name, weight in trainable(model).items()}
    if shapes != snapshot.shapes or set(snapshot.order) != dict(model.named_parameters()).keys():
        raise InputError(
            f"{snapshot.checkpoint} was trained with other weights than this model's trainable ones. Resume with the "
            "same model and frozen layers, or start a new run with the checkpoint as its model."
        )
    for flag, name in _FIELDS.items():
        asked = _assist_rank(args, model, snapshot.plan.chunk_num) if name == "assist_rank" else getattr(args, flag)
        if asked not in (AUTO, saved := getattr(snapshot.plan, name)):
            raise InputError(
                f"{snapshot.checkpoint} was trained with {flag}={saved}, not {asked}. Resume with {flag}={saved}, or "
                "start a new run with the checkpoint as its model."
            )
    return replace(snapshot.plan, steps=steps)


def _assist_rank(args: Any, model: nn.Module, chunk_num: int) -> int:
    return 0 if chunk_num == 1 or is_adapter(model) else args.chunk_assist_rank


def warn_of_unfinished_cycle(plan: ChunkPlan) -> None:
    if unvisited := plan.chunk_num - len(plan.visited(plan.steps)):
        warnings.warn(
            f"{unvisited / plan.chunk_num:.1%} of the weights will be left untrained: a cycle of {plan.chunk_num} "
            f"chunks at chunk_update_interval={plan.interval} takes {plan.cycle_steps} steps, and the run has "
            f"{plan.steps}. Train for longer, or lower chunk_num or chunk_update_interval.",
            stacklevel=2,
        )


def refuse_unsupported(trainer: Any) -> None:
    devices = {str(weight.device) for weight in trainable(trainer.model).values()}
    sharded = trainer.is_fsdp_enabled or getattr(trainer.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1
    obstacles = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP, tensor or context parallelism": sharded,
        "torch_compile": trainer.args.torch_compile,
        "nn.DataParallel (one process sees several GPUs; use torchrun or CUDA_VISIBLE_DEVICES)": trainer.args.n_gpu > 1,
        f"a model split by device_map over {', '.join(sorted(devices))}": len(devices) > 1 or "meta" in devices,
    }
    for name, present in obstacles.items():
        if present:
            raise InputError(f"Chunk updates do not work with {name}. Run without it, or set chunk_tuning=false.")
