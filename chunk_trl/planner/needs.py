"""From one process's traced peak to what each device, the host and the disk must hold. Arithmetic only."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from chunk_trl.chunking.streaming.stream import stream_of
from chunk_trl.chunking.streaming.units import CPU, DISK, find_units
from chunk_trl.model_folder.mapped_pages import LARGE_BYTES, MOST_BYTES
from chunk_trl.models.adapted import tuner_prefix
from chunk_trl.models.split_weights import full_shape
from chunk_trl.planner.job import GIB, Job, Machine
from chunk_trl.planner.simulation.optimizers import state_bytes
from chunk_trl.planner.simulation.skeleton import build_on_meta
from chunk_trl.planner.simulation.training import ACTIVATIONS, CHUNK, WEIGHTS
from chunk_trl.planner.streaming import Streaming, UnitSizes, offloaded_activations
from chunk_trl.planner.trace import Peak, tracing

GPU_RESERVE = 2 * GIB  # the CUDA context and fragmentation
# What a process holds besides tensors: Python, the libraries, the tokenizer, and the allocator's slack.
CPU_PROCESS_BYTES, GPU_PROCESS_BYTES = 1 * GIB, 3 * GIB
_WITHOUT_SLACK = 5 / 8  # of the first: a recipe that streams a large model has the allocator keep nothing back
SHARDS_WEIGHTS = ("zero3", "fsdp2")


@dataclass(frozen=True)
class Sizes:
    trainable: int
    saved_bytes: int  # of the model or the adapter, as a file
    model_bytes: int  # less those that are streaming already
    gathered_bytes: int  # what an engine that shards the weights has whole at one time
    narrow: bool
    can_checkpoint: bool
    units: UnitSizes = ()
    layers: int = 1  # that activation checkpointing recomputes one at a time


def measure(job: Job) -> Sizes:
    with tracing():
        return sizes_of(build_on_meta(job, on_gpu=False))


def sizes_of(model: Any) -> Sizes:
    weights = dict(model.named_parameters())
    trainable = [weight for weight in weights.values() if weight.requires_grad]
    prefix = tuner_prefix(model)
    saved = [weight for name, weight in weights.items() if weight.requires_grad or (prefix or "") in name]
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    layers = [_bytes(layer.parameters()) for stack in stacks for layer in stack]
    return Sizes(
        trainable=sum(full_shape(weight).numel() for weight in trainable),
        saved_bytes=_bytes(trainable if prefix is None else saved),
        model_bytes=_bytes(weights.values()) - (stream.streamed_bytes if (stream := stream_of(model)) else 0),
        gathered_bytes=max(0, _bytes(weights.values()) - sum(layers)) + 2 * max(layers, default=0),
        narrow=any(weight.itemsize < 4 for weight in trainable),
        can_checkpoint=bool(getattr(model, "supports_gradient_checkpointing", False)),
        units=tuple((unit.size, unit.table) for unit in find_units(model)),
        layers=max(1, sum(isinstance(module, GradientCheckpointingLayer) for module in model.modules())),
    )


def _bytes(weights: Iterable[nn.Parameter]) -> int:
    return sum(full_shape(weight).numel() * weight.itemsize for weight in weights)


def room_beside_weights(machine: Machine, sizes: Sizes, share_of_host: float = 1.0) -> float:
    """On one device."""
    whole = share_of_host * machine.host_bytes / machine.devices_per_host
    shards = machine.devices if machine.engine in SHARDS_WEIGHTS else 1
    return (whole if machine.gpu_bytes is None else machine.gpu_bytes - GPU_RESERVE) - sizes.model_bytes / shards


def streaming(job: Job, machine: Machine, sizes: Sizes) -> Streaming:
    return Streaming.of(job, sizes.units, machine.on_gpu)


def active_bytes(job: Job, machine: Machine, has_master: bool = True) -> float:
    """What each device holds for one weight that is training."""
    width = 4 if has_master or job.adapter is not None else job.dtype.itemsize
    master, gradient, state = 4 * has_master, width, state_bytes(job.optimizer, width)
    if machine.engine == "single":
        return master + gradient + state
    if machine.engine == "ddp":
        return master + 2 * gradient + state  # DDP's buckets are a second gradient
    # A sharding engine splits an fp32 master, gradient and state of its own. Our master and gradient stay whole, and
    # so do the engine's copies of both in the model's type.
    shard = (4 + 4 + state_bytes(job.optimizer)) / machine.devices
    return shard + (
        master + gradient + 2 * job.dtype.itemsize if has_master else gradient * (machine.engine == "zero1")
    )


def device_parts(job: Job, machine: Machine, sizes: Sizes, peak: Peak, checkpointing: bool) -> dict[str, int]:
    alone = active_bytes(job, Machine(machine.host_bytes), peak.has_master)
    parts = dict(peak.parts)
    parts[CHUNK] = max(0, parts[CHUNK] + int((active_bytes(job, machine, peak.has_master) - alone) * peak.active))
    if machine.engine in SHARDS_WEIGHTS:
        parts[WEIGHTS] = parts[WEIGHTS] // machine.devices + sizes.gathered_bytes
    streamed = streaming(job, machine, sizes)
    parts[WEIGHTS] += streamed.window - streamed.resting
    if machine.on_gpu and checkpointing:
        parts[ACTIVATIONS] = max(0, parts[ACTIVATIONS] - offloaded_activations(job)[0])
    return parts


def resting_bytes(job: Job, sizes: Sizes) -> int:
    """What `cpu` and `disk` keep for one weight."""
    return state_bytes(job.optimizer) + 4 * sizes.narrow


def host_bytes(job: Job, machine: Machine, sizes: Sizes, device_bytes: int, chunk_num: int, state: str) -> int:
    chunk = -(-sizes.trainable // chunk_num)
    held = {"reset": 0, "cpu": sizes.trainable + chunk, "disk": 2 * chunk}[state] if chunk_num > 1 else 0
    streamed = streaming(job, machine, sizes).resting
    store = held * resting_bytes(job, sizes) + streamed * (job.weights == CPU)
    if machine.gpu_bytes is None:
        process = CPU_PROCESS_BYTES * (_WITHOUT_SLACK if job.weights == DISK and streamed > LARGE_BYTES else 1)
        return int(machine.devices_per_host * (process + device_bytes)) + store
    # A checkpoint passes through the host: first all the weights, then the chunk's master and state.
    saving = max(sizes.saved_bytes - streamed * (job.adapter is None), chunk * (4 + state_bytes(job.optimizer)))
    store += min(streamed, MOST_BYTES) * (job.weights == DISK)
    return machine.devices_per_host * (GPU_PROCESS_BYTES + offloaded_activations(job)[1]) + store + saving


def disk_bytes(job: Job, sizes: Sizes, peak: Peak, chunk_num: int, state: str) -> int:
    """In the output folder. The starting model's download comes on top."""
    store = sizes.trainable * resting_bytes(job, sizes) if chunk_num > 1 and state != "reset" else 0
    checkpoint = sizes.saved_bytes + peak.active * (4 * peak.has_master + state_bytes(job.optimizer)) + store
    is_copied = job.weights == DISK
    working = Streaming.of(job, sizes.units, on_gpu=False).resting * is_copied + (store if state == "disk" else 0)
    return job.checkpoints * checkpoint + sizes.saved_bytes + working
