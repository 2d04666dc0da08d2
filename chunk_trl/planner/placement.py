"""What the planner does when the defaults do not fit: smaller batches, bf16 on a CPU, and weights that stream."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from chunk_trl.chunking.assist.choice import FULL
from chunk_trl.chunking.streaming.units import CPU, DEVICE, DISK
from chunk_trl.planner import needs
from chunk_trl.planner.choice import (
    ASSISTED_CHUNKS,
    HIDING_TOKENS,
    MOST_CHUNKS,
    SHARE_OF_HOST,
    Choice,
    choose,
    spare_bytes,
    wanted_rows,
)
from chunk_trl.planner.job import Job, Machine
from chunk_trl.planner.simulation.work import fewest_chunks
from chunk_trl.planner.trace import trace_answering

MOST_CHUNKS_FOR_SPEED = 64  # a larger batch is not worth more
CHUNKS_BESIDE_KEPT_LAYERS = 32  # memory that would buy fewer goes to layers that stay
SHARE_FOR_CACHE = 0.8  # of the memory beside the weights
OFFLOADED = {"offload": True}  # transformers' option


@dataclass(frozen=True)
class Leeway:
    """What the user has left for the planner to change."""

    rows: int = 0  # in a batch that may be split; 0 if it may not
    held_out_batch: bool = False
    dtype: bool = False
    streaming: bool = False
    answers_at_once: bool = False
    streaming_teacher: bool = False


def choose_within(job: Job, machine: Machine, leeway: Leeway) -> Choice:
    """The first that fits of: the job as it is, its rows one at a time, bf16 on a CPU, and streamed weights.

    A teacher streams before the model does: it crosses once in a pass, and the model for every token that it generates.
    """
    if leeway.streaming_teacher:
        leeway = replace(leeway, streaming_teacher=False)
        in_place = replace(leeway, dtype=False, streaming=False)
        if not outweighs_device(job, machine) and (held := choose_within(job, machine, in_place)).fits:
            return held
        return choose_within(replace(job, streams_teacher=True), machine, leeway)
    job = _with_room_for_cache(job, machine) if leeway.answers_at_once else job
    # A sharding engine has read the batch size by now, and dense training has no fp32 master to make bf16 safe.
    splits = bool(leeway.rows) and job.batch.rows > job.objective.fewest_rows and not machine.sharded
    narrows = leeway.dtype and not machine.on_gpu and (job.chunked or job.adapter is not None)
    narrow = replace(job, dtype=torch.bfloat16) if narrows else job
    stream = partial(choose_streamed, machine=machine, splits_batch=splits, splits_held_out=leeway.held_out_batch)
    if job.weights != DEVICE:
        return stream(narrow if job.config.dtype == torch.bfloat16 else job)
    may_stream = leeway.streaming and job.can_stream
    if may_stream and outweighs_device(narrow, machine):
        return stream(narrow)
    jobs = [job]
    if splits:
        held_out = job.held_out and (replace(job.held_out, rows=1) if leeway.held_out_batch else job.held_out)
        jobs.append(replace(job.in_least_batches(leeway.rows), held_out=held_out))
    jobs += [replace(other, dtype=torch.bfloat16) for other in jobs if narrows]
    tried = []
    for other in jobs:
        tried.append(choice := choose(other, machine))
        if choice.fits:
            return choice
    if may_stream and not any(each.has_room for each in tried) and not weights_fit(narrow, machine):
        return stream(narrow)
    return tried[0] if tried[0].has_room else choice


def _with_room_for_cache(job: Job, machine: Machine) -> Job:
    """Halve the answers that are generated at once, until they leave some room for the chunk."""
    if not job.generation or machine.sharded:  # there, every process must call `generate` equally often
        return job
    sizes = needs.measure(job)
    room = needs.room_beside_weights(machine, sizes, SHARE_OF_HOST)
    if room <= 0 or job.weights != DEVICE:  # they will stream
        room = (room + sizes.model_bytes) / 2
    while job.generation and job.generation.at_once > 1:
        answering = trace_answering(job, machine.on_gpu)
        if answering.cache_bytes + answering.other_bytes <= SHARE_FOR_CACHE * room:
            break
        job = job.answering(math.ceil(job.generation.at_once / 2))
    return job


def outweighs_device(job: Job, machine: Machine) -> bool:
    """Whether the weights alone are too much, which takes no trace to tell."""
    return needs.room_beside_weights(machine, needs.measure(job)) <= 0


def weights_fit(job: Job, machine: Machine) -> bool:
    """Whether any settings would let them all stay on the device."""
    most = job.chunk_num if job.adapter is not None else MOST_CHUNKS
    lean = replace(job.in_least_batches(1), weights=DEVICE, chunk_num=most, checkpointing=True, state=None)
    return _has_room(choose(replace(lean, held_out=job.held_out and replace(job.held_out, rows=1)), machine))


def choose_streamed(job: Job, machine: Machine, *, splits_batch: bool, splits_held_out: bool) -> Choice:
    """If `job.weights` names a place, every layer streams. If it is `device`, the planner decides which do."""
    is_auto = job.weights == DEVICE
    job = replace(job, weights=CPU if machine.on_gpu else DISK) if is_auto else job
    for batched in _batchings(job, splits_batch, splits_held_out):
        trial = choose(_in_chunks(batched, MOST_CHUNKS_FOR_SPEED), machine)
        is_cut = 0 < trial.job.pass_rows < wanted_rows(batched)
        if machine.on_gpu and job.checkpointing is None and trial.checkpointing and (is_cut or not _has_room(trial)):
            batched = replace(batched, checkpointing=True, checkpointing_options=dict(OFFLOADED))
            trial = choose(_in_chunks(batched, MOST_CHUNKS_FOR_SPEED), machine)
        if _has_room(trial):
            break
    if not is_auto:
        return choose(batched, machine)
    choice = choose(_in_chunks(batched, CHUNKS_BESIDE_KEPT_LAYERS), machine) if _has_room(trial) else trial
    if spare_bytes(choice, SHARE_OF_HOST) < 0:
        choice = choose(replace(batched, checkpointing=job.checkpointing is not False), machine)
    choice = choice.changed(chunk_num=job.chunk_num, kept_bytes=max(0, int(spare_bytes(choice, SHARE_OF_HOST))))
    return choice if choice.fits_host else choice.changed(weights=DISK)


def _has_room(choice: Choice) -> bool:
    return choice.fits_device if choice.machine.on_gpu else choice.fits_host


def _in_chunks(job: Job, count: int) -> Job:
    """With nothing left to search for, so that one trace settles it."""
    is_assisted = job.assist_rank_with(count) == FULL
    count = max(
        ASSISTED_CHUNKS if is_assisted else min(count, job.steps),
        fewest_chunks(job.optimizer, needs.measure(job).trainable),
    )
    chunk_num = job.chunk_num or (count if job.adapter is None else None)
    return replace(job, chunk_num=chunk_num, checkpointing=job.checkpointing is not False)


def _batchings(job: Job, splits_batch: bool, splits_held_out: bool) -> Iterator[Job]:
    """The fastest first. Weights travel once for each batch, so a step is cut into as few as will fit."""
    rows = job.batch.rows
    sizes = (
        [size for size in range(rows, job.objective.fewest_rows - 1, -1) if rows % size == 0]
        if splits_batch
        else [rows]
    )
    tokens = job.tokens_per_step / (rows * job.accumulation)
    largest = min((size for size in sizes if size * tokens >= HIDING_TOKENS), default=rows)
    for size in (size for size in sizes if size <= largest):
        batched = job if size == rows else job.in_batches_of(size, rows // size)
        if job.held_out and splits_held_out and size < rows:
            batched = replace(batched, held_out=replace(job.held_out, rows=size))
        yield batched
