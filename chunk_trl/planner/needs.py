"""From one process's traced peak to what each device, the host and the disk must hold. Arithmetic only."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from chunk_trl.chunking.assist.choice import FULL, AssistRank
from chunk_trl.chunking.assist.low_rank import FOLD_STEPS
from chunk_trl.chunking.streaming.stream import stream_of
from chunk_trl.chunking.streaming.units import CPU, DEVICE, DISK, beyond, find_units
from chunk_trl.model_folder.mapped_pages import LARGE_BYTES, MOST_BYTES, MOST_SHARED_BYTES
from chunk_trl.models.adapted import tuner_prefix
from chunk_trl.models.split_weights import full_shape
from chunk_trl.planner.job import GIB, Job, Machine
from chunk_trl.planner.simulation.skeleton import build_on_meta
from chunk_trl.planner.simulation.training import ACTIVATIONS, CHUNK, WEIGHTS
from chunk_trl.planner.simulation.work import state_bytes
from chunk_trl.planner.trace import Peak, tracing

UnitSizes = tuple[tuple[int, bool], ...]  # in forward order: the bytes, and whether it is an embedding or a head
GPU_RESERVE = 2 * GIB  # the CUDA context and fragmentation
# What a process holds besides tensors: Python, the libraries, the tokenizer, and the allocator's slack.
CPU_PROCESS_BYTES, GPU_PROCESS_BYTES = 1 * GIB, 3 * GIB
_WITHOUT_SLACK = 5 / 8  # of the first: a recipe that streams a large model has the allocator keep nothing back
SHARDS_WEIGHTS = ("zero3", "fsdp2")
LEAST_CYCLES, LONGEST_VISIT = 16, 32
SHARE_WAITING = 0.04
# Rates at which a switch looks slow beside a step: fast arithmetic and plain transfers. They are constants, so that a
# command always gets the same plan.
_FLOPS = {"gpu": 150e12, "cpu": 0.5e12}
_BYTES_PER_SECOND = {("gpu", "cpu"): 10e9, ("gpu", "disk"): 1e9, ("cpu", "cpu"): 4e9, ("cpu", "disk"): 1e9}
_FLOP_PER_WEIGHT_AND_TOKEN = 3  # the forward pass takes 2, and the backward pass on average half the model at 2


@dataclass(frozen=True)
class Streaming:
    """Bytes."""

    resting: int = 0
    window: int = 0  # of those, the most that are on the device
    forward: int = 0  # fetched for one batch
    heights: tuple[tuple[int, float], ...] = ()  # each unit, with the share of the weights up to its top

    @classmethod
    def of(cls, job: Job, units: UnitSizes, on_gpu: bool) -> "Streaming":
        sizes = [size for size, _ in units]
        count = 0 if job.weights == DEVICE else beyond(sizes, job.kept_bytes)
        layers = sorted(size for size, table in units[:count] if not table)
        head = sizes[-1] if units and count == len(units) and units[-1][1] else 0
        # The one in use, the next, and one on its way back; or the head beside the top layer.
        window = max(sum(layers[-3 if job.adapter is None else -2 :]), head + sum(layers[-1:]))
        resting = sum(sizes[:count])
        if job.weights == DISK and not on_gpu:
            window = min(resting, MOST_SHARED_BYTES if job.adapter is None else MOST_BYTES)
        forward = sum(layers) + head
        heights = tuple(zip(sizes[:count], (below / sum(sizes) for below in accumulate(sizes)), strict=False))
        return cls(resting, window, forward, heights if job.adapter is None else ((forward, 1.0),))

    def crossed(self, depth: float) -> int:
        """By an average backward pass. This inverts `ChunkPlan.uncrossed_at`."""
        return int(sum(size * height ** (1 / depth - 1) for size, height in self.heights))

    def written(self, job: Job, chunk_num: int, assist_rank: AssistRank) -> int:
        """In an average step."""
        if job.adapter is not None:
            return 0
        by_assist = job.passes * self.crossed(job.depth) if assist_rank == FULL else 0
        return self.resting // chunk_num + (by_assist or bool(assist_rank) * self.forward // FOLD_STEPS)


def offloaded_activations(job: Job) -> tuple[int, int]:
    """With transformers' `offload`: the bytes of checkpoints that leave the device, and what they take pinned."""
    options, config = job.checkpointing_options, job.config.get_text_config()
    if not options.get("offload"):
        return 0, 0
    tokens = job.largest_pass.rows * job.row_tokens
    each = tokens * getattr(config, "hidden_size", 0) * job.dtype.itemsize
    layers = getattr(config, "num_hidden_layers", 0) // options.get("every_n_layers", 1)
    return max(0, layers - 2) * each, layers << (each - 1).bit_length()


@dataclass(frozen=True)
class TeacherSizes:
    """Bytes."""

    whole: int = 0
    fetched: int = 0  # for each batch, if it streams
    on_cpu: int = 0  # that a run holds at one time, on either kind of device
    on_gpu: int = 0

    def held(self, machine: Machine) -> int:
        return self.on_gpu if machine.on_gpu else self.on_cpu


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
    teacher: TeacherSizes = TeacherSizes()


def measure(job: Job) -> Sizes:
    with tracing():
        return replace(sizes_of(build_on_meta(job, on_gpu=False)), teacher=_teacher_sizes(job))


def _teacher_sizes(job: Job) -> TeacherSizes:
    """A streamed teacher's weights are only read, as those under an adapter are."""
    read = replace(job, weights=DISK if job.streams_teacher else DEVICE, kept_bytes=0, adapter=True)
    each = []
    for teacher in job.teachers:
        sizes = sizes_of(build_on_meta(job.of_teacher(teacher), on_gpu=False))
        ways = [Streaming.of(read, sizes.units, on_gpu) for on_gpu in (False, True)]
        held = [(sizes.model_bytes - way.resting + way.window) * (not teacher.is_on_card) for way in ways]
        each.append((sizes.model_bytes, ways[0].forward * job.streams_teacher, *held))
    return TeacherSizes(*map(sum, zip(*each, strict=True)))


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
    room = whole if machine.gpu_bytes is None else machine.gpu_bytes - GPU_RESERVE
    return room - sizes.model_bytes / shards - sizes.teacher.held(machine)


def streaming(job: Job, machine: Machine, sizes: Sizes) -> Streaming:
    return Streaming.of(job, sizes.units, machine.on_gpu)


def reference_streaming(job: Job, machine: Machine, sizes: Sizes) -> Streaming:
    """Its weights are only read, as those under an adapter are."""
    return streaming(replace(job, weights=DISK, kept_bytes=0, adapter=True), machine, sizes)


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
    if job.teachers:
        parts["teacher"] = sizes.teacher.held(machine)
    if job.streams_reference:
        parts[WEIGHTS] += reference_streaming(job, machine, sizes).window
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
    store += min(streamed * (job.weights == DISK) + sizes.teacher.fetched, MOST_BYTES)
    return machine.devices_per_host * (GPU_PROCESS_BYTES + offloaded_activations(job)[1]) + store + saving


def disk_bytes(job: Job, sizes: Sizes, peak: Peak, chunk_num: int, state: str) -> int:
    """In the output folder. The starting model's download comes on top."""
    store = sizes.trainable * resting_bytes(job, sizes) if chunk_num > 1 and state != "reset" else 0
    checkpoint = sizes.saved_bytes + peak.active * (4 * peak.has_master + state_bytes(job.optimizer)) + store
    is_copied = job.weights == DISK
    working = Streaming.of(job, sizes.units, on_gpu=False).resting * is_copied + (store if state == "disk" else 0)
    return job.checkpoints * checkpoint + sizes.saved_bytes + working


def usual_visit(steps: int, chunk_num: int) -> int:
    """Short, since frequent turns learn best when a switch is free."""
    return max(1, min(LONGEST_VISIT, steps // (LEAST_CYCLES * chunk_num))) if chunk_num > 1 else 1


def switch_seconds(chunk_num: int, state: str, resting_bytes: int, on_gpu: bool) -> float:
    """To move one chunk's share of `resting_bytes` out and the next one's in."""
    if state == "reset" or chunk_num == 1:
        return 0.0
    return 2 * resting_bytes / chunk_num / _BYTES_PER_SECOND["gpu" if on_gpu else "cpu", state]


def paying_visit(chunk_num: int, state: str, resting_bytes: int, tokens_per_step: int, on_gpu: bool) -> int:
    """The steps over which moving one chunk's state out and the next one's in is a small share of the time."""
    if state == "reset" or chunk_num == 1:
        return 1
    switch = switch_seconds(chunk_num, state, resting_bytes, on_gpu)
    step = _FLOP_PER_WEIGHT_AND_TOKEN * tokens_per_step / _FLOPS["gpu" if on_gpu else "cpu"]
    return math.ceil(switch / step / SHARE_WAITING)


def visit_length(steps: int, chunk_num: int, paying: int) -> int:
    """Kept state is of use only from a chunk's second visit on, so room is left for two cycles."""
    return max(usual_visit(steps, chunk_num), min(paying, steps // (2 * chunk_num)))
